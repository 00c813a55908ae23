"""Divides the gateway's host's cores among the replicas of all models."""

from collections.abc import Collection
from typing import Protocol

from paceline.cluster.replica import Replica
from paceline.settings import Shape


class Sharer(Protocol):
    @property
    def replicas(self) -> Collection[Replica]: ...

    @property
    def is_busy(self) -> bool: ...

    def fixed_threads(self, replica: Replica) -> int | None: ...


class Cores:
    """Every rank has an equal share, and models with requests also have those of the idle ones."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.sharers: list[Sharer] = []

    def divide(self) -> None:
        busy = [it for it in self.sharers if it.is_busy]
        for replica, threads in (self._shares(self.sharers) | self._shares(busy)).items():
            replica.tune(replica.role, threads)

    def _shares(self, sharers: list[Sharer]) -> dict[Replica, int]:
        asked = {it: own.fixed_threads(it) for own in sharers for it in own.replicas}
        fixed = {it: threads for it, threads in asked.items() if threads}
        rest = [it for it in asked if it not in fixed]
        left = max(0, self._count - sum(it.shape.ranks * threads for it, threads in fixed.items()))
        return fixed | dict(zip(rest, divide_cores(left, [it.shape for it in rest]), strict=True))


def divide_cores(cores: int, shapes: list[Shape]) -> list[int]:
    """By replica, each rank's threads. Its ranks wait for each other, so they get as many."""
    share, spare = divmod(cores, sum(shape.ranks for shape in shapes) or 1)
    threads = []
    for shape in shapes:
        has_extra = spare >= shape.ranks
        spare -= has_extra * shape.ranks
        threads.append(max(1, share + has_extra))
    return threads
