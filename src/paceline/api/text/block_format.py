"""For protocols whose answer is a list of blocks, each of which opens, grows and closes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from paceline.api.text.job import Job
from paceline.chat.answer import Delta, Ending, Part
from paceline.chat.tool_formats import Json


class BlockFormat(ABC):
    """A whole answer is what its stream adds up to."""

    names_events = True

    def __init__(self, job: Job) -> None:
        self._job = job
        self._blocks: list[Part] = []
        self._finish: Ending | None = None
        self._stop: str | None = None

    def whole(self, choices: list[tuple[int, Delta]]) -> Json:
        for _ in self.chunks(*choices[0]):
            pass
        return self._answer()

    def chunks(self, index: int, delta: Delta) -> Iterator[Json]:
        blocks = self._blocks
        for part in delta.parts:
            if not blocks or part.id or part.kind != blocks[-1].kind:
                yield from self._close(len(blocks) - 1) if blocks else ()
                blocks.append(replace(part, pieces=[]))
                yield from self._open(len(blocks) - 1)
            if text := part.text:
                blocks[-1].pieces.append(text)
                yield from self._grow(len(blocks) - 1, text)
        self._finish, self._stop = delta.finish, delta.stop
        if delta.finish and blocks:
            yield from self._close(len(blocks) - 1)

    @abstractmethod
    def _answer(self) -> Json:
        """As it stands."""

    @abstractmethod
    def _open(self, index: int) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, index: int, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, index: int) -> Iterator[Json]: ...
