"""Rank 0 of an image replica at work: it forms batches, and reports each step."""

import contextlib
import time
import traceback
from queue import Empty
from typing import NoReturn

from paceline.diffusion.lockstep import AbandonedError, Lockstep
from paceline.diffusion.studio import Studio, painting_of
from paceline.errors import one_line
from paceline.fairness import in_turns
from paceline.protocol import Cancel, Output, Paint, Report, Status, Submit, Trial
from paceline.replica.link import GatewayLink

_IDLE_SECONDS = 1
_LINGER_SECONDS = 0.005  # after a request, for those that came with it
_MAX_LINGER_SECONDS = 0.05


class _NotWorthFinishingError(Exception):
    pass


class Painter:
    def __init__(self, link: GatewayLink, studio: Studio, lockstep: Lockstep, most: int) -> None:
        self._link, self._studio, self._lockstep, self._most = link, studio, lockstep, most
        self._requests: dict[int, Submit] = {}  # waiting or running, oldest first
        self._apart: set[int] = set()  # those of a batch that failed
        self._batch: list[Submit] = []
        self._last_turns: dict[str, int] = {}  # by tenant
        self._has_begun = False
        self.turns = 0
        studio.on_step = self._on_step

    def run(self) -> NoReturn:
        while True:
            self.turns += 1
            if not self._requests:
                self._wait()
            self._read(0)
            if self._requests:
                self._batch = self._next_batch()
                outputs = self._paint()
                for output in outputs:
                    self._forget(output.id)
                self._batch = []
                self._report(outputs)

    def _wait(self) -> None:
        with contextlib.suppress(Empty):
            self._handle(self._link.inbox.get(timeout=_IDLE_SECONDS))
            self._read(_LINGER_SECONDS)

    def _read(self, patience: float) -> None:
        deadline = time.monotonic() + _MAX_LINGER_SECONDS
        with contextlib.suppress(Empty):
            while True:
                self._handle(self._link.inbox.get(timeout=patience * (time.monotonic() < deadline)))

    def _handle(self, message: object) -> None:
        match message:
            case Submit():
                self._requests[message.id] = message
            case Cancel() if message.id in self._requests:
                self._forget(message.id)
                if not self._batch:
                    self._report([])

    def _forget(self, attempt: int) -> None:
        self._requests.pop(attempt, None)
        self._apart.discard(attempt)

    def _next_batch(self) -> list[Submit]:
        first = min(self._requests.values(), key=lambda it: self._last_turns.get(it.tenant, 0))
        self._last_turns[first.tenant] = self.turns
        if self._is_alone(first):
            return [first]
        fitting = [
            it
            for it in self._requests.values()
            if it is not first and _shape(it) == _shape(first) and not self._is_alone(it)
        ]
        limit = min(self._most, self._studio.batch_limit(painting_of(first)))
        return [first, *in_turns(fitting, [first])][:limit]

    def _is_alone(self, request: Submit) -> bool:
        return request.alone or request.id in self._apart

    def _paint(self) -> list[Output]:
        batch, self._has_begun = self._batch, False
        self._report([])
        for link in self._lockstep.links:
            link.send(Paint(batch))
        try:
            return [it for it in self._studio.paint(batch) if it.id in self._requests]
        except _NotWorthFinishingError:
            return []
        except ConnectionError:
            raise
        except Exception as error:  # noqa: BLE001
            if len(batch) > 1:  # it may be one request's fault, or too much for the memory
                self._apart.update(it.id for it in batch if it.id in self._requests)
                return []
            # That is how pipelines refuse their arguments.
            is_refusal = isinstance(error, ValueError) and not self._has_begun
            if not is_refusal and not isinstance(error, AbandonedError):
                traceback.print_exc()
            message = f"the pipeline {'refused' if is_refusal else 'failed'}: {one_line(error)}"
            return [Output(batch[0].id, [], error=message, error_status=400 if is_refusal else 500)]

    def _on_step(self, done: int, total: int) -> None:
        self._has_begun = True
        self._read(0)
        wanted = [it for it in self._batch if it.id in self._requests]
        if not wanted or len(wanted) * total < len(self._batch) * (total - done):
            raise _NotWorthFinishingError  # any that are left start again, in a smaller batch
        self._report([Output(it.id, [], steps=(done, total)) for it in wanted])

    def _report(self, outputs: list[Output]) -> None:
        running, prompts = sum(it.id in self._requests for it in self._batch), self._studio.prompts
        status = Status(running, len(self._requests) - running)
        self._link.send(Report(outputs, status, encoded_prompts=prompts.encoded))
        prompts.encoded = 0
        if self._batch and self._batch[0].alone:  # a report ends a trial
            self._link.send(Trial(self._batch[0].id))


def _shape(request: Submit) -> object:
    painting = painting_of(request)
    sizes = {name: it.size for name, it in painting.sources.items()}
    return painting.mode, painting.settings, painting.texts.keys(), sizes
