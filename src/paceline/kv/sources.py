"""Where a pull finds its blocks. Every source gives places in a pool that ranks can then read."""

from collections.abc import Callable
from typing import Protocol

from paceline.kv import wire
from paceline.kv.holder import Holder
from paceline.kv.reader import HolderLink
from paceline.kv.store import BlockStore, stride_of
from paceline.kv.tiers import Tier
from paceline.memory import anonymous_file
from paceline.protocol import DISK, Move, Name, Part, Peer, Place
from paceline.settings import Network

_STAGING_BYTES = 16 << 20


class Source(Protocol):
    """It is for one thread, and may raise OSError."""

    peer: Peer
    at_once: int  # the most names in one call

    def find(self, names: list[Name]) -> list[Place | None]: ...

    def confirm(self, names: list[Name], places: list[Place | None]) -> list[bool]:
        """After copying: which blocks have stayed where they were found."""

    def close(self) -> None: ...


class PeerSource:
    at_once = wire.MAX_BLOCKS

    def __init__(self, peer: Peer, network: Network) -> None:
        self.peer, self._link = peer, HolderLink(peer.holdings[0], network)

    def find(self, names: list[Name]) -> list[Place | None]:
        return self._link.find(names)

    def confirm(self, names: list[Name], places: list[Place | None]) -> list[bool]:
        return [before == now for before, now in zip(places, self.find(names), strict=True)]

    def close(self) -> None:
        self._link.close()


class TierSource:
    """A tier has whole blocks, whatever layout wrote them. They go through a small pool."""

    def __init__(self, tiers: list[Tier], whole: Part, network: Network) -> None:
        self._tiers, self.at_once = tiers, max(1, _STAGING_BYTES // stride_of(whole))
        self._staging = BlockStore(anonymous_file("staging"), self.at_once, whole)
        self.peer = Peer(DISK, (Holder(self._staging, network).holding,))

    def find(self, names: list[Name]) -> list[Place | None]:
        return [
            (block, 0)
            if any(it.read(name, self._staging.view(block)) for it in self._tiers)
            else None
            for block, name in enumerate(names)
        ]

    def confirm(self, names: list[Name], places: list[Place | None]) -> list[bool]:
        return [True] * len(names)

    def close(self) -> None:
        """It lasts as long as its replica."""


def move(
    source: Source, names: list[Name], blocks: list[int], copy: Callable[[list[Move]], list[bool]]
) -> list[bool]:
    """Have those that the source has copied into `blocks`. Return which are good."""
    places = source.find(names)
    moves = [
        Move(group, place[0], block)
        for (group, _), place, block in zip(names, places, blocks, strict=True)
        if place
    ]
    if not moves:
        return [False] * len(names)
    copied = iter(copy(moves))
    stayed = source.confirm(names, places)
    return [bool(place and next(copied) and it) for place, it in zip(places, stayed, strict=True)]
