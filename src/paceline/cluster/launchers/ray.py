"""Places stages on an existing Ray cluster: each has a placement group and an actor."""

import asyncio
import contextlib
import itertools
import logging
import os
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paceline.cluster.launchers.base import Post, posts_of
from paceline.cluster.launchers.hosts import Host, choose, describe_lack, most_threads, stage_needs
from paceline.cluster.launchers.ray_stage import Site, StageActor
from paceline.cluster.layout import Layout
from paceline.cluster.tasks import run_together
from paceline.errors import NoRoomError, StartupError, one_line
from paceline.models.hub import STREAMED
from paceline.protocol import Facts
from paceline.settings import Budget, Network, Shape
from paceline.sockets import connect

log = logging.getLogger("paceline")

_JOIN_SECONDS = 20
_ROOM_SECONDS = 10  # for hosts that are still joining, and CPUs that are being given back
_ANSWER_SECONDS = 10
_STOP_SECONDS = 2
_SUSPECT_SECONDS = 120  # longer than Ray takes to give up on a host
_SUSPECT_CROWDING = 1000
_JOINING = threading.Lock()  # all models share one connection


@dataclass
class _Berth:
    """A stage's CPUs on its host."""

    host: Host
    group: Any
    actor: Any


class RayLauncher:
    is_local = False

    def __init__(self, layout: Layout, model: str, held: float, device: str) -> None:
        """`held` is the least share of the saved weights that a replica on CPUs holds."""
        self.device = device  # once it is open, not "auto"
        self.layout, self.model, self.held = layout, model, held
        self.threads = 0  # a rank's, once the first have been placed
        self.shapes: dict[int, Shape] = {}
        self.stages: Counter[str] = Counter()  # by host
        self.first_hosts: dict[int, list[Host]] = {}  # of the replicas that have yet to start
        self._placing = asyncio.Lock()
        self._suspects: dict[str, float] = {}  # hosts that have failed us: when

    async def open(self) -> None:
        address = self.layout.ray_address
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        joining = asyncio.to_thread(_join, address)
        try:
            await asyncio.wait_for(joining, _JOIN_SECONDS)
        except TimeoutError as error:
            raise StartupError(
                f"no Ray cluster answered at {address} in {_JOIN_SECONDS} s. "
                "Run `ray start` on this host first"
            ) from error
        except (OSError, ValueError, RuntimeError, RayError) as error:
            raise StartupError(f"can't join Ray at {address}: {one_line(error)}") from error
        if self.device == "auto":
            has_gpus = (await asyncio.to_thread(ray.cluster_resources)).get("GPU")
            self.device = "cuda" if has_gpus else "cpu"
        self.held = self.held if self.device == "cpu" else STREAMED

    def add(self, shapes: dict[int, Shape]) -> None:
        self.shapes |= shapes

    @contextlib.asynccontextmanager
    async def placing(self, replicas: list[int]) -> AsyncIterator[None]:
        """All at once. One by one, small stages could leave no host for a large one."""
        shapes, is_open = [self.shapes[it] for it in replicas], not self.threads
        self.threads = self.threads or self.layout.threads or 1
        hosts = await _await_room(stage_needs(shapes, self.threads), self.gpu_cpus, loud=True)
        if is_open and not self.layout.threads and not self.gpu_cpus:
            self.threads = most_threads(hosts, shapes)
        chosen = iter(choose(hosts, stage_needs(shapes, self.threads), Counter()) or [])
        for replica in sorted(replicas, key=lambda it: -self.shapes[it].tp):
            self.first_hosts[replica] = list(itertools.islice(chosen, self.shapes[replica].pp))
        yield

    def note_loaded(self, replica: int, facts: Facts) -> None:
        """Ray keeps the accounts."""

    def remove(self, replica: int) -> None:
        del self.shapes[replica]
        self.first_hosts.pop(replica, None)

    @property
    def gpu_cpus(self) -> int:
        """The CPUs that each GPU goes with, or 0 if ranks take none."""
        return self.threads * (self.device == "cuda")

    def crew(self, replica: int) -> _Crew:
        return _Crew(self, replica)

    async def reserve(self, replica: int) -> list[_Berth]:
        """One for each stage. A host that has died unknown to Ray costs a wait, but no error."""
        needs = stage_needs([self.shapes[replica]], self.threads)
        planned, berths = self.first_hosts.pop(replica, []), list[_Berth]()
        try:
            for host, cpus in zip(planned, needs, strict=False):
                async with self._placing:
                    berths += await self._take(host, cpus)
            while missing := needs[len(berths) :]:
                await _await_room(missing, self.gpu_cpus)
                async with self._placing:
                    crowding = self.stages + self._avoided()
                    if hosts := choose(
                        await asyncio.to_thread(_hosts, self.gpu_cpus), missing, crowding
                    ):
                        berths += await self._take(hosts[0], missing[0])
        except StartupError, asyncio.CancelledError:
            for berth in berths:
                self.release(berth, berth.group.ready())
            raise
        return berths

    def release(self, berth: _Berth, answer: Any) -> None:
        """Give its CPUs back once its host has answered, or Ray has given that up.

        Ray would lose them for good if it tried while the host was cut off.
        """

        def remove() -> None:
            ray.wait([answer])
            ray.util.remove_placement_group(berth.group)

        self.stages[berth.host.id] -= 1
        threading.Thread(target=remove, name="release", daemon=True).start()

    def suspect(self, host: Host) -> None:
        self._suspects[host.id] = time.monotonic()

    async def answer[Result](
        self, call: Awaitable[Result], host: Host, seconds: float | None = _ANSWER_SECONDS
    ) -> Result:
        try:
            return await asyncio.wait_for(call, seconds)
        except (OSError, RayError) as error:
            self.suspect(host)
            raise StartupError(f"on {host.address}: {_cause(error, seconds)}") from error

    def _avoided(self) -> Counter[str]:
        since = time.monotonic() - _SUSPECT_SECONDS
        return Counter({it: _SUSPECT_CROWDING for it, at in self._suspects.items() if at > since})

    async def _take(self, host: Host, cpus: int) -> list[_Berth]:
        """One, or none if another host should be tried."""
        is_last_resort = host.id in self._avoided()
        berth = await asyncio.to_thread(_berth, host, cpus, self.gpu_cpus and cpus // self.gpu_cpus)
        try:
            await self.answer(berth.group.ready(), host)
        except asyncio.CancelledError:
            ray.util.remove_placement_group(berth.group)
            raise
        except StartupError:
            await asyncio.to_thread(ray.util.remove_placement_group, berth.group)
            if is_last_resort:
                raise
            return []
        self.stages[host.id] += 1
        return [berth]


class _Crew:
    def __init__(self, launcher: RayLauncher, replica: int) -> None:
        self._launcher, self._replica = launcher, replica
        self._shape = launcher.layout.launched(launcher.shapes[replica])
        self.pids: list[int] = []
        self._berths: list[_Berth] = []
        self._connections: list[socket.socket] = []

    async def assemble(self, folder: Path) -> list[Post]:
        launcher, disk = self._launcher, self._launcher.layout.disk
        is_first_start = self._replica in launcher.first_hosts
        self._berths = await launcher.reserve(self._replica)
        if disk and is_first_start:
            leader = self._berths[0]
            await launcher.answer(leader.actor.check_disk.remote(disk), leader.host, None)
        stages = [self._start_stage(it.actor, it.host, folder) for it in self._berths]
        started = await run_together(*stages)
        self.pids = [pid for pids, _ in started for pid in pids]
        return [post for _, posts in started for post in posts]

    def stop(self, grace_seconds: float) -> list[int | None]:
        for connection in self._connections:
            connection.close()
        statuses: list[int | None] = []
        deadline = time.monotonic() + grace_seconds + _STOP_SECONDS
        calls = [berth.actor.stop.remote(grace_seconds) for berth in self._berths]
        for berth, call in zip(self._berths, calls, strict=True):
            self._launcher.release(berth, call)
            try:
                statuses += ray.get(call, timeout=max(0.01, deadline - time.monotonic()))
            except RayError:
                statuses += [None] * self._shape.tp
                self._launcher.suspect(berth.host)
        return statuses

    async def _start_stage(
        self, actor: Any, host: Host, folder: Path
    ) -> tuple[list[int], list[Post]]:
        launcher, tp, pp = self._launcher, self._shape.tp, self._shape.pp
        # A downloaded folder is named for its commit, which every host must use.
        is_folder = Path(launcher.model).expanduser().is_dir()
        model, revision = (str(folder), None) if is_folder else (launcher.model, folder.name)
        network = Network(secrets.token_bytes(32), host.address, unix=False, tcp=True)
        preparing = actor.prepare.remote(model, revision, launcher.held / pp, network)
        site: Site = await launcher.answer(preparing, host, None)  # a download takes its time
        connections = []
        for _ in range(tp):
            connecting = asyncio.to_thread(connect, site.address, network, _ANSWER_SECONDS)
            connections.append(await launcher.answer(connecting, host))
            self._connections.append(connections[-1])
            await launcher.answer(actor.accept.remote(), host)
        pids = await launcher.answer(actor.start.remote(), host)

        cores = launcher.threads * min(site.cores, host.cpus) // min(site.cpus, host.cpus)
        threads = launcher.layout.threads or max(1, cores)
        memory = min(site.memory, host.memory // launcher.stages[host.id])
        budget = Budget(memory, tp, 1 / pp, 1 / pp, cache_share=launcher.layout.cache_share)
        return pids, posts_of(connections, host.address, site.folder, threads, budget)


def _join(address: str | None) -> None:
    with _JOINING:
        if not ray.is_initialized():
            ray.init(address, logging_level=logging.ERROR)


async def _await_room(needs: list[int], gpu_cpus: int, loud: bool = False) -> list[Host]:
    deadline = time.monotonic() + _ROOM_SECONDS
    while not choose(hosts := await asyncio.to_thread(_hosts, gpu_cpus), needs, Counter()):
        if time.monotonic() > deadline:
            raise NoRoomError(describe_lack(hosts, needs, gpu_cpus))
        if loud:
            log.warning("Waiting %d s: %s", _ROOM_SECONDS, describe_lack(hosts, needs, gpu_cpus))
            loud = False
        await asyncio.sleep(0.2)
    return hosts


def _berth(host: Host, cpus: int, gpus: int) -> _Berth:
    there = {"ray.io/node-id": host.id}
    bundle = {"CPU": float(cpus)} | ({"GPU": float(gpus)} if gpus else {})
    group = ray.util.placement_group([bundle], bundle_label_selector=[there])
    strategy = PlacementGroupSchedulingStrategy(group, 0)
    # Ray shows the actor, and so its ranks, only the GPUs that it asks for.
    kind = ray.remote(StageActor).options(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy)
    return _Berth(host, group, kind.remote())


def _hosts(gpu_cpus: int) -> list[Host]:
    """If ranks take GPUs, only the CPUs that go with a free one count as free."""
    free = available_resources_per_node()

    def usable(resources: dict[str, float]) -> int:
        cpus, gpus = (int(resources.get(it, 0)) for it in ("CPU", "GPU"))
        return min(cpus, gpus * gpu_cpus) if gpu_cpus else cpus

    return [
        Host(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            cpus=int(node["Resources"].get("CPU", 0)),
            free=usable(free.get(node["NodeID"], {})),
            memory=int(node["Resources"].get("memory", 0)),
        )
        for node in sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"])
        if node["Alive"]
    ]


def _cause(error: Exception, seconds: float | None) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer came in {seconds} s"
    if isinstance(cause := getattr(error, "cause", None), StartupError):
        return str(cause)
    return str(error).strip().splitlines()[-1]  # Ray's messages hold whole tracebacks
