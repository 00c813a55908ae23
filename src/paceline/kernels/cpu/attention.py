"""Paged attention, with both products on the register tile.

In a block, one head's keys are packed as [dimension / pack][position][pack] and its values as
[position / pack][dimension][pack]: each is a matrix that the tile can read in place.

Positions are cut into fixed segments. Each gets its own softmax, and they are merged in order,
so a row's result does not depend on the rows beside it or on where its blocks lie.
"""

from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel, primitive
from paceline.kernels.cpu.pointer import (
    BF16,
    F32,
    I32,
    I64,
    Floats,
    load,
    pack_of,
    store,
    store_first,
)
from paceline.kernels.cpu.record import Operand, Stored
from paceline.kernels.cpu.rowwise import normalize
from paceline.kernels.cpu.target import HALF_PANEL, LANES, PANEL, TILE_ROWS
from paceline.kernels.cpu.tile import RUN, count_parts, even_share, multiply, set_run
from paceline.kernels.cpu.vector import (
    Vector,
    coarse_exp2,
    exp2,
    first_lane,
    lane_max,
    lane_sum,
    maximum,
    multiply_add,
    splat,
)

BLOCK = 32  # positions
SEGMENT = 256  # positions
_SEGMENT_BLOCKS = SEGMENT // BLOCK
SCORES_STRIDE = SEGMENT + 2 * LANES  # masking writes up to a vector past either end
MAX_HEAD_SIZE = 512
MAX_QUERIES = 192  # tokens times query heads in one task
MAX_RUNS = (SEGMENT + MAX_HEAD_SIZE * _SEGMENT_BLOCKS) // PANEL
_KEY_RUNS = SEGMENT // PANEL
_NOTHING = -1e30  # a masked score

PIECE = 3  # a piece is some rows of one span: its first row, its last + 1, its block table


class Attend(NamedTuple):
    # The batch.
    positions: I32
    tables: I32
    row_tables: I32  # each row's first entry in `tables`
    pieces: I32
    # The layer.
    kv_heads: int
    group: int  # query heads a KV head
    size: int
    scale: float  # of scores, in powers of 2
    window: int
    rotary: F32
    normed: int
    query_norm: F32
    key_norm: F32
    epsilon: float
    cache: Stored  # this layer's part of block 0
    block_stride: int
    # Activations.
    qkv: F32
    qkv_stride: int
    queries: Operand  # [KV head][row][group][size]
    head_stride: int
    y: Operand
    y_stride: int


class Workspace(NamedTuple):
    """One thread's own memory."""

    sums: F32
    runs: I64
    scores: F32  # [TILE_ROWS][SCORES_STRIDE]
    weights: Operand  # [TILE_ROWS][SCORES_STRIDE]
    segment_peaks: F32  # [TILE_ROWS]
    segment_masses: F32
    peaks: F32  # [MAX_QUERIES]: the highest score so far
    masses: F32  # [MAX_QUERIES]: the sum of weights so far
    outputs: F32  # [MAX_QUERIES][padded size]


