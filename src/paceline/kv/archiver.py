"""Copies blocks to the disk tier in the background, as soon as they are full."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import numpy as np

from paceline.kv.disk import Disk
from paceline.kv.store import BlockStore, Locate
from paceline.protocol import Name

_MAX_BACKLOG = 1024  # lists of names; past it the disk is too slow, and misses some blocks


class Archiver:
    def __init__(self, disk: Disk, store: BlockStore, locate: Locate) -> None:
        self._disk, self._store, self._locate = disk, store, locate
        self._copy = np.empty(store.stride, np.uint8)
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._jobs.put(disk.recount)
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
            if not self._disk.refresh(name) and (place := self._locate(name)):
                block, generation = place
                # Copied first, so that a slow write can't be overtaken by an eviction.
                np.copyto(self._copy, self._store.view(block))
                if self._store.generations[block] == generation:
                    self._disk.write(name, self._copy)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except OSError as error:
                if not self._warned:
                    logging.getLogger("paceline").warning("--kv-disk is missing blocks: %s", error)
                self._warned = True
