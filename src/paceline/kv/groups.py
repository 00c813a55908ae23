"""Layer groups. A block holds some positions of one group, whose layers share a window.

Groups have the same number of layers, so one pool of equal blocks serves them all.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

from paceline.kv.keys import BLOCK_TOKENS, blocks_for
from paceline.protocol import Name

Window: TypeAlias = int | None
_PAGE = 4096


class LayerGroups:
    def __init__(self, layer_windows: Sequence[Window]) -> None:
        self.layers_per_block = min(Counter(layer_windows).values())
        self.windows: list[Window] = []  # by group
        self.places: list[tuple[int, int]] = []  # by layer: its group, and its slot in a block
        filling: dict[Window, int] = {}
        seen: Counter[Window] = Counter()
        for window in layer_windows:
            slot = seen[window] % self.layers_per_block
            if slot == 0:
                filling[window] = len(self.windows)
                self.windows.append(window)
            self.places.append((filling[window], slot))
            seen[window] += 1

    def block_stride(self, layer_bytes_per_token: int) -> int:
        """An odd number of pages, or one head's blocks would crowd into a few cache sets."""
        size = self.layers_per_block * layer_bytes_per_token * BLOCK_TOKENS
        return (-(-size // _PAGE) | 1) * _PAGE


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
