"""Which block holds what. The pool deals in block numbers, and never touches their bytes."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import islice

from paceline.protocol import Name, Place


class BlockPool:
    """A block is held, idle (named, and kept until its memory is needed) or free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._generations: Counter[int] = Counter()  # a block's rises when it is evicted
        self.touched = 0  # blocks from here on have never been used, and take no memory
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the first is evicted first
        self._free: list[int] = []
        self._blocks: dict[Name, int] = {}
        self._names: dict[int, Name] = {}
        self._changes: dict[Name, bool] = {}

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

    def locate(self, name: Name) -> Place | None:
        """A block and its generation, for any thread. The bytes are good while that lasts."""
        if (block := self._blocks.get(name)) is None:
            return None
        generation = self._generations[block]
        return (block, generation) if self._names.get(block) == name else None

    def take_changes(self) -> tuple[list[Name], list[Name]]:
        """The names that were stored and that were evicted since the last call."""
        changes, self._changes = self._changes.items(), {}
        return [name for name, here in changes if here], [
            name for name, here in changes if not here
        ]

    def next_evicted(self, allocations: int) -> list[Name]:
        """What so many more would evict."""
        evictions = allocations - len(self._free) - (self.size - self.touched)
        return [self._names[block] for block in islice(self._idle, max(0, evictions))]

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
            name = self._names.pop(block)
            del self._blocks[name]
            self._generations[block] += 1
            self._changes[name] = False
        self._holders[block] = 1
        return block

    def publish(self, block: int, name: Name) -> int:
        """Name a block that is now full. Return the block to use: an earlier twin, if any."""
        if name in self._blocks:
            self.release([block])
            return self.hold(name)
        self._blocks[name], self._names[block] = block, name
        self._changes[name] = True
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
