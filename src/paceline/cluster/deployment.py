"""One model as the gateway sees it: its replicas, and the dispatcher that keeps them busy."""

import asyncio
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.layout import Layout
from paceline.cluster.member import Member
from paceline.cluster.metrics import Metrics
from paceline.cluster.placer import Placer
from paceline.cluster.quota import Quota
from paceline.cluster.replica import Replica
from paceline.cluster.tasks import run_together
from paceline.errors import RequestError
from paceline.kv.disk import Disk
from paceline.memory import anonymous_file
from paceline.protocol import HEARTBEAT_SECONDS, EngineOptions, Facts, Load, Report, SharingOptions

_DISK_GRACE_SECONDS = 3  # for the last blocks to be written


class Deployment:
    facts: Facts  # these two exist once a replica has joined
    dispatcher: Dispatcher

    def __init__(self, name: str, engine: EngineOptions, layout: Layout, quota: Quota) -> None:
        self.name, self.quota, self.metrics, self._layout = name, quota, Metrics(name), layout
        if layout.disk_folder:
            Disk(Path(layout.disk_folder), layout.disk_bytes).require_usable()
        weights_file = anonymous_file("weights")  # kept open, so that a restart reads no weights
        self._replicas = [
            Replica(f"replica-{index}", options, weights_file)
            for index, options in enumerate(layout.divide(engine))
        ]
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
    def can_answer(self) -> bool:
        return any(replica.state == "ready" for replica in self._replicas)

    async def run(self, folder: Path, on_progress: Callable[[int, int], None]) -> None:
        """Serve until cancelled. Raises StartupError if a replica fails its first start."""
        layout = self._layout
        sharing = SharingOptions(
            secrets.token_bytes(32), layout.transport, layout.disk_folder, layout.disk_bytes
        )
        lives = [
            it.run(Load(str(folder), it.options, sharing), self, on_progress)
            for it in self._replicas
        ]
        await run_together(self._watch(), *lives)

    def close(self) -> None:
        """End every request and process. `run` must have been cancelled."""
        if self._has_started:
            self.dispatcher.fail_all(RequestError("the server is shutting down", status=503))
        processes = [replica.process for replica in self._replicas if replica.process]
        for process in processes:
            process.hang_up()
        for process in processes:
            process.stop(_DISK_GRACE_SECONDS if self._layout.disk_folder else 0)

    def describe_replicas(self) -> list[dict[str, Any]]:
        blocks = self.facts.blocks if self._has_started else 0
        return [
            it.describe() | {"model": self.name, "blocks_total": blocks} for it in self._replicas
        ]

    def on_join(self, member: Member, facts: Facts) -> None:
        if not self._has_started:
            placer = Placer(facts.windows, facts.blocks, self._layout.routing, time.monotonic)
            self.dispatcher = Dispatcher(placer, self.quota, self.metrics, time.monotonic)
            self.facts, self._has_started = facts, True
        self.metrics.note_join(member.peer.name)
        self.dispatcher.join(member)
        if all(replica.state != "loading" for replica in self._replicas):
            self.loaded.set()

    def on_report(self, member: Member, report: Report) -> None:
        self.metrics.note_report(member.peer.name, report)
        self.dispatcher.on_report(member, report)

    def on_leave(self, member: Member) -> None:
        self.dispatcher.leave(member)

    def on_restart(self) -> None:
        self.metrics.restarts.inc()

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for replica in self._replicas:
                replica.tick()
            if self._has_started:
                self.dispatcher.tick()

    def _total(self, field: str) -> int:
        return sum(replica[field] for replica in self.describe_replicas())
