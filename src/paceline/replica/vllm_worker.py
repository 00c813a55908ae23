"""The worker of a replica whose engine is vLLM."""

from concurrent.futures import Future

import msgspec
from msgspec.structs import replace

from paceline.engine.sequence import Sequence
from paceline.kv.groups import Window, resume_point
from paceline.kv.keys import BLOCK_TOKENS
from paceline.kv.pool import BlockPool
from paceline.protocol import (
    Facts,
    Heartbeat,
    Holding,
    Load,
    Output,
    Peer,
    Report,
    SetAdapter,
    Status,
    Submit,
)
from paceline.replica.link import GatewayLink
from paceline.replica.team import Team
from paceline.replica.worker import Worker
from paceline.vllm_engine.adapters import Adapters
from paceline.vllm_engine.dock import Delivery, Dock, Receiver
from paceline.vllm_engine.runner import Runner
from paceline.vllm_engine.wire import Missed, Ticket


class _Request(Sequence):
    def __init__(self, submitted: Submit) -> None:
        super().__init__(submitted)
        self.submitted = submitted
        self.answering: Future[None] | None = None


class Handover:
    """It stands where the native scheduler does. vLLM has its own, so this only passes work on."""

    def __init__(self, runner: Runner, pool: BlockPool, own: Peer | None) -> None:
        """`own` is None if vLLM's blocks can't be shared."""
        self._runner, self.pool, self._own = runner, pool, own
        self.windows: list[Window] = [None]
        self.running: dict[int, Sequence] = {}  # none holds blocks of the pool
        self.requests: dict[int, _Request] = {}
        self.adapters = Adapters()

    def add(self, sequence: Sequence) -> None:
        assert isinstance(sequence, _Request)
        request, keys, ticket = sequence.submitted, sequence.keys, None
        if self._own:
            hit = resume_point(
                [None], sequence.reusable_blocks, lambda _, i: (0, keys[i]) in self.pool
            )
            images = tuple(replace(it, file=b"") for it in request.images)
            ticket = msgspec.msgpack.encode(
                Ticket(request.id, request.root, images, hit, self._own)
            )
            self._refresh(sequence)
        self.requests[sequence.id] = sequence
        sequence.answering = self._runner.start(
            request, ticket, self.adapters.by_slot.get(request.adapter)
        )

    def remove(self, sequence_id: int) -> None:
        if (sequence := self.requests.pop(sequence_id, None)) and sequence.answering:
            sequence.answering.cancel()
            self._refresh(sequence)

    def _refresh(self, sequence: Sequence) -> None:
        """Last blocks first: a prefix is of no use without its beginning."""
        names = [name for key in reversed(sequence.keys) if (name := (0, key)) in self.pool]
        self.pool.release(list(map(self.pool.hold, names)))


class VllmWorker(Worker):
    def __init__(
        self,
        link: GatewayLink,
        runner: Runner,
        dock: Dock,
        receiver: Receiver,
        handover: Handover,
        facts: Facts,
        team: Team,
        holding: Holding,
        order: Load,
    ) -> None:
        super().__init__(link, handover, facts, team, (holding,), order)
        self._runner, self._dock, self._receiver, self._handover = runner, dock, receiver, handover
        self._outputs: list[Output] = []
        self._computed = self._preemptions = self._beats = 0
        link.pulse = lambda: Heartbeat(self._beats)

    def _tokens_per_second(self) -> float:
        return self._runner.tokens_per_second

    def _sequence(self, request: Submit) -> Sequence:
        return _Request(request)

    def _set_adapter(self, order: SetAdapter) -> None:
        self._handover.adapters.set(order)

    def _handle(self, message: object) -> None:
        requests = self._handover.requests
        match message:
            case Output() if message.id in requests:
                self._note_output(requests[message.id], message)
            case Delivery():
                self._receiver.take(message)
            case Missed() if message.attempt in requests:
                requests[message.attempt].cached_tokens = message.blocks * BLOCK_TOKENS
            case _:
                super()._handle(message)

    def _note_output(self, request: _Request, output: Output) -> None:
        if not request.has_output and not output.error:
            request.has_output = True
            if request.cached_tokens is not None:  # vLLM still counts what it failed to load
                output.cached_tokens = min(output.cached_tokens, request.cached_tokens)
            self._computed += len(request.tokens) - output.cached_tokens - bool(output.tokens)
        self._computed += len(output.tokens)
        for token in output.tokens:
            request.append(token)
        self._outputs.append(output)
        if output.finish or output.error:
            self._handover.remove(request.id)

    def _step_engine(self) -> Report:
        runner = self._runner
        if self._dock.has_lost_one or runner.engine.errored:
            self._link.fail("vLLM's engine died")
        self._beats, preemptions = self._dock.beats, runner.preemptions
        running = min(runner.running, len(self._handover.requests))
        status = Status(running, len(self._handover.requests) - running)
        changes = self._pool.take_changes()
        report = Report(
            self._outputs, status, self._computed, preemptions - self._preemptions, *changes
        )
        self._outputs, self._computed, self._preemptions = [], 0, preemptions
        return report
