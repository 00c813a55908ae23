"""Paged attention, with both products on the register tile.

In a block, one head's keys are packed as [dimension / pack][position][pack] and its values as
[position / pack][dimension][pack]: each is a matrix that the tile can read in place.

Positions are cut into fixed segments. Each gets its own softmax, and they are merged in order,
so a row's result does not depend on the rows beside it or on where its blocks lie.
Threads that share one long context set its segments' results aside, for a second pass to merge.
"""

import math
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
    lane_max,
    lane_sum,
    maximum,
    multiply_add,
    soft_cap,
    splat,
)

BLOCK = 32  # positions
SEGMENT = 256  # positions
_SEGMENT_BLOCKS = SEGMENT // BLOCK
SCORES_STRIDE = SEGMENT + 2 * LANES
_PAIR = 2 * LANES  # scores taken at a time
MAX_HEAD_SIZE = 576
MAX_QUERIES = 192  # tokens times query heads in one task
MAX_RUNS = (SEGMENT + MAX_HEAD_SIZE * _SEGMENT_BLOCKS) // PANEL
_KEY_RUNS = SEGMENT // PANEL
_NOTHING = -1e30
SECTIONS = 3
MAX_DIVIDED_ROWS = 32

PIECE = 2  # its first row and its last + 1: some rows of one span, or several spans of one row


class Attend(NamedTuple):
    # The batch.
    positions: I32
    ends: I32  # the first position that each row does not see
    turns: I32  # [rows][section]
    tables: I32
    row_tables: I32  # each row's first entry in `tables`
    pieces: I32
    piece_count: I64
    parts: I64  # tasks that share a piece's segments
    # The layer.
    kv_heads: int
    group: int  # query heads a KV head
    size: int  # of queries and keys
    value_size: int
    turning: int  # the last so many of their dimensions
    second_section: int  # these two are the pairs at which they begin
    third_section: int
    scale: float  # of scores, in powers of 2
    cap: float  # of scores before that scale, or 0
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
    aside: F32  # [segment][KV head][row][group]: its sums, padded, then its peak and its mass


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
    expanded: Operand  # a chunk of a panel's weights


