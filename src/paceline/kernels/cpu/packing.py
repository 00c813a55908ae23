"""Weights in the tile's own order, in memory that other processes can map."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from paceline.kernels.cpu.pointer import Floats
from paceline.kernels.cpu.target import PANEL
from paceline.kernels.ops import Rows, WeightSpace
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
        panels, padded = -(-outputs * len(sides) // PANEL), round_up(inputs, self._pack)
        panel_bytes = PANEL * padded * self._dtype.itemsize
        start, self._used = self._used, self._used + round_up(panels * panel_bytes, 256)
        bias = np.zeros((panels, PANEL, 1), np.float32)
        if biases:
            _read_panels(torch.from_numpy(bias), biases, 0)
        if not self._filled:
            self._memory.commit(self._used)
            memory = self._memory.bytes[start : start + panels * panel_bytes]
            self._fill(memory.reshape(panels, -1), sides)
        address = self._memory.address + start
        return PackedMatrix(address, outputs, inputs, panels, padded // self._pack, bias)

    def _fill(self, panels: NDArray[np.uint8], sides: Sides) -> None:
        at_once = max(1, _SLICE_BYTES // panels.shape[1])
        # A pack moves as one integer.
        unit = torch.int32 if self._pack * self._dtype.itemsize == 4 else torch.int16
        for first in range(0, len(panels), at_once):
            packed = panels[first : first + at_once]
            # NumPy's memory, since glibc is bad at reusing PyTorch's aligned allocations.
            rows = torch.from_numpy(np.zeros_like(packed)).view(len(packed), PANEL, -1)
            _read_panels(rows.view(self._dtype), sides, first)
            torch.from_numpy(packed).view(unit).view(len(packed), -1, PANEL).copy_(
                rows.view(unit).mT
            )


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
