"""Paged attention. In a block, one head is [position][key] and then [position][value].

A tile is some queries of one KV head, from a piece's rows and the heads of its group. Single rows
would make too few tiles to fill a GPU, so their contexts are split and the parts merged.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.cuda.inputs import PIECE_ROWS, Inputs
from paceline.kernels.ops import Attention

_MAX_SPLITS = 32
_ROTATED = 2048  # numbers at a time
_LEAST = 16  # of each side of a product
_TILE_BYTES = 32 << 10  # of a tile's queries; its keys at a time take half that


def attend(
    qkv: Tensor,
    layer: Attention,
    inputs: Inputs,
    rotary: Tensor,
    norms: tuple[Tensor, ...],
    wanted_tiles: int,
) -> Tensor:
    """`rotary` and the weights of any norms, of queries and then keys, are on the device."""
    rows, size, heads, block = len(qkv), layer.head_size, layer.heads, layer.cache.block_tokens
    group, padded_size = heads // layer.kv_heads, triton.next_power_of_2(size)
    first = layer.slot * layer.kv_heads * block * (size + layer.value_size)
    shape = {
        "cache": layer.cache.memory.view(qkv.dtype)[first:],
        "block_stride": layer.cache.block_stride // qkv.itemsize,
        "positions": inputs.positions,
        "ends": inputs.ends,
        "row_tables": inputs.row_tables,
        "tables": inputs.tables[layer.group :],
        "layer_groups": inputs.groups,
        "kv_heads": layer.kv_heads,
        "group": group,
        "size": size,
        "value_size": layer.value_size,
        "padded_values": (values := max(_LEAST, triton.next_power_of_2(layer.value_size))),
        "block": block,
    }
    queries, y = qkv.new_empty(rows, heads * size), qkv.new_empty(rows, heads * layer.value_size)
    at_once = min(triton.next_power_of_2(heads + layer.kv_heads), _ROTATED // padded_size)
    _rotate_and_store[rows, triton.cdiv(heads + layer.kv_heads, at_once)](
        qkv, queries, inputs.turns, rotary, *(norms or (rotary, rotary)),
        layer.key_norm.epsilon if layer.key_norm else 0.0, bool(norms), rotary.shape[-1],
        *layer.sections, padded_size, at_once, **shape,
    )  # fmt: skip

    # A size such as 80 or 576 is two powers of 2, which waste less than one.
    front = max(_LEAST, 1 << size.bit_length() - 1)
    back = max(_LEAST, triton.next_power_of_2(size - front)) if size > front else 0
    most = _TILE_BYTES // (max(front, values) * qkv.itemsize)

    def launch(pieces: Tensor, piece_rows: int, height: int, splits: int, result: Tensor) -> None:
        tiles = triton.cdiv(piece_rows * group, height)
        _attend[len(pieces) // 2 * tiles, layer.kv_heads, splits](
            queries, result, pieces, layer.scale, layer.cap or 1.0, layer.window or len(rotary),
            bool(layer.cap), result is not y, front, back, tiles, height,
            min(64, max(_LEAST, most // 2)), **shape,
            num_warps=8 if height > 64 else 4, num_stages=2,
        )  # fmt: skip

    if len(inputs.pieces):
        launch(inputs.pieces, PIECE_ROWS, min(128, max(_LEAST, most)), 1, y)
    if singles := len(inputs.single_rows) // 2:
        tiles = singles * layer.kv_heads * triton.cdiv(group, _LEAST)
        splits = min(_MAX_SPLITS, math.ceil(wanted_tiles / tiles))
        parts = qkv.new_empty(singles, heads, splits, values + _LEAST, dtype=torch.float32)
        launch(inputs.single_rows, 1, _LEAST, splits, parts)
        _merge[singles, heads](
            parts, y, inputs.single_rows, splits, layer.value_size, values, _MAX_SPLITS
        )
    return y


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    turns: tl.tensor,
    rotary: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    normed: tl.constexpr,
    pairs: tl.constexpr,
    second_section: tl.constexpr,
    third_section: tl.constexpr,
    padded_size: tl.constexpr,
    at_once: tl.constexpr,
    cache: tl.tensor,
    block_stride: tl.tensor,
    positions: tl.tensor,
    ends: tl.tensor,
    row_tables: tl.tensor,
    tables: tl.tensor,
    layer_groups: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    value_size: tl.constexpr,
    padded_values: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Some heads of one row. Each is a query, or a key with its value."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, padded_size)[None, :]
    heads: tl.constexpr = kv_heads * group
    head = (tl.program_id(1) * at_once + tl.arange(0, at_once))[:, None]
    own = qkv + row * ((heads + kv_heads) * size + kv_heads * value_size)
    inside, turned, real = dims < size, dims - (size - 2 * pairs), head < heads + kv_heads
    turning, is_first, is_query = inside & (turned >= 0), turned < pairs, head < heads
    partners = tl.where(is_first, dims + pairs, dims - pairs)
    x = tl.load(own + head * size + dims, real & inside, 0).to(tl.float32)
    other = tl.load(own + head * size + partners, real & turning, 0).to(tl.float32)
    if normed:
        scale = tl.rsqrt(tl.sum(x * x, 1) / size + epsilon)[:, None]
        x *= scale * _either(is_query, query_norm + dims, key_norm + dims, inside)
        other *= scale * _either(is_query, query_norm + partners, key_norm + partners, turning)
    if pairs > 0:
        pair = tl.where(is_first, turned, turned - pairs)
        section = (pair >= second_section).to(tl.int32) + (pair >= third_section).to(tl.int32)
        angles = rotary + tl.load(turns + row * 3 + section) * (2 * pairs) + pair
        cos, sin = tl.load(angles, turning, 1), tl.load(angles + pairs, turning, 0)
        x = x * cos + tl.where(is_first, -other, other) * sin
    tl.store(queries + (row * heads + head) * size + dims, x, is_query & inside)

    if tl.load(ends + row) > 0:
        position, kv_head, is_key = tl.load(positions + row), head - heads, real & ~is_query
        number = tl.load(tables + (tl.load(row_tables + row) + position // block) * layer_groups)
        keys = cache + number.to(tl.int64) * block_stride + kv_head * block * (size + value_size)
        tl.store(keys + position % block * size + dims, x, is_key & inside)
        columns = tl.arange(0, padded_values)[None, :]
        wanted = is_key & (columns < value_size)
        values = tl.load(own + (heads + kv_heads) * size + kv_head * value_size + columns, wanted)
        tl.store(keys + block * size + position % block * value_size + columns, values, wanted)


@triton.jit
def _either(
    condition: tl.tensor, first: tl.tensor, second: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    return tl.where(condition, tl.load(first, wanted, 0), tl.load(second, wanted, 0))


@triton.jit
def _columns(
    starts: tl.tensor,
    wanted: tl.tensor,
    first: tl.constexpr,
    count: tl.constexpr,
    size: tl.constexpr,
) -> tl.tensor:
    """Some of each wanted vector, with zeros past its `size`."""
    columns = first + tl.arange(0, count)
    return tl.load(
        starts[:, None] + columns[None, :], wanted[:, None] & (columns < size)[None, :], 0
    )


@triton.jit
def _attend(
    queries: tl.tensor,
    y: tl.tensor,
    pieces: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    is_capped: tl.constexpr,
    is_split: tl.constexpr,
    front: tl.constexpr,
    back: tl.constexpr,
    tiles: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    cache: tl.tensor,
    block_stride: tl.tensor,
    positions: tl.tensor,
    ends: tl.tensor,
    row_tables: tl.tensor,
    tables: tl.tensor,
    layer_groups: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    value_size: tl.constexpr,
    padded_values: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """If it `is_split`, `y` is [piece][head][split]: sums, then their peak and their mass."""
    piece, kv_head, split = tl.program_id(0) // tiles, tl.program_id(1), tl.program_id(2)
    first_row, numbers = tl.load(pieces + 2 * piece), tl.program_id(0) % tiles * height
    numbers += tl.arange(0, height)
    rows, heads = first_row + numbers // group, kv_head * group + numbers % group
    real, places = (
        rows < tl.load(pieces + 2 * piece + 1),
        rows.to(tl.int64) * kv_heads * group + heads,
    )
    x = _columns(queries + places * size, real, 0, front, size)
    if back > 0:
        x_back = _columns(queries + places * size, real, front, back, size)

    stops = tl.load(ends + rows, real, 0)
    firsts = tl.maximum(0, tl.load(positions + rows, real, 0) + 1 - window)
    end = tl.max(stops)
    begin = tl.min(tl.where(real, firsts, end))
    share = tl.cdiv(tl.cdiv(end - begin, tl.num_programs(2)), width) * width
    begin += split * share
    end = tl.minimum(end, begin + share)

    table = tables + tl.load(row_tables + first_row) * layer_groups
    peaks, masses = tl.full([height], -1e30, tl.float32), tl.zeros([height], tl.float32)
    sums = tl.zeros([height, padded_values], tl.float32)
    for start in range(begin, end, width):
        seen = start + tl.arange(0, width)
        wanted = seen < end  # the rest may be stale, and a zero weight does not cancel a NaN
        blocks = tl.load(table + seen // block * layer_groups, wanted, 0).to(tl.int64)
        own = cache + blocks * block_stride + kv_head * block * (size + value_size)
        keys = own + seen % block * size
        scores = tl.dot(x, tl.trans(_columns(keys, wanted, 0, front, size)), input_precision="ieee")
        if back > 0:
            rest = tl.trans(_columns(keys, wanted, front, back, size))
            scores = tl.dot(x_back, rest, scores, input_precision="ieee")
        scores *= scale
        if is_capped:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        sees = (seen[None, :] >= firsts[:, None]) & (seen[None, :] < stops[:, None])
        scores = tl.where(sees, scores * 1.4426950409, -float("inf"))
        higher = tl.maximum(peaks, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peaks - higher)
        values = own + block * size + seen % block * value_size
        values = _columns(values, wanted, 0, padded_values, value_size)
        sums = tl.dot(weights.to(x.dtype), values, sums * kept[:, None], input_precision="ieee")
        peaks, masses = higher, masses * kept + tl.sum(weights, 1)

    columns = tl.arange(0, padded_values)[None, :]
    if is_split:
        parts = (piece.to(tl.int64) * kv_heads * group + heads) * tl.num_programs(2) + split
        parts = y + parts * (padded_values + 16)
        tl.store(parts[:, None] + columns, sums, real[:, None])
        tl.store(parts + padded_values, peaks, real)
        tl.store(parts + padded_values + 1, masses, real)
    else:
        results, inside = y + places[:, None] * value_size + columns, columns < value_size
        tl.store(results, sums / tl.maximum(masses, 1)[:, None], real[:, None] & inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    y: tl.tensor,
    pieces: tl.tensor,
    splits: tl.tensor,
    value_size: tl.constexpr,
    padded_values: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    piece, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    each, columns = tl.arange(0, max_splits), tl.arange(0, padded_values)
    own, real = (
        parts + ((piece * heads + head) * splits + each) * (padded_values + 16),
        each < splits,
    )
    peaks = tl.load(own + padded_values, real, -1e30)
    shares = tl.exp2(peaks - tl.max(peaks))
    sums = tl.sum(_columns(own, real, 0, padded_values, padded_values) * shares[:, None], 0)
    mass = tl.sum(tl.load(own + padded_values + 1, real, 0) * shares)  # 0 for padding, or 1 and up
    results = y + (tl.load(pieces + 2 * piece).to(tl.int64) * heads + head) * value_size + columns
    tl.store(results, sums / tl.maximum(mass, 1), columns < value_size)
