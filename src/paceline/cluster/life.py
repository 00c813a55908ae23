"""One life of a replica. Its ranks start together, and the first to die or hang ends them all."""

import signal
import time
from collections.abc import Callable
from typing import Protocol

from paceline.cluster.launchers.base import Post
from paceline.cluster.member import Member
from paceline.cluster.rank import Rank
from paceline.cluster.tasks import run_together
from paceline.errors import StartupError
from paceline.protocol import (
    HEARTBEAT_SECONDS,
    Facts,
    Failed,
    FromReplica,
    Heartbeat,
    Load,
    Loading,
    Notice,
    Peer,
    Ready,
    Report,
    Status,
    Trial,
)
from paceline.settings import LOOPBACK, Role

_FROZEN_SECONDS = 6
_FROZEN_LOADING_SECONDS = 60  # importing a library from a cold disk holds the GIL
_HUNG_SECONDS = 12  # with no progress inside a step, however long the step is
_STABLE_SECONDS = 10


class Owner(Protocol):
    on_progress: Callable[[int, int], None]  # bytes of weights: loaded, and in all

    def on_join(self, member: Member, facts: Facts) -> None:
        """It may refuse the member with a StartupError."""

    def on_report(self, member: Member, report: Report) -> None: ...

    def on_leave(self, member: Member) -> None: ...


class Life:
    def __init__(
        self,
        name: str,
        role: Role,
        posts: list[Post],
        owner: Owner,
        on_ready: Callable[[Facts], None],
    ) -> None:
        self._on_ready = on_ready
        self._name, self._role, self._owner = name, role, owner
        self.ranks = [Rank(post) for post in posts]
        self.member: Member | None = None
        self.status = Status()
        self.was_useful = False
        self.has_ended = False
        self.reason: str | None = None  # None if a process simply ended
        self._culprit = 0
        self._joined, self._stalled_ticks = 0.0, 0

    async def run(self, order_for: Callable[[int, Post], Load]) -> None:
        for number, rank in enumerate(self.ranks):
            await rank.connect()
            rank.send(order_for(number, rank.post))
        await run_together(*map(self._listen, range(len(self.ranks))))

    def tick(self) -> None:
        """Call it at the heartbeat's rate. Counting calls, not time, forgives our own stalls."""
        limit = _FROZEN_SECONDS if self.member else _FROZEN_LOADING_SECONDS
        for number, rank in enumerate(self.ranks):
            rank.silent_ticks += 1
            if rank.silent_ticks * HEARTBEAT_SECONDS >= limit:
                self.end(f"the heartbeat of {self._describe(number)} stopped")
        self._stalled_ticks += self.member is not None
        if self._stalled_ticks * HEARTBEAT_SECONDS >= _HUNG_SECONDS:
            self.end(f"it made no progress for {_HUNG_SECONDS} s")

    def explain(self, statuses: list[int | None]) -> str:
        """Why it ended, given its processes' exit statuses."""
        if self.reason:
            return self.reason
        who, status = self._describe(self._culprit), statuses[self._culprit]
        if status is None:
            return f"{who} is gone, and its host does not answer"
        return f"{who} ended ({signal.strsignal(-status) if status < 0 else f'status {status}'})"

    async def _listen(self, number: int) -> None:
        rank = self.ranks[number]
        async for message in rank.messages():
            rank.silent_ticks = 0
            if self.has_ended:
                break
            self._handle(rank, message)
        if not self.has_ended:
            self._culprit = number
            self.end(None)

    def _handle(self, rank: Rank, message: FromReplica) -> None:
        match message:
            case Report() if self.member:
                self.status = message.status
                self.was_useful |= bool(message.computed_tokens) or any(
                    it.picture for it in message.outputs
                )
                self._owner.on_report(self.member, message)
            case Heartbeat() if message.progress != rank.progress:
                rank.progress, self._stalled_ticks = message.progress, 0
            case Trial() if self.member:
                self.member.trial = message.id
            case Notice():
                for each in self.ranks:
                    each.send(message)
            case Loading():
                rank.loaded_bytes = message.done_bytes
                done = sum(it.loaded_bytes for it in self.ranks)
                self._owner.on_progress(min(done, message.total_bytes), message.total_bytes)
            case Failed():
                self.end(message.reason)
            case Ready():
                self._join(message)

    def _join(self, ready: Ready) -> None:
        peer, leader, pace = (
            Peer(self._name, ready.holdings),
            self.ranks[0],
            ready.tokens_per_second,
        )
        self.member = Member(
            peer, self._role, pace, ready.facts.blocks, leader.send, leader.post.host
        )
        self._joined = time.monotonic()
        try:
            self._owner.on_join(self.member, ready.facts)
        except StartupError as error:
            self.member = None
            self.end(str(error))
        else:
            self._on_ready(ready.facts)

    def end(self, reason: str | None) -> None:
        if self.has_ended:
            return
        self.has_ended, self.reason, self.status = True, reason, Status()
        for rank in self.ranks:
            rank.hang_up()
        if self.member:
            self.was_useful |= time.monotonic() - self._joined > _STABLE_SECONDS
            self._owner.on_leave(self.member)

    def _describe(self, number: int) -> str:
        host = self.ranks[number].post.host
        who = f"rank {number}" if len(self.ranks) > 1 else "the process"
        return who if host == LOOPBACK else f"{who} on {host}"
