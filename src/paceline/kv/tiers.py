"""Where blocks are kept below the pool: in the host's memory, and then on disk."""

import threading
from collections import OrderedDict
from typing import Protocol

from paceline.kv.store import Bytes
from paceline.memory import private_bytes
from paceline.protocol import Name


class Tier(Protocol):
    """Of whole blocks, for any thread. `Disk` says what each call means."""

    def has(self, name: Name) -> bool: ...

    def read(self, name: Name, destination: Bytes) -> bool: ...

    def refresh(self, name: Name) -> bool: ...

    def write(self, name: Name, data: Bytes) -> None: ...

    def recount(self) -> None: ...


class HostTier:
    """For the blocks that a GPU's pool evicts. It takes its memory as it fills."""

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self._memory = private_bytes(blocks * block_bytes).reshape(blocks, block_bytes)
        self._slots: OrderedDict[Name, int] = OrderedDict()  # the first is evicted first
        self._lock = threading.Lock()

    def has(self, name: Name) -> bool:
        return name in self._slots

    def read(self, name: Name, destination: Bytes) -> bool:
        with self._lock:
            if (slot := self._slots.get(name)) is not None:
                destination[:] = self._memory[slot]
        return slot is not None

    def refresh(self, name: Name) -> bool:
        with self._lock:
            if is_here := name in self._slots:
                self._slots.move_to_end(name)
        return is_here

    def write(self, name: Name, data: Bytes) -> None:
        with self._lock:
            if name not in self._slots:
                is_full = len(self._slots) == len(self._memory)
                slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
                self._memory[slot], self._slots[name] = data, slot

    def recount(self) -> None:
        """Nothing else changes it."""
