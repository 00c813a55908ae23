"""Weights in the tile's own order, in memory that other processes can map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.kernels.cpu.pointer import Floats
from paceline.kernels.cpu.target import HALF_PANEL, PANEL
from paceline.kernels.ops import Rows, WeightSpace
from paceline.memory import round_up

_SLICE_BYTES = 1 << 20  # read and packed at a time, so that loading needs no second copy


@dataclass(frozen=True)
class PackedMatrix:
    address: int
    outputs: int
    inputs: int
    panels: int
    steps: int
    bias: NDArray[np.float32]  # in the panels' order


class Packer:
    def __init__(self, dtype: torch.dtype, stored: type[Floats], space: WeightSpace) -> None:
        self._dtype, self._pack = dtype, stored.pack
        self._memory, self._filled, self._used = space.memory, space.filled, space.start

    def plain(self, parts: Sequence[Rows], bias: torch.Tensor | None) -> PackedMatrix:
        outputs = sum(part.shape[0] for part in parts)

        def read(start: int, stop: int) -> torch.Tensor:
            return _padded_rows(parts, start, stop)

        panels = -(-outputs // PANEL)
        ordered = None if bias is None else _padded_rows([bias[:, None]], 0, panels * PANEL)
        return self._store(read, outputs, panels, parts[0].shape[1], ordered)

    def gated(self, gate: Rows, up: Rows, bias: torch.Tensor | None) -> PackedMatrix:
        outputs, inputs = gate.shape

        def read(start: int, stop: int, pair: Sequence[Rows] = (gate, up)) -> torch.Tensor:
            halves = [_padded_rows([part], start // 2, stop // 2) for part in pair]
            return torch.cat([half.unflatten(0, (-1, HALF_PANEL)) for half in halves], 1).flatten(
                0, 1
            )

        panels = -(-outputs // HALF_PANEL)
        ordered = None if bias is None else read(0, panels * PANEL, bias[:, None].chunk(2))
        return self._store(read, outputs, panels, inputs, ordered)

    def _store(
        self,
        read: Callable[[int, int], torch.Tensor],
        outputs: int,
        panels: int,
        inputs: int,
        bias: torch.Tensor | None,
    ) -> PackedMatrix:
        padded = round_up(inputs, self._pack)
        panel_bytes = PANEL * padded * self._dtype.itemsize
        start, self._used = self._used, self._used + round_up(panels * panel_bytes, 256)
        steps, address = padded // self._pack, self._memory.address + start
        biases = torch.zeros(panels * PANEL) if bias is None else bias.flatten()
        matrix = PackedMatrix(address, outputs, inputs, panels, steps, biases.numpy())
        if self._filled:
            return matrix
        self._memory.commit(self._used)
        # A pack moves as one integer.
        unit = torch.int32 if self._pack * self._dtype.itemsize == 4 else torch.int16
        memory = torch.from_numpy(self._memory.bytes[start : start + panels * panel_bytes])
        packed = memory.view(unit).view(panels, -1, PANEL)
        at_once = max(1, _SLICE_BYTES // panel_bytes)
        for first in range(0, panels, at_once):
            last = min(panels, first + at_once)
            rows = read(first * PANEL, last * PANEL).to(self._dtype)
            if padded != inputs:
                rows = torch.nn.functional.pad(rows, (0, padded - inputs))
            packed[first:last] = rows.contiguous().view(unit).view(last - first, PANEL, -1).mT
        return matrix


def _padded_rows(parts: Sequence[Rows], start: int, stop: int) -> torch.Tensor:
    """Rows `start:stop` of the parts laid end to end, followed by zeros."""
    pieces = []
    for part in parts:
        height = part.shape[0]
        if start < height and stop > 0:
            pieces.append(part[max(0, start) : min(height, stop)])
        start, stop = start - height, stop - height
    if stop > 0:
        pieces.append(pieces[0].new_zeros(stop, parts[0].shape[1]))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
