"""Mixtures of experts. Rows are sorted by expert, so that each expert's weights are read once.

A visit is one row at one of its experts. A row's result does not depend on where its visits lie.
"""

import math
from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.linear import ROWS_PER_TASK
from paceline.kernels.cpu.pointer import F32, I32, I64, load, store
from paceline.kernels.cpu.record import Operand
from paceline.kernels.cpu.target import LANES
from paceline.kernels.cpu.vector import LOG2_E, exp2, lane_sum, multiply_add, sigmoid, splat

PIECE = 3  # of one expert's sorted visits: the expert, the first and the last + 1


class Mix(NamedTuple):
    rows: I64
    experts: int
    # As in `ExpertRouting`.
    chosen: int
    renormalizes: int
    scale: float
    is_sigmoid: int
    groups: int
    chosen_groups: int
    group_score_terms: int  # 1 or 2
    preferences: F32
    likings: F32  # [row][each expert's, then each group's]
    likings_stride: int
    scores: F32  # the router's, which are overwritten
    scores_stride: int
    # [row][chosen]
    picks: I32
    weights: F32
    places: I32  # among the sorted visits
    # The sort.
    starts: I32  # [experts + 1]
    pieces: I32
    piece_count: I64
    # Activations.
    x: Operand
    sorted_x: Operand
    x_stride: int
    sorted_y: F32
    y: F32
    y_stride: int
    width: int
    adds: int  # to what `y` holds


class ByExpert(NamedTuple):
    """Another command, over sorted visits."""

    code: int
    arguments: I64  # each expert's, end to end
    fields: int
    pieces: I32


@kernel
def route(op: Mix, row: int) -> None:
    affinities, likings = op.scores + row * op.scores_stride, op.likings + row * op.likings_stride
    _to_affinities(affinities, op.experts, op.is_sigmoid)
    for expert in range(op.experts):
        likings[expert] = affinities[expert] + op.preferences[expert]
    if op.chosen_groups < op.groups:
        _rule_out_groups(op, likings)
    first, kept = row * op.chosen, 1e-20
    for visit in range(first, first + op.chosen):
        expert = _highest(likings, op.experts)
        op.picks[visit], op.weights[visit] = expert, affinities[expert]
        likings[expert] = -math.inf
        kept += affinities[expert]
    for visit in range(first, first + op.chosen):
        op.weights[visit] = op.weights[visit] * op.scale / (kept if op.renormalizes else 1)


@kernel
def _to_affinities(scores: F32, count: int, is_sigmoid: int) -> None:
    peak, masses = splat(scores[_highest(scores, count)]), splat(0)
    store(scores + count, splat(-math.inf))
    for i in range(0, count, LANES):
        score = load(scores + i)
        affinity = sigmoid(score) if is_sigmoid else exp2((score - peak) * splat(LOG2_E))
        masses = masses + affinity
        store(scores + i, affinity)
    if not is_sigmoid:
        for i in range(0, count, LANES):
            store(scores + i, load(scores + i) / splat(lane_sum(masses)))


@kernel
def _rule_out_groups(op: Mix, likings: F32) -> None:
    size, scores = op.experts // op.groups, likings + op.experts
    for group in range(op.groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, likings[expert]), max(second, min(best, likings[expert]))
        scores[group] = best + second if op.group_score_terms == 2 else best
    for _ in range(op.chosen_groups):
        scores[_highest(scores, op.groups)] = -math.inf
    for expert in range(op.experts):
        if scores[expert // size] > -math.inf:
            likings[expert] = -math.inf


@kernel
def _highest(values: F32, count: int) -> int:
    best = 0
    for i in range(1, count):
        if values[i] > values[best]:
            best = i
    return best


@kernel
def sort_visits(op: Mix) -> None:
    visits, pieces = op.rows[0] * op.chosen, 0
    for expert in range(op.experts + 1):
        op.starts[expert] = 0
    for visit in range(visits):
        op.starts[op.picks[visit] + 1] += 1
    for expert in range(op.experts):
        op.starts[expert + 1] += op.starts[expert]
        for first in range(op.starts[expert], op.starts[expert + 1], ROWS_PER_TASK):
            piece, pieces = op.pieces + pieces * PIECE, pieces + 1
            piece[0], piece[1] = expert, first
            piece[2] = min(first + ROWS_PER_TASK, op.starts[expert + 1])
    op.piece_count[0] = pieces
    for visit in range(visits):
        op.places[visit] = op.starts[op.picks[visit]]
        op.starts[op.picks[visit]] += 1


@kernel
def spread(op: Mix, row: int) -> None:
    x = op.x + row * op.x_stride
    for visit in range(row * op.chosen, (row + 1) * op.chosen):
        copy = op.sorted_x + op.places[visit] * op.x_stride
        for i in range(0, op.width, LANES):
            store(copy + i, load(x + i))


@kernel
def combine(op: Mix, row: int) -> None:
    y = op.y + row * op.y_stride
    for i in range(0, op.width, LANES):
        total = splat(0)
        for visit in range(row * op.chosen, (row + 1) * op.chosen):
            output = load(op.sorted_y + (op.places[visit] * op.y_stride + i))
            total = multiply_add(output, splat(op.weights[visit]), total)
        store(y + i, total + load(y + i) if op.adds else total)
