"""Chooses a member for a request. Costs are in prompt tokens' worth of computing."""

import itertools
import random
from collections.abc import Sequence
from typing import Literal

from paceline.cluster.directory import Directory
from paceline.cluster.member import Member
from paceline.kv.keys import BLOCK_TOKENS
from paceline.protocol import Name

type Routing = Literal["cache", "round-robin"]

_PULL_COST = BLOCK_TOKENS / 16  # of a block: the copy, and the room for a second one
_STREAM_COST = 64  # a request that is already there takes a row of each of our steps
_TRIVIAL_BLOCKS = 4


class Router:
    def __init__(self, routing: Routing, directory: Directory) -> None:
        self._routing, self._directory = routing, directory
        self._turns, self._last_turn = itertools.count(), dict[str, int]()
        self._random = random.Random(0)

    def for_answer(self, members: Sequence[Member], prefix: list[Name], length: int) -> Member:
        """`prefix` is what the cluster has, or is computing, of a request's `length` tokens."""
        costs = self._costs(members, prefix, length) if self._routing == "cache" else {}
        chosen = min(
            members, key=lambda it: (costs.get(it, 0), self._last_turn.get(it.peer.name, -1))
        )
        self._last_turn[chosen.peer.name] = next(self._turns)
        return chosen

    def for_prefill(self, members: Sequence[Member], prefix: list[Name], length: int) -> Member:
        costs = self._costs(members, prefix, length)
        # Taking turns here too would pair each with the same decoder every time.
        return min(members, key=lambda it: (costs[it], self._random.random()))

    def _costs(
        self, members: Sequence[Member], prefix: list[Name], length: int
    ) -> dict[Member, float]:
        held: dict[Member, int] = {}
        # A template's opening, which every request shares, must not draw them all to one member.
        if len(members) > 1 and len(prefix) >= min(_TRIVIAL_BLOCKS, length / BLOCK_TOKENS / 2):
            held = self._directory.count_held(prefix)
        return {
            it: it.queued_tokens + _STREAM_COST * len(it.attempts) - _PULL_COST * held.get(it, 0)
            for it in members
        }
