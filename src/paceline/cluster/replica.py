"""One of a deployment's replicas: it is started, watched, and started again when it dies."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from typing import Any, BinaryIO, Literal, NoReturn, Protocol

from paceline.cluster.member import Member
from paceline.cluster.process import ReplicaProcess
from paceline.errors import StartupError
from paceline.protocol import (
    HEARTBEAT_SECONDS,
    EngineOptions,
    Facts,
    Failed,
    Load,
    Loading,
    Peer,
    Ready,
    Report,
    Status,
    Trial,
)

log = logging.getLogger("paceline")

_FROZEN_SECONDS = 6
_FROZEN_LOADING_SECONDS = 60  # importing a library from a cold disk holds the GIL
_FIRST_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 0.5, 30
_STABLE_SECONDS = 10


class Owner(Protocol):
    def on_join(self, member: Member, facts: Facts) -> None: ...

    def on_report(self, member: Member, report: Report) -> None: ...

    def on_leave(self, member: Member) -> None: ...

    def on_restart(self) -> None: ...


class Replica:
    def __init__(self, name: str, options: EngineOptions, weights_file: BinaryIO) -> None:
        self.name, self.options, self._weights_file = name, options, weights_file
        self.state: Literal["loading", "ready", "restarting"] = "loading"
        self.status, self.restarts = Status(), 0
        self.process: ReplicaProcess | None = ReplicaProcess(weights_file)  # it imports meanwhile
        self._silent_ticks: int | None = None  # None while nobody listens to it
        self._was_useful = False

    async def run(
        self, order: Load, owner: Owner, on_progress: Callable[[int, int], None]
    ) -> NoReturn:
        """Raises StartupError if the first start fails. Later ones are tried for ever."""
        back_off = 0.0
        while True:
            reason = await self._run_once(order, owner, on_progress)
            if self.state == "loading":
                raise StartupError(reason)
            back_off = 0 if self._was_useful else max(_FIRST_BACK_OFF_SECONDS, 2 * back_off)
            back_off = min(back_off, _LONGEST_BACK_OFF_SECONDS)
            log.warning("%s is lost: %s. Restarting it in %g s.", self.name, reason, back_off)
            await asyncio.sleep(back_off)
            self.restarts += 1
            owner.on_restart()

    def tick(self) -> None:
        """Call it at the heartbeat's rate. Counting calls, not time, forgives our own stalls."""
        if self._silent_ticks is not None and self.process:
            self._silent_ticks += 1
            if self._is_frozen():
                self.process.hang_up()

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "role": self.options.role,
            "state": self.state,
            "pids": [self.process.pid] if self.process else [],
            "threads": self.options.threads,
            "restarts": self.restarts,
            "running": self.status.running,
            "waiting": self.status.waiting,
            "blocks_in_use": self.status.blocks_in_use,
        }

    def _is_frozen(self) -> bool:
        limit = _FROZEN_SECONDS if self.state == "ready" else _FROZEN_LOADING_SECONDS
        return (self._silent_ticks or 0) * HEARTBEAT_SECONDS >= limit

    async def _run_once(
        self, order: Load, owner: Owner, on_progress: Callable[[int, int], None]
    ) -> str:
        """One process's life. Return why it ended."""
        self._was_useful, self._silent_ticks = False, 0
        try:
            process = self.process = self.process or ReplicaProcess(self._weights_file)
        except OSError as error:
            return f"no process could be started: {error.strerror}"
        await process.connect()
        process.send(order)
        member, reason, joined = None, None, 0.0
        async for message in process.messages():
            self._silent_ticks = 0
            match message:
                case Report() if member:
                    self.status = message.status
                    self._was_useful |= bool(message.computed_tokens)
                    owner.on_report(member, message)
                case Trial() if member:
                    member.trial = message.id
                case Loading():
                    on_progress(message.done_bytes, message.total_bytes)
                case Failed():
                    reason = message.reason
                case Ready():
                    peer, role = Peer(self.name, message.address), self.options.role
                    member = Member(peer, role, message.tokens_per_second, process.send)
                    self.state, joined = "ready", time.monotonic()
                    owner.on_join(member, message.facts)

        if self._is_frozen():
            reason = "its heartbeat stopped"
        self._silent_ticks = None
        if member:
            self.state, self.status = "restarting", Status()
            self._was_useful |= time.monotonic() - joined > _STABLE_SECONDS
            owner.on_leave(member)
        process.hang_up()
        status = await asyncio.to_thread(process.stop, 0 if reason else 1)
        self.process = None
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        return reason or f"the replica's process ended ({ending})"
