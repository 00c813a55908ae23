"""Rank 0 at work: it alternates between its messages and its engine's steps."""

import contextlib
import time
from queue import Empty
from typing import NoReturn

from paceline.engine.engine import Engine
from paceline.engine.guide import Guides
from paceline.engine.sequence import Sequence
from paceline.protocol import (
    Cancel,
    Fetch,
    Forget,
    Heartbeat,
    Holding,
    Load,
    Pulled,
    Ready,
    Report,
    SetAdapter,
    Status,
    Submit,
    Trial,
    Tune,
)
from paceline.replica.intake import Intake, Pull
from paceline.replica.keeper import Keeper
from paceline.replica.link import GatewayLink
from paceline.replica.puller import ThreadedPuller
from paceline.replica.team import Team

IDLE_SECONDS = 1  # between looks at deadlines, and before idle work begins


class Worker:
    def __init__(
        self,
        link: GatewayLink,
        engine: Engine,
        team: Team,
        holdings: tuple[Holding, ...],
        order: Load,
    ) -> None:
        assert order.lexicon
        network, self._guides = order.network, Guides(order.lexicon, link.inbox.put)
        self._link, self._engine, self._team, self._holdings = link, engine, team, holdings
        scheduler = engine.scheduler
        self._keeper = keeper = Keeper(scheduler.pool, holdings, order, engine.facts.spill_bytes)
        link.before_exit, is_kept = keeper.flush, keeper.has if keeper.source else None
        self._puller = ThreadedPuller(engine, team, network, keeper.source, link.inbox.put)
        self._intake = Intake(scheduler, self._puller, is_kept, time.monotonic)
        self._pulls: list[Pulled] = []
        self._turns = 0
        link.on_tune = self._tune
        engine.on_trial = lambda attempt: link.send(Trial(attempt))
        engine.encoder.wake = lambda: link.inbox.put(None)

    def run(self) -> NoReturn:
        engine, link, inbox = self._engine, self._link, self._link.inbox
        # Even an idle worker turns every second, so a lack of progress always means a hang.
        link.pulse = lambda: Heartbeat(engine.stage.progress() + self._turns)
        link.send(Ready(engine.facts, self._holdings, engine.pacer.tokens_per_second))
        report = Report([], Status())
        while True:
            if not (report.computed_tokens and engine.has_work) and not engine.encoder.current:
                self._wait()
            while not inbox.empty():
                self._handle(inbox.get())
            unchanged, report = Report([], report.status), self._step()
            if report != unchanged:
                link.send(report)
            self._turns += 1

    def _tune(self, order: Tune) -> None:
        self._engine.stage.ops.use_threads(order.threads)
        self._engine.pacer.gentle = order.role == "decode"

    def _wait(self) -> None:
        inbox = self._link.inbox
        with contextlib.suppress(Empty):
            return self._handle(inbox.get(timeout=IDLE_SECONDS))
        while inbox.empty() and self._engine.stage.use_idle_moment():
            self._turns += 1

    def _handle(self, message: object) -> None:
        match message:
            case Submit(alone=True):
                self._link.send(Trial(message.id))
                self._submit(message)
                self._link.send(Trial(None))
            case Submit():
                self._submit(message)
            case SetAdapter():
                self._team.tell(message)
                self._engine.stage.set_adapter(message)
            case Fetch():
                self._intake.fetch(message)
            case Cancel():
                self._intake.cancel(message.id)
            case Forget():
                self._puller.forget(message.peer)
            case Pull():
                self._intake.finish_pull(message)
                self._pulls.append(self._puller.describe(message))

    def _submit(self, request: Submit) -> None:
        sequence = Sequence(request, self._guides.start(request), self._engine.sights)
        self._intake.submit(sequence, request.lease)

    def _step(self) -> Report:
        self._intake.expire()
        report = self._engine.step()
        # A prompt's first blocks go last, since the rest are of no use without them.
        used = [name for it in report.outputs for name in reversed(self._intake.note_output(it))]
        self._keeper.note(report.stored, used)
        report.pulls = [*self._pulls, *map(self._puller.describe, self._intake.dropped)]
        self._pulls, self._intake.dropped = [], []
        report.status.waiting += self._intake.waiting
        report.status.blocks_in_use = self._engine.scheduler.pool.in_use
        return report
