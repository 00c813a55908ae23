"""Places stages on an existing Ray cluster: a placement group a replica, and a bundle a stage."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paceline.cluster.launchers.base import Post
from paceline.cluster.launchers.hosts import Host, choose, describe_lack, most_threads, stage_needs
from paceline.cluster.launchers.ray_stage import Site, StageActor
from paceline.cluster.layout import Layout
from paceline.cluster.tasks import run_together
from paceline.errors import StartupError, one_line
from paceline.protocol import Budget, Network, Shape
from paceline.sockets import connect

log = logging.getLogger("paceline")
Result = TypeVar("Result")

_JOIN_SECONDS = 20
_ROOM_SECONDS = 10  # for hosts that are still joining, and CPUs that are being given back
_ANSWER_SECONDS = 10
_STOP_SECONDS = 2
_SUSPECT_SECONDS = 120  # longer than Ray takes to give up on a host
_SUSPECT_CROWDING = 1000


class RayLauncher:
    is_local = False

    def __init__(self, layout: Layout, model: str, held: float) -> None:
        """`held` is the least share of the saved weights that a replica holds."""
        self.layout, self.model, self.held = layout, model, held
        self.threads = 1
        self._placing = asyncio.Lock()
        self._stages: Counter[str] = Counter()  # by host
        self._suspects: dict[str, float] = {}  # hosts that have not answered: since when

    async def open(self) -> None:
        address = self.layout.ray_address
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        joining = asyncio.to_thread(ray.init, address, logging_level=logging.ERROR)
        try:
            await asyncio.wait_for(joining, _JOIN_SECONDS)
        except TimeoutError as error:
            raise StartupError(
                f"no Ray cluster answered at {address} in {_JOIN_SECONDS} s. "
                "Run `ray start` on this host first"
            ) from error
        except (OSError, ValueError, RuntimeError, RayError) as error:
            raise StartupError(f"can't join Ray at {address}: {one_line(error)}") from error
        shapes = [shape for _, shape in self.layout.replicas]
        await self._find_room(stage_needs(shapes, self.layout.threads or 1), Counter(), True)
        self.threads = self.layout.threads or most_threads(await asyncio.to_thread(_hosts), shapes)

    def crew(self, replica: int) -> "_Crew":
        return _Crew(self, self.layout.replicas[replica][1])

    async def reserve(self, shape: Shape) -> tuple[Any, list[Host]]:
        """A placement group, and the host of each of its bundles."""
        async with self._placing:
            needs, now = stage_needs([shape], self.threads), time.monotonic()
            suspects = [
                it for it, since in self._suspects.items() if now < since + _SUSPECT_SECONDS
            ]
            avoided = self._stages + Counter(dict.fromkeys(suspects, _SUSPECT_CROWDING))
            hosts = await self._find_room(needs, avoided, False)
            group = await asyncio.to_thread(
                ray.util.placement_group,
                [{"CPU": float(cpus)} for cpus in needs],
                bundle_label_selector=[{"ray.io/node-id": host.id} for host in hosts],
            )
            self._stages.update(host.id for host in hosts)
            try:
                await _answer(group.ready(), *hosts)
            except StartupError:
                self.release(group, hosts, silent=hosts)
                raise
            return group, hosts

    def release(self, group: Any, hosts: list[Host], silent: list[Host]) -> None:
        self._stages.subtract(host.id for host in hosts)
        self._suspects.update((host.id, time.monotonic()) for host in silent)
        ray.util.remove_placement_group(group)

    async def _find_room(self, needs: list[int], avoided: Counter[str], loud: bool) -> list[Host]:
        deadline = time.monotonic() + _ROOM_SECONDS
        while not (chosen := choose(hosts := await asyncio.to_thread(_hosts), needs, avoided)):
            if time.monotonic() > deadline:
                raise StartupError(describe_lack(hosts, needs))
            if loud:
                log.warning("Waiting %d s: %s", _ROOM_SECONDS, describe_lack(hosts, needs))
                loud = False
            await asyncio.sleep(0.2)
        return chosen


class _Crew:
    def __init__(self, launcher: RayLauncher, shape: Shape) -> None:
        self._launcher, self._shape = launcher, shape
        self._group: Any = None
        self._actors: list[tuple[Any, Host]] = []
        self._connections: list[socket.socket] = []

    async def assemble(self, folder: Path) -> list[Post]:
        self._group, hosts = await self._launcher.reserve(self._shape)
        for index, host in enumerate(hosts):
            strategy = PlacementGroupSchedulingStrategy(self._group, index)
            actor = ray.remote(StageActor).options(num_cpus=0, scheduling_strategy=strategy)
            self._actors.append((actor.remote(), host))
        stages = [self._start_stage(actor, host, folder) for actor, host in self._actors]
        return [post for posts in await run_together(*stages) for post in posts]

    def stop(self, grace_seconds: float) -> list[int | None]:
        for connection in self._connections:
            connection.close()
        statuses: list[int | None] = []
        silent, deadline = [], time.monotonic() + grace_seconds + _STOP_SECONDS
        for call, host in [(actor.stop.remote(grace_seconds), it) for actor, it in self._actors]:
            try:
                statuses += ray.get(call, timeout=max(0.01, deadline - time.monotonic()))
            except RayError:
                statuses += [None] * self._shape.tp
                silent.append(host)
        if self._group:
            self._launcher.release(self._group, [host for _, host in self._actors], silent)
        self._group, self._actors = None, []
        return statuses

    async def _start_stage(self, actor: Any, host: Host, folder: Path) -> list[Post]:
        launcher, tp, pp = self._launcher, self._shape.tp, self._shape.pp
        # A downloaded folder is named for its commit, which every host must use.
        is_folder = Path(launcher.model).expanduser().is_dir()
        model, revision = (str(folder), None) if is_folder else (launcher.model, folder.name)
        network = Network(secrets.token_bytes(32), host.address, unix=False, tcp=True)
        preparing = actor.prepare.remote(model, revision, launcher.held / pp, network)
        site: Site = await _answer(preparing, host, seconds=None)  # a download takes its time
        connections = []
        for _ in range(tp):
            try:
                connection = await asyncio.to_thread(
                    connect, site.address, network, _ANSWER_SECONDS
                )
            except OSError as error:
                raise StartupError(f"can't reach {host.address}: {error}") from error
            self._connections.append(connection)
            connections.append(connection)
            await _answer(actor.accept.remote(), host)
        pids = await _answer(actor.start.remote(), host)

        cores = launcher.threads * min(site.cores, host.cpus) // min(site.cpus, host.cpus)
        threads = launcher.layout.threads or max(1, cores)
        share = tp * launcher.threads / host.cpus
        budget = Budget(int(site.memory * share), tp, 1 / pp, 1 / pp)
        return [
            Post(connection, host.address, pid, site.folder, threads, budget)
            for connection, pid in zip(connections, pids, strict=True)
        ]


def _hosts() -> list[Host]:
    free = available_resources_per_node()
    return [
        Host(
            node["NodeID"],
            node["NodeManagerAddress"],
            int(node["Resources"].get("CPU", 0)),
            int(free.get(node["NodeID"], {}).get("CPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


async def _answer(
    call: Awaitable[Result], *hosts: Host, seconds: float | None = _ANSWER_SECONDS
) -> Result:
    where = " or ".join(dict.fromkeys(host.address for host in hosts))
    try:
        return await asyncio.wait_for(call, seconds)
    except TimeoutError as error:
        raise StartupError(f"Ray on {where} did not answer in {seconds} s") from error
    except RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, StartupError):
            raise StartupError(f"on {where}: {cause}") from error
        # Ray's messages hold whole tracebacks, which end with the cause.
        raise StartupError(f"on {where}: {str(error).strip().splitlines()[-1]}") from error
