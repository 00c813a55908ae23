"""Works out the least change that turns a deployment's replicas into those that are wanted."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from paceline.cluster.layout import Duty
from paceline.settings import Role


class Change(NamedTuple):
    added: list[Duty]
    recast: dict[int, Role]
    removed: list[int]


def least_change(present: dict[int, Duty], wanted: Iterable[Duty]) -> Change:
    """Those that come first in `present` are kept first."""
    unfilled, spare = Counter(wanted), []
    for index, duty in present.items():
        if unfilled[duty]:
            unfilled[duty] -= 1
        else:
            spare.append(index)
    recast = {}
    for index in spare:
        if fitting := [it for it in unfilled.elements() if it[1] == present[index][1]]:
            unfilled[fitting[0]] -= 1
            recast[index] = fitting[0][0]
    return Change(list(unfilled.elements()), recast, [it for it in spare if it not in recast])
