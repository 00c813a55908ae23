"""Weights on the device, and tables from which a kernel picks a matrix for each tile of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from paceline.kernels.grouping import Grouping, grouping_of
from paceline.kernels.ops import QuantizedRows, Rows
from paceline.kernels.reference import Matrix

ENTRY = 5  # in a table: the addresses of weights, scales and order, then outputs and places
_PLAIN_GROUP, _LEAST_GROUP = 64, 16
_SLICE = 1 << 22  # weights that are read at a time


class Form(NamedTuple):
    """What one launch of a kernel is compiled for."""

    kind: str = "plain"
    size: int = _PLAIN_GROUP  # inputs at a time
    is_ordered: bool = False
    alignment: int = _LEAST_GROUP  # of the number of places


@dataclass(frozen=True, eq=False)
class DeviceMatrix(Matrix):
    """If it is quantized, `weight` is bytes, with two places of 4 bits in each from the lowest."""

    form: Form
    inputs: int
    places: int  # those, with any padding
    scales: Tensor | None = None  # [groups][scales, zeros][outputs]
    order: Tensor | None = None  # the input for each place, or -1

    def entry(self) -> list[int]:
        arrays = self.weight, self.scales, self.order
        return [
            *(0 if it is None else it.data_ptr() for it in arrays),
            len(self.weight),
            self.places,
        ]

    def rows(self, numbers: Tensor) -> Tensor:
        """In fp32. It is plain, or of 8 bits in their own order."""
        rows = self.weight[numbers].float()
        if self.scales is None:
            return rows
        scales, zeros = self.scales[..., numbers].permute(1, 2, 0)[..., None]
        return ((rows.unflatten(1, (-1, self.form.size)) - zeros) * scales).flatten(1)[
            :, : self.inputs
        ]


def plain_matrix(weight: Tensor, bias: Tensor | None = None) -> DeviceMatrix:
    places = weight.shape[-1]
    return DeviceMatrix(weight, bias, Form(alignment=1) if places % 16 else Form(), places, places)


def load_matrix(
    parts: Sequence[Rows], bias: Tensor | None, dtype: torch.dtype, place: torch.device
) -> DeviceMatrix:
    outputs, inputs = sum(it.shape[0] for it in parts), parts[0].shape[1]
    bias, at_once = None if bias is None else bias.to(place, dtype), max(1, _SLICE // inputs)
    slices = [
        (part, slice(first, first + at_once))
        for part in parts
        for first in range(0, part.shape[0], at_once)
    ]
    grouping, done = grouping_of(parts), 0
    if not grouping or grouping.size < _LEAST_GROUP:
        weight = torch.empty(outputs, inputs, dtype=dtype, device=place)
        for part, rows in slices:
            some = part[rows]
            weight[done : (done := done + len(some))] = some
        return plain_matrix(weight, bias)
    packed = [_pack(cast(QuantizedRows, part), rows, grouping) for part, rows in slices]
    codes, scales = (torch.cat(it) for it in zip(*packed, strict=True))
    return DeviceMatrix(
        codes.to(place),
        bias,
        Form(grouping.kind, grouping.size, grouping.order is not None),
        inputs,
        len(grouping.sources) * grouping.size,
        scales.permute(1, 2, 0).contiguous().to(place),
        None if grouping.order is None else grouping.order.to(place, torch.int32),
    )


def _pack(part: QuantizedRows, rows: slice, grouping: Grouping) -> tuple[Tensor, Tensor]:
    values, scales, zeros = part.codes(rows)
    if grouping.order is not None:
        values = values[:, grouping.order]  # padding meets inputs of 0
    if grouping.bits == 4:
        values = values[:, ::2] | values[:, 1::2] << 4
    return values, torch.stack([scales, zeros.float()], dim=-1)[:, grouping.sources]


class Table:
    """Some matrices by number. It keeps them alive."""

    def __init__(self, matrices: Sequence[DeviceMatrix | None], place: torch.device) -> None:
        self._matrices, real = matrices, [it for it in matrices if it]
        self.outputs = max((len(it.weight) for it in real), default=0)
        self.by_form = {
            form: torch.tensor(
                [it.entry() if it and it.form == form else [0] * ENTRY for it in matrices],
                device=place,
            )
            for form in dict.fromkeys(it.form for it in real)
        }
