"""Which member has each block, or is computing it. It is a hint: a pull can always miss."""

from collections import defaultdict
from collections.abc import Iterable

from paceline.cluster.member import Attempt, Member
from paceline.kv.keys import BLOCK_TOKENS
from paceline.protocol import Name

Holders = tuple[Member, ...]


class Directory:
    def __init__(self) -> None:
        self._holders: dict[Name, Holders] = {}
        self._held: dict[Member, set[Name]] = defaultdict(set)
        self._claims: dict[bytes, Attempt] = {}

    def __len__(self) -> int:
        return len(self._holders) + len(self._claims)

    def __contains__(self, name: Name) -> bool:
        return name in self._holders

    def holders(self, name: Name) -> Holders:
        return self._holders.get(name, ())

    def eventual_holders(self, name: Name) -> Holders:
        claimant = self._claims.get(name[1])
        return self._holders.get(name) or ((claimant.member,) if claimant else ())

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
        held = self._held[member]
        for name in names:
            if name not in held:
                held.add(name)
                self._holders[name] = (*self.holders(name), member)
            if claimant := self._claims.pop(name[1], None):
                claimant.set_queued(max(0, claimant.queued_tokens - BLOCK_TOKENS))

    def remove(self, member: Member, names: Iterable[Name]) -> None:
        held = self._held[member]
        for name in held.intersection(names):
            held.remove(name)
            if others := tuple(
                holder for holder in self._holders.pop(name) if holder is not member
            ):
                self._holders[name] = others

    def forget(self, member: Member) -> None:
        self.remove(member, self._held[member])
        del self._held[member]
