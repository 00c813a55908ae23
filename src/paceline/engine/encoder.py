"""Encodes images between steps, a slice of time after another, so that streams go on.

A tower is plain PyTorch code, which can only be left halfway if it has a thread of its own. That
thread and the engine's take turns, since they use the same kernels and cores.
"""

import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from paceline.engine.sights import Sight
from paceline.errors import one_line
from paceline.protocol import Embeddings

if TYPE_CHECKING:
    from paceline.models.vision.tower import Tower

_PREPARED_AHEAD = 2


class _UnwantedError(Exception):
    """Leaves the tower."""


class _Job:
    def __init__(self, tower: Tower, sight: Sight, wake: Callable[[], object]) -> None:
        self._tower, self._sight, self._wake = tower, sight, wake
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._deadline = 0.0
        self.is_prepared = self.has_ended = self._is_dropped = False
        threading.Thread(target=self._run, name="tower", daemon=True).start()

    def work(self, seconds: float) -> None:
        self._deadline, self._tower.pause = time.monotonic() + seconds, self._pause
        self._go.release()
        self._paused.acquire()

    def drop(self) -> None:
        self._is_dropped = True
        self._go.release()

    def _run(self) -> None:
        sight = self._sight
        try:
            try:
                inputs = self._tower.prepare(sight.image)
            finally:
                self.is_prepared = True
                self._wake()
                self._await_turn()
            sight.known = self._tower.encode(sight.image, inputs)
        except _UnwantedError:
            return
        except Exception as error:  # noqa: BLE001 (it must harm no other request)
            sight.error = f"the model can't take an image: {one_line(error)}"
        self.has_ended = True
        self._paused.release()

    def _pause(self) -> None:
        if time.monotonic() > self._deadline:
            self._paused.release()
            self._await_turn()

    def _await_turn(self) -> None:
        self._go.acquire()
        if self._is_dropped:
            raise _UnwantedError


class ImageEncoder:
    """The image that has waited longest takes turns with the smallest."""

    def __init__(self, tower: Tower | None) -> None:
        self._tower = tower
        self._queue: dict[Sight, _Job | None] = {}
        self._slices = 0
        self.wake: Callable[[], object] = lambda: None  # from any thread, once it has work to do

    @property
    def current(self) -> Sight | None:
        """The image that `work` would get on with."""
        turns = self._leaders()[:: -1 if self._slices % 2 else 1]
        return next((it for it in turns if (job := self._queue[it]) and job.is_prepared), None)

    def want(self, sights: Iterable[Sight]) -> None:
        """These and no others."""
        wanted = dict.fromkeys(sight for sight in sights if not sight.error)
        for sight in self._queue.keys() - wanted:
            if job := self._queue.pop(sight):
                job.drop()
        self._queue |= {sight: None for sight in wanted if sight not in self._queue}
        for sight in [*self._leaders(), *list(self._queue)[:_PREPARED_AHEAD]]:
            assert self._tower
            self._queue[sight] = self._queue[sight] or _Job(self._tower, sight, self.wake)

    def work(self, sight: Sight, seconds: float) -> list[Embeddings]:
        job = self._queue[sight]
        assert job
        job.work(seconds)
        self._slices += 1
        if not job.has_ended:
            return []
        del self._queue[sight]
        return [] if sight.error else [sight.known]

    def _leaders(self) -> list[Sight]:
        if not self._queue:
            return []
        return [next(iter(self._queue)), min(self._queue, key=lambda it: it.image.rows_from(0))]
