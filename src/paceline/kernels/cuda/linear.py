"""The products that cuBLAS has no call for: quantized weights, and a matrix for each row.

A visit is one row at one matrix of a table. Visits are sorted into tiles that each read one matrix.
Nothing here waits for the device, so it can all be in a graph.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.cuda.matrices import ENTRY, Table


class Visits(NamedTuple):
    numbers: Tensor  # [tiles * height], or -1 for padding
    owners: Tensor  # [tiles]: each one's matrix, or one past the last
    height: int


def sort_visits(owners: Tensor, count: int) -> Visits:
    """`owners` is each visit's matrix, below `count`."""
    visits, owners = len(owners), owners.long()
    height = _height(visits // min(count, visits))
    tiles = visits // height + min(count, visits)
    sizes = owners.new_zeros(count).scatter_add_(0, owners, torch.ones_like(owners))
    padding, (ordered, order) = -sizes % height, owners.sort(stable=True)
    places = torch.arange(visits, device=owners.device) + (padding.cumsum(0) - padding)[ordered]
    numbers = owners.new_full([tiles * height], -1).scatter_(0, places, order)
    firsts = torch.arange(0, tiles * height, height, device=owners.device)
    return Visits(
        numbers, torch.searchsorted((sizes + padding).cumsum(0), firsts, right=True), height
    )


def multiply(
    x: Tensor,
    table: Table,
    visits: Visits | None = None,
    copies: int = 1,
    onto: Tensor | None = None,
) -> Tensor:
    """A row for each visit, where each row of `x` makes `copies` of those.

    With no `visits`, every row takes the first matrix. One that has none gets zeros.
    """
    rows = len(x) * copies
    y = x.new_zeros(rows, table.outputs) if onto is None else onto
    height = visits.height if visits else _height(rows)
    width, tiles = 2 * height, len(visits.owners) if visits else triton.cdiv(rows, height)
    for form, entries in table.by_form.items():
        _multiply[tiles, triton.cdiv(table.outputs, width)](
            x, y, entries, *(visits[:2] if visits else (entries, entries)), len(entries), rows,
            x.stride(0), y.stride(0), copies, bool(visits), onto is not None, *form, ENTRY,
            height, width, num_stages=1 if x.itemsize == 4 else 2,  # or shared memory runs out
        )  # fmt: skip
    return y


def _height(rows: int) -> int:
    return 16 if rows <= 32 else 64


@triton.jit(do_not_specialize=["matrices", "rows"])
def _multiply(
    x: tl.tensor,
    y: tl.tensor,
    entries: tl.tensor,
    numbers: tl.tensor,
    owners: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    copies: tl.constexpr,
    is_sorted: tl.constexpr,
    adds: tl.constexpr,
    kind: tl.constexpr,
    size: tl.constexpr,
    is_ordered: tl.constexpr,
    alignment: tl.constexpr,
    entry_size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    visits, entry = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height), entries
    if is_sorted:
        owner = tl.load(owners + tl.program_id(0))
        if owner >= matrices:
            return
        visits, entry = tl.load(numbers + visits), entries + owner * entry_size
    outputs = tl.load(entry + 3)
    if tl.program_id(1) * width >= outputs:
        return

    # This rounding changes nothing, but tells the compiler that it may load whole vectors.
    address, places = tl.load(entry), tl.load(entry + 4) // alignment * alignment
    real, columns = (visits >= 0) & (visits < rows), tl.program_id(1) * width + tl.arange(0, width)
    inside, own = columns < outputs, x + (visits // copies * x_stride)[:, None]
    sums = tl.zeros([height, width], tl.float32)
    for group in range(tl.cdiv(places, size)):
        some = group * size + tl.arange(0, size)
        if is_ordered:
            sources = tl.load(tl.load(entry + 2).to(tl.pointer_type(tl.int32)) + some)
            inputs = tl.load(own + sources[None, :], real[:, None] & (sources >= 0)[None, :], 0)
        else:
            inputs = tl.load(own + some[None, :], real[:, None] & (some < places)[None, :], 0)
        if kind == "plain":
            weights = (
                tl.multiple_of(address.to(x.dtype), 16) + columns[:, None] * places + some[None, :]
            )
            weights = tl.load(weights, inside[:, None] & (some < places)[None, :], 0)
            sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
        else:
            scales = (
                tl.load(entry + 1).to(tl.pointer_type(tl.float32)) + 2 * group * outputs + columns
            )
            starts = columns * places + group * size
            weights = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16)
            codes = _codes(weights, starts, inside, kind, size)
            # Whole numbers up to 255 are exact in every dtype, so the scale comes afterwards.
            centred = (codes - tl.load(scales + outputs, inside, 0)[:, None]).to(inputs.dtype)
            exact = tl.dot(inputs, tl.trans(centred), input_precision="ieee")
            sums += exact * tl.load(scales, inside, 0)[None, :]

    results, wanted = (
        y + visits[:, None] * y_stride + columns[None, :],
        real[:, None] & inside[None, :],
    )
    if adds:
        sums += tl.load(results, wanted, 0).to(tl.float32)
    tl.store(results, sums, wanted)


@triton.jit
def _codes(
    weights: tl.tensor, starts: tl.tensor, inside: tl.tensor, kind: tl.constexpr, size: tl.constexpr
) -> tl.tensor:
    """A group of each column, in fp32."""
    if kind == "int4":
        firsts = weights + starts // size * (size // 2)
        pairs = tl.load(firsts[:, None] + tl.arange(0, size // 2)[None, :], inside[:, None], 0)
        values = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32)
    else:
        codes = tl.load(weights + starts[:, None] + tl.arange(0, size)[None, :], inside[:, None], 0)
        if kind == "fp8":  # by way of fp16, since older GPUs have no such type
            wide = codes.to(tl.uint16)
            bits = ((wide & 0x7F) << 7 | (wide & 0x80) << 8).to(tl.uint16)
            values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            values = codes.to(tl.float32)
    return values
