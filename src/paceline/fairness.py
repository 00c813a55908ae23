"""The order in which tenants that wait for one thing get it."""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol


class Owned(Protocol):
    tenant: str


def in_turns[Work: Owned](waiting: Iterable[Work], running: Iterable[Owned]) -> list[Work]:
    """Tenants take turns, those with the least running first. Each keeps its own order."""
    served = Counter(work.tenant for work in running)
    turns = []
    for work in waiting:
        turns.append((served[work.tenant], work))
        served[work.tenant] += 1
    return [work for _, work in sorted(turns, key=lambda it: it[0])]
