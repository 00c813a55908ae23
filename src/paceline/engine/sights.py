"""A sequence's images: where their tokens lie, and which of those have embeddings yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from paceline.protocol import Embeddings, Image, Submit


@dataclass(eq=False)
class Sight:
    """One image's content, for all of the sequences that show it."""

    image: Image
    known: Embeddings
    error: str | None = None


class Run(NamedTuple):
    start: int
    stop: int
    image: Image
    sight: Sight
    rows_left: int  # of the image's, from `start` on


class Sights:
    """Each is kept while a sequence has it."""

    def __init__(self) -> None:
        self._by_key: WeakValueDictionary[bytes, Sight] = WeakValueDictionary()

    def runs_of(self, request: Submit) -> list[Run]:
        runs = []
        for image in request.images:
            sight = self._by_key.setdefault(image.key, Sight(image, Embeddings(image.key)))
            runs += [Run(*span, image, sight, image.rows_from(span[0])) for span in image.runs]
        for given in request.embeddings:
            if given.rows > (sight := self._by_key[given.key]).known.rows:
                sight.known = given
        return runs


def first_unseen(runs: Sequence[Run], position: int) -> Run | None:
    """The first run from `position` on that lacks embeddings."""
    for run in runs:
        needed = run.rows_left - max(0, position - run.start)
        if position < run.stop and needed > run.sight.known.rows:
            return run
    return None


def overlaps(runs: Sequence[Run], start: int, stop: int) -> Iterator[tuple[Run, slice, memoryview]]:
    """Each run within these positions: its part of them, and the embeddings for that part."""
    for run in runs:
        if (first := max(start, run.start)) < (last := min(stop, run.stop)):
            known = run.sight.known
            size, row = (
                len(known.data) // known.rows,
                known.rows - run.rows_left + first - run.start,
            )
            data = memoryview(known.data)[row * size : (row + last - first) * size]
            yield run, slice(first - start, last - start), data


def turn_by_grids(runs: Sequence[Run], start: int, turns: NDArray[np.int32]) -> None:
    """Change [positions from `start`, 3] to time, row and column. Text goes on after the longer."""
    for run in runs:
        if columns := run.image.columns:
            count = run.stop - run.start
            inside = turns[max(0, run.start - start) : max(0, run.stop - start)]
            if len(inside):
                index = np.arange(len(inside)) + max(0, start - run.start)
                inside += (np.stack([0 * index, index // columns, index % columns]) - index).T
            turns[max(0, run.stop - start) :] -= count - max(columns, count // columns)
