"""Layer groups. A block holds some positions of one group, whose layers share a window.

Groups have the same number of layers, so one pool of equal blocks serves them all.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from paceline.kv.keys import BLOCK_TOKENS, blocks_for
from paceline.protocol import Name, Part

type Window = int | None


class LayerGroups:
    def __init__(self, layer_windows: Sequence[Window]) -> None:
        counts = Counter(layer_windows)
        self.layers_per_block = min(counts.values())
        self.windows: list[Window] = [  # by group
            window
            for window, count in counts.items()
            for _ in range(-(-count // self.layers_per_block))
        ]
        # Layers are dealt out in turn, so that each pipeline stage has as many of every group.
        self._groups: list[int] = []  # by layer
        seen: Counter[Window] = Counter()
        for window in layer_windows:
            turn = seen[window] % self.windows.count(window)
            self._groups.append(self.windows.index(window) + turn)
            seen[window] += 1

    def places_of(self, layers: range) -> list[tuple[int, int]]:
        """Each layer's group, and its slot in a block that holds only these layers."""
        groups = self._groups[layers.start : layers.stop]
        return [(group, groups[:index].count(group)) for index, group in enumerate(groups)]

    def part(self, layers: range, heads: range, token_bytes: int) -> Part:
        """`token_bytes` is what one head of one layer takes for a token."""
        slots = tuple(
            (self._groups[: layers.start].count(group), self._groups[: layers.stop].count(group))
            for group in range(len(self.windows))
        )
        return Part(slots, (heads.start, heads.stop), token_bytes * BLOCK_TOKENS)


def first_needed(window: Window, position: int) -> int:
    """The first block that the token at `position` attends to."""
    return max(0, position + 1 - window) // BLOCK_TOKENS if window else 0


def names_needed(
    windows: Sequence[Window],
    keys: Sequence[bytes],
    point: int,
    start: int = 0,
    stop: int | None = None,
) -> list[Name]:
    """The blocks that it takes to resume after `point` blocks, within `start:stop`, in order."""
    firsts = [first_needed(window, point * BLOCK_TOKENS) for window in windows]
    return [
        (group, keys[index])
        for index in range(max(start, min(firsts)), point if stop is None else stop)
        for group, first in enumerate(firsts)
        if index >= first
    ]


def peak_blocks(windows: Sequence[Window], tokens: int, chunk: int) -> int:
    """The most blocks that a sequence holds on its way to `tokens`, `chunk` at a time."""
    return sum(
        min(blocks_for(tokens), blocks_for((window or tokens) + chunk) + 1) for window in windows
    )


def resume_point(windows: Sequence[Window], limit: int, has: Callable[[int, int], bool]) -> int:
    """The most leading blocks, up to `limit`, that need not be computed.

    `has(group, index)` says whether a block is there. A window needs only its last few, so a
    later point can work where an earlier one does not.
    """
    best, run_starts = 0, [0] * len(windows)
    for index in range(limit):
        usable = True
        for group, window in enumerate(windows):
            if not has(group, index):
                if window is None:
                    return best
                run_starts[group] = index + 1
            usable &= run_starts[group] <= first_needed(window, (index + 1) * BLOCK_TOKENS)
        if usable:
            best = index + 1
    return best
