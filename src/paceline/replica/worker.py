"""Rank 0 at work, whatever its engine: it alternates between its messages and that one's steps."""

import contextlib
import time
from abc import ABC, abstractmethod
from queue import Empty
from typing import NoReturn

from paceline.engine.sequence import Sequence
from paceline.protocol import (
    Cancel,
    Facts,
    Fetch,
    Forget,
    Holding,
    Load,
    Pulled,
    Ready,
    Report,
    SetAdapter,
    Status,
    Submit,
    Trial,
)
from paceline.replica.intake import Intake, Pull, Scheduler
from paceline.replica.keeper import Keeper
from paceline.replica.link import GatewayLink
from paceline.replica.puller import ThreadedPuller
from paceline.replica.team import Team

IDLE_SECONDS = 1  # between looks at deadlines, and before idle work begins


class Worker(ABC):
    def __init__(
        self,
        link: GatewayLink,
        scheduler: Scheduler,
        facts: Facts,
        team: Team,
        holdings: tuple[Holding, ...],
        order: Load,
    ) -> None:
        self._link, self._facts, self._team, self._holdings = link, facts, team, holdings
        self._pool = scheduler.pool
        self._keeper = keeper = Keeper(scheduler.pool, holdings, order, facts.spill_bytes)
        link.before_exit, is_kept = keeper.flush, keeper.has if keeper.source else None
        self._puller = ThreadedPuller(
            facts, self._tokens_per_second, team, order.network, keeper.source, link.inbox.put
        )
        self._intake = Intake(scheduler, self._puller, is_kept, time.monotonic)
        self._pulls: list[Pulled] = []
        # Even an idle worker turns every second, so a lack of progress always means a hang.
        self._turns = 0

    def run(self) -> NoReturn:
        link, inbox = self._link, self._link.inbox
        link.send(Ready(self._facts, self._holdings, self._tokens_per_second()))
        report = Report([], Status())
        while True:
            if not self._can_go_on(report):
                self._wait()
            while not inbox.empty():
                self._handle(inbox.get())
            unchanged, report = Report([], report.status), self._step()
            if report != unchanged:
                link.send(report)
            self._turns += 1

    @abstractmethod
    def _tokens_per_second(self) -> float: ...

    @abstractmethod
    def _sequence(self, request: Submit) -> Sequence: ...

    @abstractmethod
    def _set_adapter(self, order: SetAdapter) -> None: ...

    @abstractmethod
    def _step_engine(self) -> Report: ...

    def _can_go_on(self, last: Report) -> bool:
        """Without a message."""
        return False

    def _use_idle_moment(self) -> bool:
        """False if there is nothing to use it for."""
        return False

    def _wait(self) -> None:
        inbox = self._link.inbox
        with contextlib.suppress(Empty):
            return self._handle(inbox.get(timeout=IDLE_SECONDS))
        while inbox.empty() and self._use_idle_moment():
            self._turns += 1

    def _handle(self, message: object) -> None:
        match message:
            case Submit(alone=True):
                self._link.send(Trial(message.id))
                self._intake.submit(self._sequence(message), message.lease)
                self._link.send(Trial(None))
            case Submit():
                self._intake.submit(self._sequence(message), message.lease)
            case SetAdapter():
                self._set_adapter(message)
            case Fetch():
                self._intake.fetch(message)
            case Cancel():
                self._intake.cancel(message.id)
            case Forget():
                self._puller.forget(message.peer)
            case Pull():
                self._intake.finish_pull(message)
                self._pulls.append(self._puller.describe(message))

    def _step(self) -> Report:
        self._intake.expire()
        report = self._step_engine()
        # A prompt's first blocks go last, since the rest are of no use without them.
        used = [name for it in report.outputs for name in reversed(self._intake.note_output(it))]
        self._keeper.note(report.stored, used)
        report.pulls = [*self._pulls, *map(self._puller.describe, self._intake.dropped)]
        self._pulls, self._intake.dropped = [], []
        report.status.waiting += self._intake.waiting
        report.status.blocks_in_use = self._pool.in_use
        return report
