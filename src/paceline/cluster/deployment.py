"""One model as the gateway sees it: its replicas, and the dispatcher that keeps them busy."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace

from paceline.cluster.cores import Cores
from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.launchers.base import Launcher, Post
from paceline.cluster.layout import Duty, Layout
from paceline.cluster.member import Attempt, Member
from paceline.cluster.metrics import Metrics
from paceline.cluster.placer import Placer
from paceline.cluster.quota import Quota
from paceline.cluster.replica import Replica
from paceline.cluster.rota import least_change
from paceline.cluster.tasks import run_together, wait_while
from paceline.errors import RequestError, StartupError
from paceline.protocol import HEARTBEAT_SECONDS, Facts, Lexicon, Load, Report
from paceline.settings import EngineOptions, Network

_DISK_GRACE_SECONDS = 3  # for the last blocks to be written
_FINISH_SECONDS = 600  # for what can't be moved off a leaving replica
_PULL_SECONDS = 60


class Deployment:
    facts: Facts  # these two exist once a replica has joined
    dispatcher: Dispatcher

    def __init__(
        self,
        name: str,
        engine: EngineOptions,
        layout: Layout,
        launcher: Launcher,
        quota: Quota,
        cores: Cores,
    ) -> None:
        self.name, self.quota, self.metrics = name, quota, Metrics(name)
        self._engine, self._layout, self.launcher, self._cores = engine, layout, launcher, cores
        self._secret = secrets.token_bytes(32)
        self._replicas: dict[int, Replica] = {}
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        self._has_joined = self._has_started = False  # one replica, and all of the first
        self._watcher: asyncio.Task[NoReturn] | None = None
        self.metrics.running.set_function(lambda: self._total("running"))
        self.metrics.waiting.set_function(
            lambda: self._total("waiting") + (self.dispatcher.waiting if self._has_joined else 0)
        )
        self.metrics.cache_usage.set_function(
            lambda: self._total("blocks_in_use") / max(1, self._total("blocks_total"))
        )

    @property
    def replicas(self) -> Collection[Replica]:
        return self._replicas.values()

    @property
    def can_answer(self) -> bool:
        return any(replica.member for replica in self.replicas)

    @property
    def is_busy(self) -> bool:
        return self._has_joined and self.dispatcher.is_busy

    def fixed_threads(self, replica: Replica) -> int | None:
        """Another engine keeps those that it was started with."""
        return (
            replica.threads
            if self._layout.starts_own_ranks and replica.is_alive
            else self._layout.threads
        )

    def begin(self) -> None:
        """Start its processes, which need no model yet."""
        self._add(self._layout.replicas)

    async def start(self, folder: Path, lexicon: Lexicon | None) -> None:
        """Return once every replica serves, or raise StartupError. Either way, `close` it later."""
        self._folder, self._lexicon = folder, lexicon
        self._watcher = asyncio.create_task(self._watch())
        if self.launcher.is_local:
            self._cores.sharers.append(self)
        await self._bring_up(list(self._replicas))
        self._has_started = True

    async def scale(self, wanted: Iterable[Duty]) -> None:
        """One call at a time. If a new replica can't start, it raises and nothing has changed."""
        ordered = sorted(self._replicas.items(), key=lambda it: (not it[1].member, it[0]))
        change = least_change({index: (it.role, it.shape) for index, it in ordered}, wanted)
        before = set(self._replicas)
        try:
            if change.added:
                await self._bring_up(self._add(change.added))
        except StartupError:
            await self._retire(set(self._replicas) - before)
            raise
        for index, role in change.recast.items():
            self._replicas[index].tune(role, self._replicas[index].threads)
        leaving = [member for it in change.removed if (member := self._replicas[it].member)]
        self.dispatcher.drain(leaving, self._can_move)
        await wait_while(lambda: any(it.attempts for it in leaving), _FINISH_SECONDS)
        await wait_while(lambda: any(map(self.dispatcher.may_pull_from, leaving)), _PULL_SECONDS)
        await self._retire(change.removed)

    async def close(self, error: RequestError) -> None:
        """End every request with `error`, and every process. Nothing else may be under way."""
        if self._watcher:
            self._watcher.cancel()
        if self in self._cores.sharers:
            self._cores.sharers.remove(self)
        if self._has_joined:
            self.dispatcher.fail_all(error)
        await self._retire(list(self._replicas))

    def describe_replicas(self) -> list[dict[str, Any]]:
        common: dict[str, Any] = {"model": self.name}
        if self._has_joined and self.facts.easel:
            common["denoiser_bytes"] = self.facts.easel.denoiser_bytes
        return [it.describe() | common for _, it in sorted(self._replicas.items())]

    def on_join(self, member: Member, facts: Facts) -> None:
        if not self._has_joined:
            placer = Placer(facts.windows, self._layout.routing, time.monotonic)
            self.dispatcher = Dispatcher(placer, self.quota, self.metrics, time.monotonic)
            self.dispatcher.on_wake = self._cores.divide
            self.facts, self._has_joined = facts, True
        if facts.identity != self.facts.identity:
            raise StartupError(
                f"the model's files or Paceline's on {member.host} differ from the others'"
            )
        context = min(self.facts.max_model_len, facts.max_model_len)  # hosts' memories can differ
        self.facts = replace(self.facts, max_model_len=context)
        self.metrics.note_join(member.peer.name)
        self.dispatcher.join(member)

    def on_report(self, member: Member, report: Report) -> None:
        self.metrics.note_report(member.peer.name, report)
        self.dispatcher.on_report(member, report)

    def on_restart(self) -> None:
        self.metrics.restarts.inc()

    def on_leave(self, member: Member) -> None:
        self.dispatcher.leave(member)

    def _add(self, duties: Iterable[Duty]) -> list[int]:
        unused = (it for it in itertools.count() if it not in self._replicas)
        added = dict(zip(unused, duties, strict=False))
        self.launcher.add({index: shape for index, (_, shape) in added.items()})
        for index, (role, shape) in added.items():
            hire = partial(self.launcher.crew, index)
            self._replicas[index] = Replica(self.name, f"replica-{index}", role, shape, hire)
        for index in added:
            self._replicas[index].begin()
        return list(added)

    async def _bring_up(self, indexes: list[int]) -> None:
        async def start(index: int, replica: Replica) -> None:
            self.launcher.note_loaded(index, await replica.start(self._folder, self))

        async with self.launcher.placing(indexes):
            self._cores.divide()
            await run_together(*(start(it, self._replicas[it]) for it in indexes))

    async def _retire(self, indexes: Collection[int]) -> None:
        async def retire(index: int) -> None:
            await self._replicas[index].retire(_DISK_GRACE_SECONDS if self._layout.disk else 0)
            del self._replicas[index]
            self.launcher.remove(index)

        await run_together(*map(retire, indexes))
        self._cores.divide()

    def _can_move(self, attempt: Attempt) -> bool:
        """With no loss of what has been done."""
        sampling = attempt.record.sampling
        is_tied = sampling.painting or (sampling.remembers_output and not self.facts.replays_output)
        return not (is_tied and (attempt.answered or attempt.record.output))

    def order_for(self, replica: Replica, rank: int, post: Post) -> Load:
        options = replace(
            self._engine,
            role=replica.role,
            shape=replica.shape,
            rank=rank,
            threads=post.threads or replica.threads,
            budget=post.budget,
        )
        if self._has_started:  # it has been promised to clients
            options = replace(options, max_model_len=self.facts.max_model_len)
        unix, nixl = self._layout.transport != "tcp", self._layout.transport == "nixl"
        tcp = not (unix and self.launcher.is_local)
        network = Network(self._secret, post.host, unix, tcp, nixl)
        return Load(
            post.folder, options, network, self._layout.disk, None if rank else self._lexicon
        )

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for replica in self.replicas:
                replica.tick()
            if self._has_joined:
                self.dispatcher.tick()
            self._cores.divide()

    def _total(self, field: str) -> int:
        return sum(replica[field] for replica in self.describe_replicas())
