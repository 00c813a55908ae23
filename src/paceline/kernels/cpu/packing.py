"""Weights in the tile's own order, in memory that other processes can map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from paceline.kernels.cpu.linear import FP8, INTEGERS, PLAIN, SLIM
from paceline.kernels.cpu.pointer import I32, I64, Floats
from paceline.kernels.cpu.slim import EXPONENTS, QUAD, QUAD_INPUTS, slim_panels
from paceline.kernels.cpu.target import PANEL
from paceline.kernels.cpu.threads import address
from paceline.kernels.cpu.words import Words
from paceline.kernels.grouping import Grouping, grouping_of
from paceline.kernels.ops import QuantizedRows, Rows, WeightSpace
from paceline.memory import round_up

# Each side has an equal share of every panel, and is some weights laid end to end.
type Sides = Sequence[Sequence[Rows]]
_ALIGNMENT = 256
_SLICE_BYTES = 1 << 20  # read and packed at a time, so that loading needs no second copy


class Form(NamedTuple):
    """As in `Linear`."""

    coding: int
    units: int
    unit_inputs: int
    unit_steps: int
    starts: int = 0


@dataclass(frozen=True)
class PackedMatrix:
    address: int
    outputs: int
    inputs: int
    panels: int
    form: Form
    bias: NDArray[np.float32]  # in the panels' order
    heads: int = 1  # that each have inputs of their own, and whole panels
    head_outputs: int = 0  # without that padding
    is_gated: bool = False
    grouping: Grouping | None = None  # if it is quantized
    deltas: NDArray[np.int64] | None = None  # by slot, if it is adaptable


class Packer:
    def __init__(
        self, dtype: torch.dtype, stored: type[Floats], space: WeightSpace, slims: bool
    ) -> None:
        self._dtype, self._pack, self._slims = dtype, stored.pack, slims and dtype == torch.bfloat16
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
        panels, pack = -(-outputs * len(sides) // PANEL), self._pack
        if grouping := grouping_of([part for side in sides for part in side]):
            words = [[Words(cast(QuantizedRows, it), grouping) for it in side] for side in sides]
            coding = FP8 if grouping.kind == "fp8" else INTEGERS
            form = Form(coding, len(grouping.sources), grouping.size, grouping.steps)
            place = self._copy(words, panels, torch.int32, 1)
        elif self._slims and inputs % QUAD_INPUTS == 0:
            place = self._slim(sides, panels, inputs // QUAD_INPUTS)
            form = Form(SLIM, inputs // QUAD_INPUTS, QUAD_INPUTS, QUAD, place)
        else:
            form = Form(PLAIN, -(-inputs // pack), pack, 1)
            place = self._copy(sides, panels, self._dtype, pack)
        bias = np.zeros((panels, PANEL, 1), np.float32)
        if biases:
            _read_panels(torch.from_numpy(bias), biases, 0)
        return PackedMatrix(
            place, outputs, inputs, panels, form, bias, is_gated=len(sides) > 1, grouping=grouping
        )

    def _copy(self, sides: Sides, panels: int, dtype: torch.dtype, pack: int) -> int:
        start = end = self._used
        self._used += round_up(panels * _panel_bytes(sides, dtype, pack), _ALIGNMENT)
        if not self._filled:
            self._memory.commit(self._used)
            for _, packed in _packed(sides, panels, dtype, pack):
                self._memory.bytes[end : (end := end + packed.size)] = packed.ravel()
        return self._memory.address + start

    def _slim(self, sides: Sides, panels: int, quads: int) -> int:
        """They follow a table of their starts and their end, in words from that table."""
        start, table_bytes = self._used, 8 * (panels + 1)
        starts = self._memory.bytes[start : start + table_bytes].view(np.int64)
        if not self._filled:
            self._memory.commit(start + table_bytes)
            starts[0] = round_up(table_bytes, _ALIGNMENT) // 4
            spare = np.empty(EXPONENTS + quads, np.int32)
            for first, packed in _packed(sides, panels, self._dtype, self._pack):
                self._memory.commit(start + 4 * int(starts[first]) + packed.size)
                y, x, scratch = (I32(address(it)) for it in (starts, packed, spare))
                slim_panels(y, I64(address(starts[first:])), x, len(packed), quads, scratch)
        self._used += round_up(4 * int(starts[-1]), _ALIGNMENT)
        return address(starts)


def _panel_bytes(sides: Sides, dtype: torch.dtype, pack: int) -> int:
    return PANEL * round_up(sides[0][0].shape[1], pack) * dtype.itemsize


def _packed(
    sides: Sides, panels: int, dtype: torch.dtype, pack: int
) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """A few panels at a time, with the number of the first."""
    size = _panel_bytes(sides, dtype, pack)
    at_once = max(1, _SLICE_BYTES // size)
    unit = torch.int32 if pack * dtype.itemsize == 4 else torch.int16  # a pack moves as one integer
    for first in range(0, panels, at_once):
        # NumPy's memory, since glibc is bad at reusing PyTorch's aligned allocations.
        packed = np.empty((min(at_once, panels - first), size), np.uint8)
        rows = torch.from_numpy(np.zeros_like(packed)).view(len(packed), PANEL, -1)
        _read_panels(rows.view(dtype), sides, first)
        torch.from_numpy(packed).view(unit).view(len(packed), -1, PANEL).copy_(rows.view(unit).mT)
        yield first, packed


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
