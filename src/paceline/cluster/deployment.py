"""One model as the gateway sees it: its replicas, and the dispatcher that keeps them busy."""

import asyncio
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace

from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.launchers.base import Launcher, Post
from paceline.cluster.layout import Layout
from paceline.cluster.member import Member
from paceline.cluster.metrics import Metrics
from paceline.cluster.placer import Placer
from paceline.cluster.quota import Quota
from paceline.cluster.replica import Replica
from paceline.cluster.tasks import run_together
from paceline.errors import RequestError, StartupError
from paceline.protocol import (
    HEARTBEAT_SECONDS,
    EngineOptions,
    Facts,
    Lexicon,
    Load,
    Network,
    Report,
)

_DISK_GRACE_SECONDS = 3  # for the last blocks to be written


class Deployment:
    facts: Facts  # these two exist once a replica has joined
    dispatcher: Dispatcher

    def __init__(
        self, name: str, engine: EngineOptions, layout: Layout, launcher: Launcher, quota: Quota
    ) -> None:
        self.name, self.quota, self.metrics = name, quota, Metrics(name)
        self._engine, self._layout, self.launcher = engine, layout, launcher
        self._secret = secrets.token_bytes(32)
        self._replicas = [
            Replica(f"replica-{index}", role, shape, partial(launcher.crew, index))
            for index, (role, shape) in enumerate(layout.replicas)
        ]
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        self._has_started = False
        self.loaded = asyncio.Event()  # every replica has been ready
        self.metrics.running.set_function(lambda: self._total("running"))
        self.metrics.waiting.set_function(
            lambda: self._total("waiting") + (self.dispatcher.waiting if self._has_started else 0)
        )
        self.metrics.cache_usage.set_function(
            lambda: self._total("blocks_in_use") / max(1, self._total("blocks_total"))
        )

    @property
    def replica_count(self) -> int:
        return len(self._replicas)

    @property
    def can_answer(self) -> bool:
        return any(replica.state == "ready" for replica in self._replicas)

    async def run(self, folder: Path, lexicon: Lexicon | None) -> None:
        """Serve until cancelled. Raises StartupError if a replica fails its first start."""
        lives = [
            it.run(folder, partial(self._order, it, lexicon), self, self.metrics.restarts.inc)
            for it in self._replicas
        ]
        await run_together(self._watch(), *lives)

    def close(self) -> None:
        """End every request and process. `run` must have been cancelled."""
        if self._has_started:
            self.dispatcher.fail_all(RequestError("the server is shutting down", status=503))
        with ThreadPoolExecutor(len(self._replicas)) as stopping:
            for replica in self._replicas:
                replica.hang_up()
                stopping.submit(replica.stop, _DISK_GRACE_SECONDS if self._layout.disk else 0)

    def describe_replicas(self) -> list[dict[str, Any]]:
        common: dict[str, Any] = {"model": self.name}
        if self._has_started and self.facts.easel:
            common["denoiser_bytes"] = self.facts.easel.denoiser_bytes
        return [it.describe() | common for it in self._replicas]

    def on_join(self, member: Member, facts: Facts) -> None:
        if not self._has_started:
            placer = Placer(facts.windows, self._layout.routing, time.monotonic)
            self.dispatcher = Dispatcher(placer, self.quota, self.metrics, time.monotonic)
            self.facts, self._has_started = facts, True
        if facts.identity != self.facts.identity:
            raise StartupError(
                f"the model's files or Paceline's on {member.host} differ from the others'"
            )
        context = min(self.facts.max_model_len, facts.max_model_len)  # hosts' memories can differ
        self.facts = replace(self.facts, max_model_len=context)
        self.metrics.note_join(member.peer.name)
        self.dispatcher.join(member)
        if all(replica.state != "loading" for replica in self._replicas):
            self.loaded.set()

    def on_report(self, member: Member, report: Report) -> None:
        self.metrics.note_report(member.peer.name, report)
        self.dispatcher.on_report(member, report)

    def on_leave(self, member: Member) -> None:
        self.dispatcher.leave(member)

    def _order(self, replica: Replica, lexicon: Lexicon | None, rank: int, post: Post) -> Load:
        options = replace(
            self._engine,
            role=replica.role,
            shape=replica.shape,
            rank=rank,
            threads=post.threads,
            budget=post.budget,
        )
        if self.loaded.is_set():  # it has been promised to clients
            options = replace(options, max_model_len=self.facts.max_model_len)
        unix, nixl = self._layout.transport != "tcp", self._layout.transport == "nixl"
        tcp = not (unix and self.launcher.is_local)
        network = Network(self._secret, post.host, unix, tcp, nixl)
        return Load(post.folder, options, network, self._layout.disk, None if rank else lexicon)

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for replica in self._replicas:
                replica.tick()
            if self._has_started:
                self.dispatcher.tick()

    def _total(self, field: str) -> int:
        return sum(replica[field] for replica in self.describe_replicas())
