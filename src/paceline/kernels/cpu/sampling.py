"""Token sampling with no sort: each filter becomes a floor under the tokens' weights."""

import math
from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.pointer import F32, I32, load, store
from paceline.kernels.cpu.target import LANES
from paceline.kernels.cpu.vector import (
    LOG2_E,
    exp2,
    first_lane,
    lane_max,
    lane_sum,
    lanes_at_least,
    lowest_bit,
    maximum,
    splat,
    where_at_least,
    where_set,
)

SETTINGS = 5
_LEAST = 2.0**-120  # a token of smaller weight is never drawn
_DESCENT = 16


class Sample(NamedTuple):
    logits: F32
    stride: int  # at least a vector more than `vocabulary`
    vocabulary: int
    rows: I32
    settings: F32
    masked: I32  # by draw
    masks: I32  # [draws][mask_words]
    mask_words: int
    tokens: I32
    spare: F32  # [threads][2][stride]


@kernel
def sample(op: Sample, index: int, thread: int) -> None:
    logits, settings = op.logits + op.rows[index] * op.stride, op.settings + index * SETTINGS
    temperature, min_p, top_k, top_p = settings[0], settings[1], settings[2], settings[3]
    weights = op.spare + 2 * thread * op.stride
    candidates, count = weights + op.stride, op.vocabulary

    if op.masked[index]:
        mask = op.masks + index * op.mask_words
        for i in range(0, count, LANES):
            store(
                logits + i, where_set(mask[i // 32] >> i % 32, load(logits + i), splat(-math.inf))
            )
    store(logits + count, splat(-math.inf))
    peaks = splat(-math.inf)
    for i in range(0, count, LANES):
        peaks = maximum(load(logits + i), peaks)
    peak = splat(lane_max(peaks))
    scale, masses = splat(LOG2_E / temperature if temperature else 1), splat(0)
    for i in range(0, count, LANES):
        weight = exp2((load(logits + i) - peak) * scale)  # the likeliest token weighs 1
        masses = masses + weight
        store(weights + i, weight)
    if math.isnan(lane_sum(masses)):
        op.tokens[index] = -1
        return
    if temperature == 0:
        op.tokens[index] = _first_at_least(logits, count, first_lane(peak))
        return

    floor = max(min_p, _LEAST)
    if 0 < top_k < count:
        floor = _raise_floor(weights, count, floor, top_k, True, candidates)
    if top_p < 1:
        goal = max(top_p * _measure(weights, count, floor, False), _LEAST)
        floor = _raise_floor(weights, count, floor, goal, False, candidates)
    mass = _measure(weights, count, floor, False) * settings[4]
    op.tokens[index] = _draw(weights, count, floor, mass)


@kernel
def _first_at_least(values: F32, count: int, floor: float) -> int:
    for i in range(0, count, LANES):
        lanes = lanes_at_least(load(values + i), splat(floor))
        if lanes:
            return i + lowest_bit(lanes)
    return -1


@kernel
def _measure(weights: F32, count: int, floor: float, by_count: bool) -> float:
    """The number, or the sum, of the weights that reach `floor`."""
    total, floors = splat(0), splat(floor)
    for i in range(0, count, LANES):
        weight = load(weights + i)
        total = total + where_at_least(weight, floors, splat(1) if by_count else weight)
    return lane_sum(total)


@kernel
def _raise_floor(
    weights: F32, count: int, floor: float, goal: float, by_count: bool, candidates: F32
) -> float:
    """The highest floor, from `floor` up, whose measure still reaches `goal`."""
    # A few passes over all the weights bracket it; bisection then needs only those above.
    low, high = max(floor, 2 / _DESCENT**2), 2.0
    while _measure(weights, count, low, by_count) < goal:
        if low <= floor:
            return floor
        low, high = max(floor, low / _DESCENT), low

    kept = 0
    for i in range(0, count, LANES):
        lanes = lanes_at_least(load(weights + i), splat(low))
        while lanes:
            candidates[kept] = weights[i + lowest_bit(lanes)]
            kept, lanes = kept + 1, lanes & (lanes - 1)
    store(candidates + kept, splat(0))

    while high - low > low * 2.0**-25:
        middle = (low + high) / 2
        if _measure(candidates, kept, middle, by_count) >= goal:
            low = middle
        else:
            high = middle
    return low


@kernel
def _draw(weights: F32, count: int, floor: float, mass: float) -> int:
    """The first token above the floor at which the running sum of weights passes `mass`."""
    token, left = -1, float(mass)
    for i in range(0, count, LANES):
        lanes = lanes_at_least(load(weights + i), splat(floor))
        while lanes:
            token, lanes = i + lowest_bit(lanes), lanes & (lanes - 1)
            left -= weights[token]
            if left < 0:
                return token
    return token
