"""Which block holds what. The pool deals in block numbers, and never touches their bytes."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import TypeAlias

Name: TypeAlias = tuple[int, bytes]  # a layer group and a block key


class BlockPool:
    """A block is held, idle (named, and kept until its memory is needed) or free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.touched = 0  # blocks from here on have never been used, and take no memory
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the first is evicted first
        self._free: list[int] = []
        self._blocks: dict[Name, int] = {}
        self._names: dict[int, Name] = {}

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - self.in_use

    def __contains__(self, name: Name) -> bool:
        return name in self._blocks

    def is_held(self, name: Name) -> bool:
        return self._blocks[name] in self._holders

    def hold(self, name: Name) -> int:
        block = self._blocks[name]
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1
        return block

    def allocate(self) -> int:
        """Take a block to write in. There must be one `available`."""
        if self._free:
            block = self._free.pop()
        elif self.touched < self.size:
            block, self.touched = self.touched, self.touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks[self._names.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, block: int, name: Name) -> int:
        """Name a block that is now full. Return the block to use: an earlier twin, if any."""
        if name in self._blocks:
            self.release([block])
            return self.hold(name)
        self._blocks[name], self._names[block] = block, name
        return block

    def release(self, blocks: Iterable[int]) -> None:
        """Those given first are evicted first."""
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._names:
                self._idle[block] = None
            else:
                self._free.append(block)
