"""Loads one rank's share of a model, within the memory that is there."""

from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import torch

from paceline import __version__
from paceline.engine.shared_weights import SharedWeights
from paceline.engine.stage import Relay, Stage
from paceline.errors import StartupError
from paceline.host import PROCESS_BYTES, available_memory, format_size, require_memory
from paceline.kernels.cpu.exchange import Exchange
from paceline.kernels.cpu.ops import CpuOps
from paceline.kernels.ops import KVCache, Ops, WeightSpace
from paceline.kv.groups import LayerGroups, peak_blocks
from paceline.kv.keys import BLOCK_TOKENS, digest
from paceline.kv.store import BlockStore, stride_of
from paceline.memory import anonymous_file
from paceline.models.bert import Bert, is_bert
from paceline.models.digests import file_digest
from paceline.models.folder import is_native, needs_own_code, read_config
from paceline.models.model import Model
from paceline.models.native import NativeModel
from paceline.models.pooling import Pooling, read_pooling
from paceline.models.quantization import require_roundable
from paceline.models.sharding import shards
from paceline.models.weights import Weights
from paceline.protocol import MAX_CHUNK, Budget, EngineOptions, Facts

_DEFAULT_POOL_SHARE = 0.5  # of the memory that the weights leave
_MAX_BLOCKS = 1 << 22


@dataclass(frozen=True)
class Ties:
    """What ties a rank to other processes. The defaults are those of one that stands alone."""

    # Ranks that are given the same one hold one copy of their weights.
    weights_file: BinaryIO = field(default_factory=lambda: anonymous_file("weights"))
    exchange_file: BinaryIO = field(default_factory=lambda: anonymous_file("exchange"))
    relay: Relay | None = None
    least: Callable[[int], int] = int  # of the numbers that the replica's ranks give it
    on_progress: Callable[[int, int], None] = lambda done, total: None


def load_stage(
    folder: Path, options: EngineOptions, ties: Ties, ops: Ops | None = None
) -> tuple[Stage, Facts]:
    """Load onto the CPU back end, unless other `ops` are given."""
    weights = Weights(folder, ties.on_progress, options.rounding)
    dtype = weights.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    pooling = read_pooling(folder)
    if options.rounding:
        require_roundable(folder, bool(pooling))
    source = _open_model(folder, weights, dtype, options, pooling)
    model, every_shard = source.architecture, shards(source.architecture, options.shape)
    groups = LayerGroups([None] if source.is_mutual else model.windows)
    weight_bytes = weights.size(dtype)
    token_bytes = (model.head_size + model.value_size) * dtype.itemsize
    parts = [
        groups.part(range(1) if source.is_mutual else it.layers, it.kv_heads, token_bytes)
        for it in every_shard
    ]
    stride = sum(map(stride_of, parts))
    blocks = ties.least(min(_MAX_BLOCKS, _pool_bytes(options, weight_bytes) // stride))
    longest = source.max_positions
    if pooling and pooling.max_length and not options.max_model_len:
        longest = min(longest, pooling.max_length)
    context = _fit_context(options.max_model_len, longest, groups, blocks, stride)
    chunk = max(MAX_CHUNK, context) if source.is_mutual else MAX_CHUNK

    store = BlockStore(anonymous_file("kv"), blocks, parts[options.rank])
    cache = KVCache(store.memory, blocks, store.stride, BLOCK_TOKENS)
    shard, shared = every_shard[options.rank], SharedWeights(ties.weights_file, weight_bytes)
    with shared as space, ThreadPoolExecutor(1) as background:
        digests = background.map(file_digest, weights.files)
        ops = ops or _cpu_ops(dtype, options, chunk, space, ties.exchange_file)
        forward = source.build(shard, ops, context, cache, groups)
        tower = None if options.rank else source.tower(ops)
        identity = digest(
            list(digests),
            model,
            source.identity,
            weights.quantization,
            options.rounding,
            str(dtype),
            BLOCK_TOKENS,
            __version__,
            ops.version,
        )
        fingerprint = digest(identity, ops.rounding)
        shared.seal(fingerprint)

    facts = Facts(
        identity=identity,
        fingerprint=fingerprint,
        vocabulary=model.vocabulary,
        max_model_len=context,
        dtype=str(dtype).removeprefix("torch."),
        blocks=blocks,
        kv_cache_bytes=blocks * stride,
        windows=groups.windows,
        largest_chunk=chunk,
        adaptable=source.sites.shapes if source.sites else {},
        reading=source.reading,
        vector_size=source.pooler.size if source.pooler else 0,
    )
    return Stage(ops, forward, store, source, ties.relay, tower), facts


def _open_model(
    folder: Path,
    weights: Weights,
    dtype: torch.dtype,
    options: EngineOptions,
    pooling: Pooling | None,
) -> Model:
    config = read_config(folder)
    is_own = needs_own_code(folder, options.trust_remote_code)
    is_causal = config.get("is_causal", True) and not config.get("use_bidirectional_attention")
    if is_native(config["model_type"]) and not is_own and (is_causal or not pooling):
        return NativeModel(folder, weights, options, pooling)
    if pooling and is_bert(config) and not is_own:
        return Bert(folder, weights, pooling)
    if options.rounding:
        raise StartupError("--quantization is not for a model that runs its own definition")
    # Their libraries take seconds to load.
    from paceline.models.foreign.encoder import ForeignEncoder
    from paceline.models.foreign.model import ForeignModel

    return (
        ForeignEncoder(folder, dtype, options, pooling)
        if pooling
        else ForeignModel(folder, dtype, options)
    )


def _cpu_ops(
    dtype: torch.dtype,
    options: EngineOptions,
    chunk: int,
    space: WeightSpace,
    exchange_file: BinaryIO,
) -> CpuOps:
    rows, tp = options.max_num_seqs + chunk, options.shape.tp
    exchange = Exchange(exchange_file, options.rank % tp, tp, rows) if tp > 1 else None
    return CpuOps(dtype, options.threads, rows, space, exchange)


def _pool_bytes(options: EngineOptions, weight_bytes: int) -> int:
    """For the whole replica, as far as this rank's host is concerned."""
    budget = options.budget or Budget(available_memory())
    fixed = int(budget.models * weight_bytes) + budget.processes * PROCESS_BYTES
    require_memory(fixed, "the model's weights and processes", budget.memory)
    if not (size := options.kv_cache_bytes):
        return int((budget.memory - fixed) * _DEFAULT_POOL_SHARE / budget.caches)
    require_memory(
        fixed + int(budget.caches * size), "the model and --kv-cache-size", budget.memory
    )
    return size


def _fit_context(
    asked: int | None, trained: int, groups: LayerGroups, blocks: int, stride: int
) -> int:
    """The context length: what was asked for, or else the longest that the pool holds."""

    def needed(tokens: int) -> int:
        return peak_blocks(groups.windows, tokens, MAX_CHUNK)

    if asked and asked > trained:
        raise StartupError(f"--max-model-len is {asked}, but the model's context is {trained}")
    fitting = bisect_right(range(1, trained + 1), blocks, key=needed)
    if fitting < (least := asked or min(trained, BLOCK_TOKENS)):
        raise StartupError(
            f"a context of {least} tokens needs {format_size(needed(least) * stride)} of KV "
            f"cache, but there is {format_size(blocks * stride)}: "
            "raise --kv-cache-size or lower --max-model-len"
        )
    return asked or fitting