@kernel
def rotate_and_store(op: Attend, row: int, rows: int, work: Workspace) -> None:
    """Prepare one row's queries, and write its keys and values to the cache."""
    size, position, pack = op.size, op.positions[row], pack_of(op.cache)
    turns, slot = op.turns + row * SECTIONS, position % BLOCK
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
            _rotate(op, queries + member * size, query, turns)

        key = qkv + (heads + kv_head) * size
        value = qkv + ((heads + op.kv_heads) * size + kv_head * op.value_size)
        if op.normed:
            normalize(key, key, size, op.key_norm, op.epsilon)
        _rotate(op, work.sums, key, turns)
        head = block + kv_head * BLOCK * (size + op.value_size)
        keys = head + slot * pack
        values = head + (BLOCK * size + slot // pack * pack * op.value_size + slot % pack)
        for i in range(0, size, pack):
            for term in range(pack):
                keys[i * BLOCK + term] = work.sums[i + term]
        for i in range(op.value_size):
            values[i * pack] = value[i]
        if clear_partner:
            for i in range(op.value_size):
                values[i * pack + 1] = 0


@kernel
def _rotate(op: Attend, y: Floats, x: F32, turns: I32) -> None:
    still, half = op.size - op.turning, op.turning // 2
    for i in range(0, still, LANES):
        store_first(y + i, load(x + i), still - i)
    x, y, cuts = x + still, y + still, (0, op.second_section, op.third_section, half)
    for section in range(SECTIONS):
        angles, stop = op.rotary + turns[section] * op.turning, cuts[section + 1]
        for i in range(cuts[section], stop, LANES):
            first, second = load(x + i), load(x + half + i)
            cos, sin = load(angles + i), load(angles + half + i)
            store_first(y + i, first * cos - second * sin, stop - i)
            store_first(y + half + i, second * cos + first * sin, stop - i)


@kernel
def attend(op: Attend, task: int, merges: bool, work: Workspace) -> None:
    """Attend for one KV head and one piece, reading once each segment that its rows share."""
    parts, pieces = 1 if merges else op.parts[0], op.piece_count[0]
    task, part = divmod(task, parts)
    kv_head, piece = task // pieces, op.pieces + task % pieces * PIECE
    first_row, last_row = piece[0], piece[1]
    queries, padded = (last_row - first_row) * op.group, count_parts(op.value_size, PANEL) * PANEL
    for query in range(queries):
        work.peaks[query], work.masses[query] = _NOTHING, 0
    for i in range(0, queries * padded, LANES):
        store(work.outputs + i, splat(0))

    begin, end = _first_seen(op, first_row), 0
    for row in range(first_row, last_row):
        begin, end = min(begin, _first_seen(op, row)), max(end, op.ends[row])
    begin = begin // SEGMENT * SEGMENT
    low, high = even_share(count_parts(end - begin, SEGMENT), parts, part)
    x = op.queries + (kv_head * op.head_stride + first_row * op.group * op.size)
    for segment in range(begin + low * SEGMENT, begin + high * SEGMENT, SEGMENT):
        start = first_row
        for stop in range(first_row + 1, last_row + 1):
            if stop < last_row and _reads_as_row_before(op, stop, segment):
                continue
            if op.ends[stop - 1] > segment and not merges:
                _list_runs(op, work.runs, task, pieces, start, stop, segment)
            skipped, count = (start - first_row) * op.group, (stop - start) * op.group
            tiles = count_parts(count, TILE_ROWS)
            for tile in range(tiles):
                top, bottom = even_share(count, tiles, tile)
                top, bottom = skipped + top, skipped + bottom
                first = max(0, _first_seen(op, first_row + top // op.group) - segment)
                last = min(SEGMENT, op.ends[first_row + (bottom - 1) // op.group] - segment)
                if first >= last:
                    continue
                if not merges:
                    _attend_segment(
                        op, work, x, first_row, top, bottom, segment, first, last, tile, tiles
                    )
                if merges or parts > 1:
                    query = first_row * op.group + top
                    _move_aside(op, work, kv_head, segment, query, bottom - top, merges)
                if parts == 1:
                    _merge(work, top, bottom - top, op.value_size, padded)
            start = stop
    if parts > 1:
        return

    for query in range(queries):
        row, head = first_row + query // op.group, kv_head * op.group + query % op.group
        y, scale = op.y + (row * op.y_stride + head * op.value_size), splat(1 / work.masses[query])
        for i in range(0, op.value_size, LANES):
            store_first(y + i, load(work.outputs + query * padded + i) * scale, op.value_size - i)


@kernel
def _first_seen(op: Attend, row: int) -> int:
    return max(0, op.positions[row] + 1 - op.window)


@kernel
def _reads_as_row_before(op: Attend, row: int, segment: int) -> bool:
    """Two sequences that hold the same block also agree on all before it."""
    if op.row_tables[row] == op.row_tables[row - 1]:
        return True
    for own in (row - 1, row):
        if _first_seen(op, own) > segment or op.positions[own] < segment + SEGMENT:
            return False
    last_blocks = op.tables + (segment // BLOCK + _SEGMENT_BLOCKS - 1)
    return last_blocks[op.row_tables[row]] == last_blocks[op.row_tables[row - 1]]


@kernel
def _list_runs(
    op: Attend, runs: I64, task: int, pieces: int, start: int, stop: int, segment: int
) -> None:
    """Describe rows' segment to the tile: its keys by panel, then its values by panel and block.

    Each block prefetches a later one, which near the end belongs to the next task.
    """
    pack, to_values, to_next = pack_of(op.cache), BLOCK * op.size, BLOCK * (op.size + op.value_size)
    head, next_head = task // pieces * to_next, (task + 1) // pieces * to_next
    upcoming = op.pieces[(task + 1) % pieces * PIECE]
    table, next_table = op.tables + op.row_tables[stop - 1], op.tables + op.row_tables[upcoming]
    begin, end = _first_seen(op, start) // BLOCK, count_parts(op.ends[stop - 1], BLOCK)
    next_begin, next_end = _first_seen(op, upcoming) // BLOCK, count_parts(op.ends[upcoming], BLOCK)
    distance = min(_SEGMENT_BLOCKS, end - begin)
    for block in range(_SEGMENT_BLOCKS):
        # A block that the rows do not see is masked, so any other can stand in for it.
        index = min(max(segment // BLOCK + block, begin), end - 1)
        keys = table[index] * op.block_stride + head
        if index + distance < end:
            ahead = table[index + distance] * op.block_stride + head
        else:
            index = min(next_begin + index + distance - end, next_end - 1)
            ahead = next_table[index] * op.block_stride + next_head
        for slot in range(0, BLOCK, HALF_PANEL):
            half = (block * BLOCK + slot) // HALF_PANEL
            run = runs + (half // 2 * RUN + half % 2)
            run[0], run[2] = keys + slot * pack, ahead + slot * op.size
        for panel in range(count_parts(op.value_size, PANEL)):
            left, later = (
                keys + to_values + panel * PANEL * pack,
                ahead + to_values + panel * PANEL * BLOCK,
            )
            run = runs + (_KEY_RUNS + panel * _SEGMENT_BLOCKS + block) * RUN
            set_run(run, left, left + HALF_PANEL * pack, later, later + HALF_PANEL * BLOCK)


@kernel
def _attend_segment(
    op: Attend,
    work: Workspace,
    queries: Floats,
    first_row: int,
    top: int,
    bottom: int,
    segment: int,
    begin: int,
    end: int,
    tile: int,
    tiles: int,
) -> None:
    """One segment's sums, for a piece's queries `top:bottom`. Positions here count from it."""
    rows, pack, padded = bottom - top, pack_of(op.cache), count_parts(op.value_size, PANEL) * PANEL
    positions, ends = op.positions + first_row, op.ends + first_row
    begin = begin // BLOCK * BLOCK
    scores, steps = work.scores, op.size // pack
    for panel in range(begin // PANEL, count_parts(end, PANEL)):
        multiply(
            scores + panel * PANEL, SCORES_STRIDE, False,
            queries + top * op.size, op.size, rows, steps,
            op.cache, work.runs + panel * RUN, steps, BLOCK * pack, tile, tiles,
        )  # fmt: skip

    # Each pass goes over all rows before the next begins, so that their latencies overlap.
    scale, stop = splat(op.scale), count_parts(end, _PAIR) * _PAIR
    for row in range(rows):
        token, own = (top + row) // op.group, scores + row * SCORES_STRIDE
        if op.cap:
            for i in range(begin, stop, LANES):
                store(own + i, soft_cap(load(own + i), op.cap))
        _mask(own, begin, min(positions[token] + 1 - op.window - segment, stop))
        _mask(own, max(ends[token] - segment, begin), stop)
        work.segment_peaks[row] = lane_max(_peaks(own, begin, stop) * scale)
    for row in range(rows):
        offset, peak = row * SCORES_STRIDE, splat(work.segment_peaks[row])
        masses = _weigh(work.weights + offset, scores + offset, begin, stop, scale, peak)
        work.segment_masses[row] = lane_sum(masses)

    for panel in range(padded // PANEL):
        runs = work.runs + (_KEY_RUNS + panel * _SEGMENT_BLOCKS + begin // BLOCK) * RUN
        multiply(
            work.sums + panel * PANEL, padded, False,
            work.weights + begin, SCORES_STRIDE, rows, count_parts(end - begin, pack),
            op.cache, runs, BLOCK // pack, op.value_size * pack, tile, tiles,
        )  # fmt: skip


@kernel
def _move_aside(
    op: Attend, work: Workspace, kv_head: int, segment: int, first: int, count: int, back: bool
) -> None:
    """A segment's results, for some of this KV head's queries."""
    padded = count_parts(op.value_size, PANEL) * PANEL
    first += (segment // SEGMENT * op.kv_heads + kv_head) * MAX_DIVIDED_ROWS * op.group
    for row in range(count):
        aside, sums = op.aside + (first + row) * (padded + LANES), work.sums + row * padded
        source, destination = (aside, sums) if back else (sums, aside)
        for i in range(0, padded, LANES):
            store(destination + i, load(source + i))
        if back:
            work.segment_peaks[row], work.segment_masses[row] = aside[padded], aside[padded + 1]
        else:
            aside[padded], aside[padded + 1] = work.segment_peaks[row], work.segment_masses[row]


@kernel
def _mask(scores: F32, start: int, stop: int) -> None:
    for i in range(start, stop, LANES):
        store_first(scores + i, splat(-math.inf), stop - i)


@kernel
def _peaks(scores: F32, start: int, stop: int) -> Vector:
    # A row that sees nothing here gets a peak so low that the merge gives it no weight.
    even = odd = splat(_NOTHING)
    for i in range(start, stop, _PAIR):
        even, odd = maximum(load(scores + i), even), maximum(load(scores + i + LANES), odd)
    return maximum(even, odd)


@kernel
def _weigh(
    weights: Floats, scores: F32, start: int, stop: int, scale: Vector, peak: Vector
) -> Vector:
    masses, shift = splat(0), splat(0) - peak
    for i in range(start, stop, _PAIR):
        even = _exp2_for(weights, multiply_add(load(scores + i), scale, shift))
        odd = _exp2_for(weights, multiply_add(load(scores + i + LANES), scale, shift))
        store(weights + i, even)
        store(weights + i + LANES, odd)
        masses = masses + (even + odd)
    return masses


@kernel
def _merge(work: Workspace, top: int, rows: int, size: int, padded: int) -> None:
    """Add a segment's sums to the outputs so far, each scaled to the higher of their peaks."""
    olds, news = work.segment_peaks, work.segment_masses  # their scales take these places
    for i in range(0, rows, LANES):
        before, segment = load(work.peaks + top + i), load(work.segment_peaks + i)
        peak = maximum(before, segment)
        old, new = exp2(before - peak), exp2(segment - peak)
        mass = load(work.masses + top + i) * old + load(work.segment_masses + i) * new
        store(olds + i, old)
        store(news + i, new)
        store_first(work.peaks + top + i, peak, rows - i)
        store_first(work.masses + top + i, mass, rows - i)
    for row in range(rows):
        output, sums = work.outputs + (top + row) * padded, work.sums + row * padded
        old, new = splat(olds[row]), splat(news[row])
        for i in range(0, size, LANES):
            store(output + i, multiply_add(load(sums + i), new, load(output + i) * old))


@primitive
def _exp2_for(destination: Floats, x: Vector) -> Vector:
    return coarse_exp2(x) if isinstance(destination, BF16) else exp2(x)
