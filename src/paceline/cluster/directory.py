"""Which member has each block, or is computing it. It is a hint: a pull can always miss."""

import itertools
from collections import Counter
from collections.abc import Iterable

import numpy as np

from paceline.cluster.member import Attempt, Member
from paceline.kv.keys import BLOCK_TOKENS
from paceline.protocol import Name


class Directory:
    """A block's holders are the bits of one number, which stays cheap when all have a prefix."""

    def __init__(self) -> None:
        self._holders: dict[Name, int] = {}
        self._bits: dict[Member, int] = {}
        self._held: dict[Member, set[Name]] = {}
        self._claims: dict[bytes, Attempt] = {}

    def __len__(self) -> int:
        return len(self._holders) + len(self._claims)

    def __contains__(self, name: Name) -> bool:
        return name in self._holders

    def join(self, member: Member) -> None:
        taken = set(self._bits.values())
        self._bits[member] = next(bit for bit in itertools.count() if bit not in taken)
        self._held[member] = set()

    def holds(self, member: Member, name: Name) -> bool:
        return bool(self._holders.get(name, 0) >> self._bits[member] & 1)

    def holders(self, name: Name) -> list[Member]:
        holders = self._holders.get(name, 0)
        return [member for member, bit in self._bits.items() if holders >> bit & 1]

    def count_held(self, names: Iterable[Name]) -> dict[Member, int]:
        """How many of these each member has, or is the first to compute."""
        sets = Counter(self._holders.get(name) or self._claimed(name[1]) for name in names)
        width = max(self._bits.values()) // 8 + 1
        packed = np.frombuffer(b"".join(it.to_bytes(width, "little") for it in sets), np.uint8)
        table = np.unpackbits(packed, bitorder="little").reshape(len(sets), 8 * width)
        counts = (np.fromiter(sets.values(), np.int32) @ table).tolist()
        return {member: counts[bit] for member, bit in self._bits.items()}

    def claimant(self, key: bytes) -> Attempt | None:
        return self._claims.get(key)

    def claim(self, attempt: Attempt, keys: Iterable[bytes]) -> None:
        """Note that it will compute these blocks, unless another already does."""
        attempt.claims = [key for key in keys if self._claims.setdefault(key, attempt) is attempt]

    def drop_claims(self, attempt: Attempt) -> None:
        for key in attempt.claims:
            if self._claims.get(key) is attempt:
                del self._claims[key]
        attempt.claims = []

    def add(self, member: Member, names: Iterable[Name]) -> None:
        held, own = self._held[member], 1 << self._bits[member]
        for name in names:
            held.add(name)
            self._holders[name] = self._holders.get(name, 0) | own
            if claimant := self._claims.pop(name[1], None):
                claimant.set_queued(max(0, claimant.queued_tokens - BLOCK_TOKENS))

    def remove(self, member: Member, names: Iterable[Name]) -> None:
        held, own = self._held[member], 1 << self._bits[member]
        for name in held.intersection(names):
            held.remove(name)
            if others := self._holders.pop(name) ^ own:
                self._holders[name] = others

    def forget(self, member: Member) -> None:
        self.remove(member, self._held[member])
        del self._held[member], self._bits[member]

    def _claimed(self, key: bytes) -> int:
        claimant = self._claims.get(key)
        return 1 << self._bits[claimant.member] if claimant else 0
