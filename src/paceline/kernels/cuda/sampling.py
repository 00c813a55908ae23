"""Token sampling with no sort: each filter becomes a floor under the tokens' weights."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.device import Device
from paceline.kernels.ops import Draws

_BLOCK = 4096


def sample(logits: Tensor, draws: Draws, tokens: Tensor, device: Device) -> None:
    """A token for each draw."""
    count, vocabulary = len(draws.rows), logits.shape[1]
    masked = {index: mask for index, mask in enumerate(draws.masks) if mask is not None}
    places = np.stack([draws.rows, np.full(count, -1, np.int32)], 1)
    places[list(masked), 1] = range(len(masked))
    size = -(-vocabulary // 8)
    masks = b"".join(mask[:size].ljust(size, b"\0") for mask in masked.values()) or b"\0"
    arrays = places, draws.settings, np.frombuffer(masks, np.uint8)
    weights = logits.new_empty(count, vocabulary, dtype=torch.float32)
    block = min(_BLOCK, triton.next_power_of_2(vocabulary))
    _sample[(count,)](
        logits, weights, *map(device.upload, arrays), tokens, logits.stride(0), vocabulary, block,
        num_warps=16,
    )  # fmt: skip


@triton.jit
def _sample(
    logits: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    settings: tl.tensor,
    masks: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    draw = tl.program_id(0).to(tl.int64)
    own, mask = (
        logits + tl.load(places + 2 * draw).to(tl.int64) * stride,
        tl.load(places + 2 * draw + 1),
    )
    weights, settings = weights + draw * vocabulary, settings + 5 * draw
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 2), tl.load(settings + 3)

    masked = tl.where(mask >= 0, vocabulary, 0)
    peak, token, faults = tl.full([], -float("inf"), tl.float32), tl.full([], -1, tl.int32), 0
    for start in range(0, vocabulary, block):
        some = start + tl.arange(0, block)
        inside = some < vocabulary
        bits = tl.load(masks + mask * ((vocabulary + 7) // 8) + some // 8, some < masked, 255)
        x = tl.load(own + some, inside & ((bits >> some % 8 & 1) == 1), -float("inf"))
        tl.store(weights + some, x, inside)
        faults += tl.sum(tl.where(x < float("inf"), 0, 1))
        highest = tl.max(x)
        token = tl.where(highest > peak, tl.min(tl.where(x == highest, some, vocabulary)), token)
        peak = tl.maximum(peak, highest)

    token = tl.where(faults > 0, -1, token)
    if (token >= 0) & (temperature > 0):
        tl.debug_barrier()  # a thread may read what another has written
        for start in range(0, vocabulary, block):
            some = start + tl.arange(0, block)
            x = tl.load(weights + some, some < vocabulary, -float("inf"))
            tl.store(weights + some, tl.exp((x - peak) / temperature), some < vocabulary)
        tl.debug_barrier()
        floor = tl.maximum(tl.load(settings + 1), 1e-36)  # the likeliest token weighs 1
        if (top_k > 0) & (top_k < vocabulary):
            floor = _raise_floor(weights, floor, top_k, True, vocabulary, block)
        if top_p < 1:
            goal = tl.maximum(top_p * _mass(weights, floor, vocabulary, block), 1e-36)
            floor = _raise_floor(weights, floor, goal, False, vocabulary, block)
        left = _mass(weights, floor, vocabulary, block) * tl.load(settings + 4)
        for start in range(0, vocabulary, block):
            some = start + tl.arange(0, block)
            x = tl.load(weights + some, some < vocabulary, 0)
            x = tl.where(x >= floor, x, 0)
            # The last token that is kept, and before which no more than `left` has gone by.
            token = tl.where(
                left >= 0, _last((x > 0) & (tl.cumsum(x) - x <= left), some, token), token
            )
            left -= tl.sum(x)
    tl.store(tokens + draw, token)


@triton.jit
def _last(fits: tl.tensor, numbers: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    last = tl.max(tl.where(fits, numbers, -1))
    return tl.where(last >= 0, last, otherwise)


@triton.jit
def _mass(
    weights: tl.tensor, floor: tl.tensor, count: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([block], tl.float32)
    for start in range(0, count, block):
        some = start + tl.arange(0, block)
        x = tl.load(weights + some, some < count, 0)
        total += tl.where(x >= floor, x, 0)
    return tl.sum(total)


@triton.jit
def _raise_floor(
    weights: tl.tensor,
    floor: tl.tensor,
    goal: tl.tensor,
    by_count: tl.constexpr,
    count: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The highest floor, from `floor` up, above which the weights' number or sum reaches `goal`.

    Floats below 2 are ordered as their 30 bits are. A pass over the weights settles three.
    """
    bits, digits = tl.full([], 0, tl.int32), tl.arange(0, 8)
    for turn in range(10):
        trials = bits + (digits << 27 - 3 * turn)
        floors, totals = trials.to(tl.float32, bitcast=True), tl.zeros([8, block], tl.float32)
        for start in range(0, count, block):
            some = start + tl.arange(0, block)
            x = tl.load(weights + some, some < count, -1)[None, :]
            totals += tl.where(x >= floors[:, None], 1.0 if by_count else x, 0)
        bits = _last(tl.sum(totals, 1) >= goal, trials, bits)
    return tl.maximum(floor, bits.to(tl.float32, bitcast=True))
