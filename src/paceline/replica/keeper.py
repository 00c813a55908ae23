"""Decides which blocks go to the tiers below a replica's pool, and when."""

from pathlib import Path

from paceline.kv.archiver import Archiver
from paceline.kv.disk import Disk
from paceline.kv.pool import BlockPool
from paceline.kv.sources import TierSource
from paceline.kv.store import stride_of, union
from paceline.kv.tiers import HostTier, Tier
from paceline.protocol import Holding, Load, Name

FLUSH_SECONDS = 2
_SPILL_AHEAD = 256  # allocations. Nothing waits for a copy, so it must begin before the eviction


class Keeper:
    def __init__(
        self, pool: BlockPool, holdings: tuple[Holding, ...], order: Load, spill_bytes: int
    ) -> None:
        whole, self._pool, self._tiers = union(it.part for it in holdings), pool, list[Tier]()

        def add(tier: Tier) -> Archiver:
            self._tiers.append(tier)
            return Archiver(tier, holdings, pool.locate, order.network)

        blocks = spill_bytes // stride_of(whole)
        self._spiller = add(HostTier(blocks, stride_of(whole))) if blocks else None
        self._archiver = add(Disk(Path(order.disk.folder), order.disk.size)) if order.disk else None
        self.source = TierSource(self._tiers, whole, order.network) if self._tiers else None

    def has(self, name: Name) -> bool:
        return any(tier.has(name) for tier in self._tiers)

    def note(self, stored: list[Name], used: list[Name]) -> None:
        """After a step. The disk gets blocks at once, since it has to outlast a crash."""
        if self._archiver:
            self._archiver.keep(stored + used)
        if self._spiller and (stored or used):
            doomed = self._pool.next_evicted(min(_SPILL_AHEAD, self._pool.size // 2))
            self._spiller.keep([name for name in doomed if not self._tiers[0].has(name)])

    def flush(self) -> None:
        if self._archiver:
            self._archiver.flush(FLUSH_SECONDS)
