"""Copies blocks to a lower tier in the background."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from paceline.kv.reader import Reader
from paceline.kv.store import BlockStore, Locate, union
from paceline.kv.tiers import Tier
from paceline.memory import anonymous_file
from paceline.protocol import Holding, Move, Name
from paceline.settings import Network

_MAX_BACKLOG = 1024  # lists of names; past it the tier is too slow, and misses some blocks


class Archiver:
    def __init__(
        self, tier: Tier, holdings: Sequence[Holding], locate: Locate, network: Network
    ) -> None:
        self._tier, self._locate = tier, locate
        self._copy = BlockStore(anonymous_file("archive"), 1, union(it.part for it in holdings))
        self._reader = Reader(holdings, self._copy, network)
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._jobs.put(tier.recount)
        self._warned = False
        threading.Thread(target=self._work, name="archiver", daemon=True).start()

    def keep(self, names: list[Name]) -> None:
        """Write these blocks, or refresh them. Those given last are evicted last."""
        if names and self._jobs.qsize() < _MAX_BACKLOG:
            self._jobs.put(partial(self._keep, names))

    def flush(self, seconds: float) -> None:
        done = threading.Event()
        self._jobs.put(done.set)
        done.wait(seconds)

    def _keep(self, names: list[Name]) -> None:
        for name in names:
            if not self._tier.refresh(name) and (place := self._locate(name)):
                # Copied first, so that a slow write can't be overtaken by an eviction.
                (whole,) = self._reader.copy([Move(name[0], place[0], 0)], math.inf)
                if whole and self._locate(name) == place:
                    self._tier.write(name, self._copy.view(0))

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except OSError as error:
                if not self._warned:
                    logging.getLogger("paceline").warning("--kv-disk is missing blocks: %s", error)
                self._warned = True