@kernel
def rotate_and_store(op: Attend, row: int, rows: int, work: Workspace) -> None:
    """Prepare one row's queries, and write its keys and values to the cache."""
    size, position, pack = op.size, op.positions[row], pack_of(op.cache)
    angles, slot = op.rotary + position * size, position % BLOCK
    heads, qkv = op.kv_heads * op.group, op.qkv + row * op.qkv_stride
    block = op.cache + op.tables[op.row_tables[row] + position // BLOCK] * op.block_stride
    # The tile reads values in pairs, and a zero weight does not cancel a stale NaN.
    is_last = row + 1 == rows or op.row_tables[row + 1] != op.row_tables[row]
    clear_partner = is_last and slot % pack != pack - 1

    for kv_head in range(op.kv_heads):
        queries = op.queries + (kv_head * op.head_stride + row * op.group * size)
        for member in range(op.group):
            query = qkv + (kv_head * op.group + member) * size
            if op.normed:
                normalize(query, query, size, op.query_norm, op.epsilon)
            _rotate(queries + member * size, query, angles, size // 2)

        key, value = qkv + (heads + kv_head) * size, qkv + (heads + op.kv_heads + kv_head) * size
        if op.normed:
            normalize(key, key, size, op.key_norm, op.epsilon)
        _rotate(work.sums, key, angles, size // 2)
        keys = block + (kv_head * 2 * BLOCK * size + slot * pack)
        values = block + (
            (kv_head * 2 + 1) * BLOCK * size + slot // pack * pack * size + slot % pack
        )
        for i in range(0, size, pack):
            for term in range(pack):
                keys[i * BLOCK + term] = work.sums[i + term]
        for i in range(size):
            values[i * pack] = value[i]
        if clear_partner:
            for i in range(size):
                values[i * pack + 1] = 0


@kernel
def _rotate(y: Floats, x: F32, angles: F32, half: int) -> None:
    for i in range(0, half, LANES):
        first, second = load(x + i), load(x + half + i)
        cos, sin = load(angles + i), load(angles + half + i)
        store_first(y + i, first * cos - second * sin, half - i)
        store_first(y + half + i, second * cos + first * sin, half - i)


@kernel
def attend(op: Attend, task: int, pieces: int, work: Workspace) -> None:
    """Attend for one KV head and one piece.

    Tasks go head by head, so blocks that several sequences share are still in the cache.
    """
    kv_head, piece = task // pieces, op.pieces + task % pieces * PIECE
    first_row, queries = piece[0], (piece[1] - piece[0]) * op.group
    first_position, padded = op.positions[first_row], count_parts(op.size, PANEL) * PANEL
    begin, end = _span_seen(op, piece)
    for query in range(queries):
        work.peaks[query], work.masses[query] = _NOTHING, 0
    for i in range(0, queries * padded, LANES):
        store(work.outputs + i, splat(0))

    tiles = count_parts(queries, TILE_ROWS)
    for segment in range(begin // SEGMENT * SEGMENT, end, SEGMENT):
        if segment + SEGMENT < end:
            _list_runs(op, work.runs, kv_head, piece, segment, kv_head, piece, segment + SEGMENT)
        else:
            upcoming = op.pieces + (task + 1) % pieces * PIECE
            head, start = (task + 1) // pieces, _span_seen(op, upcoming)[0] // SEGMENT * SEGMENT
            _list_runs(op, work.runs, kv_head, piece, segment, head, upcoming, start)
        for tile in range(tiles):
            top, bottom = even_share(queries, tiles, tile)
            x = op.queries + (kv_head * op.head_stride + (first_row * op.group + top) * op.size)
            _attend_segment(op, work, x, top, bottom, first_position - segment, padded)

    for query in range(queries):
        row, head = first_row + query // op.group, kv_head * op.group + query % op.group
        y, scale = op.y + (row * op.y_stride + head * op.size), splat(1 / work.masses[query])
        for i in range(0, op.size, LANES):
            store_first(y + i, load(work.outputs + query * padded + i) * scale, op.size - i)


@kernel
def _span_seen(op: Attend, piece: I32) -> tuple[int, int]:
    return max(0, op.positions[piece[0]] + 1 - op.window), op.positions[piece[1] - 1] + 1


@kernel
def _keys_at(op: Attend, kv_head: int, piece: I32, position: int) -> int:
    """The offset of the keys' block that holds `position`, or of the nearest that the piece sees."""
    begin, end = _span_seen(op, piece)
    block = op.tables[piece[2] + min(max(position, begin), end - 1) // BLOCK]
    return block * op.block_stride + kv_head * 2 * BLOCK * op.size


@kernel
def _list_runs(
    op: Attend,
    runs: I64,
    kv_head: int,
    piece: I32,
    segment: int,
    next_head: int,
    next_piece: I32,
    next_segment: int,
) -> None:
    """Describe a segment to the tile: its keys by panel, then its values by panel and block.

    Reading keys prefetches their values, and reading values the next segment's keys.
    """
    pack, to_values = pack_of(op.cache), BLOCK * op.size
    for panel in range(_KEY_RUNS):
        run = runs + panel * RUN
        for half in range(2):
            position = panel * PANEL + half * HALF_PANEL
            keys, slot = _keys_at(op, kv_head, piece, segment + position), position % BLOCK
            run[half], run[2 + half] = keys + slot * pack, keys + to_values + slot * op.size
    for block in range(_SEGMENT_BLOCKS):
        values = _keys_at(op, kv_head, piece, segment + block * BLOCK) + to_values
        upcoming = _keys_at(op, next_head, next_piece, next_segment + block * BLOCK)
        for panel in range(count_parts(op.size, PANEL)):
            left, ahead = values + panel * PANEL * pack, upcoming + panel * PANEL * BLOCK
            run = runs + (_KEY_RUNS + panel * _SEGMENT_BLOCKS + block) * RUN
            set_run(run, left, left + HALF_PANEL * pack, ahead, ahead + HALF_PANEL * BLOCK)


@kernel
def _attend_segment(
    op: Attend, work: Workspace, x: Floats, top: int, bottom: int, position: int, padded: int
) -> None:
    """Merge one segment into queries `top:bottom`. `position`, query 0's, counts from its start."""
    rows, pack = bottom - top, pack_of(op.cache)
    begin = max(0, position + top // op.group + 1 - op.window)
    end = min(SEGMENT, position + (bottom - 1) // op.group + 1)
    if begin >= end:
        return
    begin = begin // BLOCK * BLOCK
    pace = 64 if top == 0 else 0  # the first tile prefetches for all
    scores, steps = work.scores + LANES, op.size // pack
    for panel in range(begin // PANEL, count_parts(end, PANEL)):
        multiply(
            scores + panel * PANEL, SCORES_STRIDE, False,
            x, op.size, rows, steps,
            op.cache, work.runs + panel * RUN, steps, BLOCK * pack, pace,
        )  # fmt: skip

    for row in range(rows):
        own_end = position + (top + row) // op.group + 1
        work.segment_peaks[row], work.segment_masses[row] = _softmax(
            work.weights + row * SCORES_STRIDE,
            scores + row * SCORES_STRIDE,
            op.scale,
            begin,
            end,
            max(begin, own_end - op.window),
            min(end, own_end),
        )

    for panel in range(padded // PANEL):
        runs = work.runs + (_KEY_RUNS + panel * _SEGMENT_BLOCKS + begin // BLOCK) * RUN
        multiply(
            work.sums + panel * PANEL, padded, False,
            work.weights + begin, SCORES_STRIDE, rows, count_parts(end - begin, pack),
            op.cache, runs, BLOCK // pack, op.size * pack, pace,
        )  # fmt: skip

    for row in range(rows):
        query = top + row
        if work.segment_masses[row] == 0:
            continue
        peak = max(work.peaks[query], work.segment_peaks[row])
        old = exp2(splat(work.peaks[query] - peak))
        new = exp2(splat(work.segment_peaks[row] - peak))
        mass = splat(work.masses[query]) * old + splat(work.segment_masses[row]) * new
        work.peaks[query], work.masses[query] = peak, first_lane(mass)
        output, sums = work.outputs + query * padded, work.sums + row * padded
        for i in range(0, op.size, LANES):
            store(output + i, multiply_add(load(sums + i), new, load(output + i) * old))


@kernel
def _softmax(
    weights: Floats, scores: F32, scale: float, begin: int, end: int, low: int, high: int
) -> tuple[float, float]:
    """Fill `weights[begin:end]`, with zeros outside `low:high`. Return their peak and sum."""
    start, stop = low // LANES * LANES, count_parts(high, LANES) * LANES
    if low >= high:
        start = stop = begin
    for i in range(begin, start, LANES):
        store(weights + i, splat(0))
    for i in range(stop, end, LANES):
        store(weights + i, splat(0))
    if low >= high:
        return _NOTHING, 0.0

    if low != start:
        store(scores + (low - LANES), splat(_NOTHING))
    if high != stop:
        store(scores + high, splat(_NOTHING))
    peaks = splat(_NOTHING)
    for i in range(start, stop, LANES):
        peaks = maximum(load(scores + i), peaks)
    scales, masses = splat(scale), splat(0)
    shift = splat(0) - splat(lane_max(peaks)) * scales
    for i in range(start, stop, LANES):
        weight = _exp2_for(weights, multiply_add(load(scores + i), scales, shift))
        masses = masses + weight
        store(weights + i, weight)
    return -first_lane(shift), lane_sum(masses)


@primitive
def _exp2_for(destination: Floats, x: Vector) -> Vector:
    return coarse_exp2(x) if isinstance(destination, BF16) else exp2(x)
