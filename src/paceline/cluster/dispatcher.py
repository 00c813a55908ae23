"""Sees each record through to its end, whichever replicas come and go. It does no I/O itself."""

import time
from collections.abc import Callable, Sequence

from paceline.cluster.member import Attempt, Member
from paceline.cluster.metrics import Metrics
from paceline.cluster.placer import Placer
from paceline.cluster.quota import Quota
from paceline.cluster.record import Record
from paceline.errors import RequestError
from paceline.fairness import in_turns
from paceline.protocol import Cancel, Forget, Output, Report

_MAX_CONVICTIONS = 2
_RESTART_WAIT_SECONDS = 300
_ROOM_WAIT_SECONDS = 10
_MAX_MISFITS = 16  # looked at in one pass


class Dispatcher:
    def __init__(
        self, placer: Placer, quota: Quota, metrics: Metrics, clock: Callable[[], float]
    ) -> None:
        self._placer, self._quota, self._metrics, self._clock = placer, quota, metrics, clock
        self.adapters = placer.adapters
        self._records: dict[Record, None] = {}
        self._unplaced: dict[Record, float] = {}  # for want of a member or of room: since when
        self._last_forced = 0.0
        self._refusal: RequestError | None = None
        self.on_wake: Callable[[], None] = lambda: None  # for a record that finds no others

    @property
    def is_busy(self) -> bool:
        return bool(self._records)

    @property
    def waiting(self) -> int:
        """Choices that no replica has been asked to run yet."""
        return len(self._unplaced) + self._placer.waiting

    def submit(self, records: Sequence[Record]) -> None:
        """Start all the choices of one request, or none."""
        if self._refusal:
            raise self._refusal
        self._quota.take(records[0].tenant, len(records))
        try:
            for adapter in filter(None, (record.adapter for record in records)):
                self.adapters.hold(adapter)  # only the first can fail
        except RequestError:
            self._quota.give_back(records[0].tenant, len(records))
            raise
        was_busy = self.is_busy
        self._records.update(dict.fromkeys(records))
        if not was_busy:
            self.on_wake()
        for record in records:
            self._place(record)

    def cancel(self, records: Sequence[Record], reason: str) -> None:
        """End those that have not ended."""
        if live := [record for record in records if record in self._records]:
            for record in live:
                self._forget(record, reason)
            self._placer.settle()
            self._place_waiting()

    def fail_all(self, error: RequestError) -> None:
        """And any that come later."""
        self._refusal = error
        for record in [*self._unplaced, *self._records]:  # so that none is placed meanwhile
            self._fail(record, error)

    def join(self, member: Member) -> None:
        self._placer.members.append(member)
        self._placer.directory.join(member)
        self.adapters.supply(member)
        self._place_waiting()

    def drain(self, members: Sequence[Member], can_move: Callable[[Attempt], bool]) -> None:
        """Move their records to the others, which pull their blocks."""
        for member in members:
            member.is_leaving = True
        attempts = [it for member in members for it in member.attempts.values()]
        moving = dict.fromkeys(it.record for it in attempts if can_move(it))
        for record in moving:
            self._placer.withdraw(record)
        for record in moving:
            self._move(record)
        self._placer.settle()

    def may_pull_from(self, member: Member) -> bool:
        return any(
            member in it.sources and not it.answered
            for attempts in self._placer.attempts.values()
            for it in attempts
        )

    def leave(self, member: Member) -> None:
        """A member has died. Its records go on elsewhere, from their last token."""
        placer = self._placer
        placer.members.remove(member)
        if not placer.members:
            self._unplaced = dict.fromkeys(self._unplaced, self._clock())
        placer.directory.forget(member)
        for other in placer.members:
            other.send(Forget(member.peer))
        orphans = list(member.attempts.values())
        for attempt in orphans:
            placer.withdraw(attempt.record)
            if attempt.submitted and member.trial in (None, attempt.id):
                attempt.record.strikes += 1
                attempt.record.convictions += member.trial == attempt.id
        for record in (attempt.record for attempt in orphans):
            if record.convictions >= _MAX_CONVICTIONS:
                message = f"{record.strikes} replicas died on this request, so it was given up"
                self._fail(record, RequestError(message, status=500, code="replica_killed"))
            elif record in self._records:
                self._move(record)
        placer.settle()

    def on_report(self, member: Member, report: Report) -> None:
        member.trial = None
        self._placer.directory.remove(member, report.evicted)
        self._placer.directory.add(member, report.stored)
        self._placer.embeddings.add(report.encoded)
        has_news = bool(report.stored)
        for output in report.outputs:
            if attempt := member.attempts.get(output.id):
                has_news |= not attempt.answered
                self._on_output(attempt, output)
            elif not output.finish:  # nobody is listening, whatever became of the first notice
                member.send(Cancel(output.id))
        if has_news:
            self._placer.settle()
        if any(output.finish for output in report.outputs):
            self._place_waiting()

    def tick(self) -> None:
        """Call it now and then, for the deadlines."""
        self._placer.settle()
        now = self._clock()
        for record, since in list(self._unplaced.items()):
            if not self._placer.members:
                if now > since + _RESTART_WAIT_SECONDS:
                    message = f"no replica came back within {_RESTART_WAIT_SECONDS} s"
                    self._fail(record, RequestError(message, status=503))
            elif now > max(since, self._last_forced) + _ROOM_WAIT_SECONDS:
                self._last_forced = now  # or smaller ones could pass it for ever
                self._place(record, may_wait=False)
        self._place_waiting()

    def _move(self, record: Record) -> None:
        self._metrics.migrations.inc()
        record.has_moved = True
        self._place(record)

    def _place_waiting(self) -> None:
        if not self._unplaced or not self._placer.members:
            return
        misfits = 0
        for record in in_turns(self._unplaced, self._placer.attempts):
            misfits += not self._place(record)
            if misfits >= _MAX_MISFITS:
                return

    def _place(self, record: Record, may_wait: bool = True) -> bool:
        placer = self._placer
        if not placer.members or not placer.place(record, may_wait and not record.output):
            self._unplaced.setdefault(record, self._clock())
            return False
        self._unplaced.pop(record, None)
        record.route.append(placer.attempts[record][-1].member.peer.name)
        if record.last_output is None:
            record.replica = record.route[-1]
            record.listener.on_placed()
        return True

    def _on_output(self, attempt: Attempt, output: Output) -> None:
        record, attempts = attempt.record, self._placer.attempts[attempt.record]
        if not attempt.answered:
            attempt.answered, attempt.skipped_tokens = True, output.cached_tokens
            self._placer.note_computed(attempt)
            if attempt.prefill_only:
                del attempt.member.attempts[attempt.id]  # but its lease lasts until the answer
                return
            if record.last_output is None:
                # What its own prefill computed was not cached when it came.
                record.cached_tokens = min(it.skipped_tokens for it in attempts)
                if record.has_moved or record.replans:  # nor was what an earlier attempt computed
                    record.cached_tokens = min(record.cached_tokens, record.found_tokens or 0)
                record.pulled_tokens, record.disk_tokens = output.pulled_tokens, output.disk_tokens
            if len(attempts) > 1:
                self._placer.end(attempts.pop(0))
        if output.error:
            return self._fail(record, RequestError(output.error, status=output.error_status))
        if output.steps:  # no gain that outlives its replica, so its strikes stay
            return record.listener.on_output(record, output)
        self._metrics.note_output(record, output)
        record.output.extend(output.tokens)
        record.last_output = time.monotonic()
        record.first_output = record.first_output or record.last_output
        record.strikes = record.convictions = record.replans = 0
        if output.finish:
            self._forget(record, output.finish)
        record.listener.on_output(record, output)

    def _fail(self, record: Record, error: RequestError) -> None:
        if record in self._records:
            self._forget(record, "error")
            record.listener.abort(error)

    def _forget(self, record: Record, reason: str) -> None:
        del self._records[record]
        record.ending = reason
        self._unplaced.pop(record, None)
        self._placer.withdraw(record)
        self._quota.give_back(record.tenant)
        if record.adapter:
            self.adapters.release(record.adapter)
        self._metrics.note_end(record, reason)
