"""Kernels that treat each row by itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.ops import Activation

_COLUMNS = 1024


def add_and_norm(
    x: Tensor, addend: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> Tensor:
    """`x` keeps the sum."""
    rows, width = x.shape
    y, padded = x.new_empty(x.shape, dtype=dtype), triton.next_power_of_2(width)
    _add_and_norm[(rows,)](
        x, x if addend is None else addend, weight, y, x.stride(0), epsilon,
        addend is not None, width, padded, num_warps=min(16, max(1, padded // 512)),
    )  # fmt: skip
    return y


def activate(x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
    """If it `is_gated`, a row's first half is activated and multiplied by its second."""
    rows, width = len(x), x.shape[1] // (1 + is_gated)
    y = x.new_empty(rows, width)
    _activate[rows, triton.cdiv(width, _COLUMNS)](x, y, width, activation, is_gated, _COLUMNS)
    return y


@triton.jit
def _add_and_norm(
    x: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    x_stride: tl.tensor,
    epsilon: tl.tensor,
    adds: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    inside = columns < width
    total = tl.load(x + row * x_stride + columns, inside, 0).to(tl.float32)
    if adds:
        total += tl.load(addend + row * width + columns, inside, 0).to(tl.float32)
        tl.store(x + row * x_stride + columns, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / width + epsilon)
    tl.store(y + row * width + columns, total * scale * tl.load(weight + columns, inside), inside)


@triton.jit
def _activate(
    x: tl.tensor,
    y: tl.tensor,
    width: tl.constexpr,
    activation: tl.constexpr,
    is_gated: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside, own = columns < width, x + row * (2 * width if is_gated else width) + columns
    gate = tl.load(own, inside, 0).to(tl.float32)
    if activation == "silu":
        share = tl.sigmoid(gate)
    elif activation == "gelu_tanh":
        share = tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    elif activation == "quick_gelu":
        share = tl.sigmoid(1.702 * gate)
    else:
        share = 0.5 + 0.5 * tl.erf(0.7071067812 * gate)
    if is_gated:
        share *= tl.load(own + width, inside, 0).to(tl.float32)
    tl.store(y + row * width + columns, gate * share, inside)
