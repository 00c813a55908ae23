"""Weights in the tile's own order, in memory that other processes can map."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from paceline.kernels.cpu.grouping import Grouping, Words, grouping_of
from paceline.kernels.cpu.pointer import Floats
from paceline.kernels.cpu.target import PANEL
from paceline.kernels.ops import QuantizedRows, Rows, WeightSpace
from paceline.memory import round_up

# Each side has an equal share of every panel, and is some weights laid end to end.
Sides: TypeAlias = Sequence[Sequence[Rows]]
_SLICE_BYTES = 1 << 20  # read and packed at a time, so that loading needs no second copy


@dataclass(frozen=True)
class PackedMatrix:
    address: int
    outputs: int
    inputs: int
    panels: int
    steps: int
    bias: NDArray[np.float32]  # in the panels' order
    heads: int = 1  # that each have inputs of their own, and whole panels
    head_outputs: int = 0  # without that padding
    is_gated: bool = False
    grouping: Grouping | None = None  # if it is quantized
    deltas: NDArray[np.int64] | None = None  # by slot, if it is adaptable


class Packer:
    def __init__(self, dtype: torch.dtype, stored: type[Floats], space: WeightSpace) -> None:
        self._dtype, self._pack = dtype, stored.pack
        self._memory, self._filled, self._used = space.memory, space.filled, space.start

    def plain(self, parts: Sequence[Rows], bias: torch.Tensor | None) -> PackedMatrix:
        biases = None if bias is None else [[bias[:, None]]]
        return self._store([parts], biases)

    def gated(self, gate: Rows, up: Rows, bias: torch.Tensor | None) -> PackedMatrix:
        biases = None if bias is None else [[half] for half in bias[:, None].chunk(2)]
        return self._store([[gate], [up]], biases)

    def by_head(self, heads: Sequence[torch.Tensor]) -> PackedMatrix:
        outputs = len(heads[0])
        padded = [functional.pad(head, (0, 0, 0, -outputs % PANEL)) for head in heads]
        return replace(self._store([padded], None), heads=len(heads), head_outputs=outputs)

    def _store(self, sides: Sides, biases: Sides | None) -> PackedMatrix:
        outputs, inputs = sum(part.shape[0] for part in sides[0]), sides[0][0].shape[1]
        dtype, pack = self._dtype, self._pack
        if grouping := grouping_of([part for side in sides for part in side]):
            sides = [[Words(cast(QuantizedRows, it), grouping) for it in side] for side in sides]
            dtype, pack = torch.int32, 1
        panels, steps = -(-outputs * len(sides) // PANEL), -(-sides[0][0].shape[1] // pack)
        panel_bytes = PANEL * steps * pack * dtype.itemsize
        start, self._used = self._used, self._used + round_up(panels * panel_bytes, 256)
        bias = np.zeros((panels, PANEL, 1), np.float32)
        if biases:
            _read_panels(torch.from_numpy(bias), biases, 0)
        if not self._filled:
            self._memory.commit(self._used)
            memory = self._memory.bytes[start : start + panels * panel_bytes]
            _fill(memory.reshape(panels, -1), sides, dtype, pack)
        address, is_gated = self._memory.address + start, len(sides) > 1
        return PackedMatrix(
            address, outputs, inputs, panels, steps, bias, is_gated=is_gated, grouping=grouping
        )


def _fill(panels: NDArray[np.uint8], sides: Sides, dtype: torch.dtype, pack: int) -> None:
    at_once = max(1, _SLICE_BYTES // panels.shape[1])
    unit = torch.int32 if pack * dtype.itemsize == 4 else torch.int16  # a pack moves as one integer
    for first in range(0, len(panels), at_once):
        packed = panels[first : first + at_once]
        # NumPy's memory, since glibc is bad at reusing PyTorch's aligned allocations.
        rows = torch.from_numpy(np.zeros_like(packed)).view(len(packed), PANEL, -1)
        _read_panels(rows.view(dtype), sides, first)
        torch.from_numpy(packed).view(unit).view(len(packed), -1, PANEL).copy_(rows.view(unit).mT)


def _read_panels(panels: torch.Tensor, sides: Sides, first: int) -> None:
    """Fill [panels, PANEL, inputs], from panel `first` on. Padding is left as it is."""
    width = PANEL // len(sides)
    for side, parts in zip(panels.split(width, dim=1), sides, strict=True):
        start, stop = first * width, (first + len(panels)) * width
        for part in parts:
            low, high = max(0, start), min(part.shape[0], stop)
            if low < high:
                places = torch.arange(low - start, high - start)
                side[places // width, places % width, : part.shape[1]] = part[low:high].to(
                    side.dtype
                )
            start, stop = start - part.shape[0], stop - part.shape[0]
