"""Builds an engine from a model folder, within the memory that is there."""

from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import torch

from paceline import __version__
from paceline.engine.engine import Engine
from paceline.engine.pacer import Pacer
from paceline.engine.runner import Runner
from paceline.engine.scheduler import MAX_CHUNK, Scheduler
from paceline.engine.shared_weights import SharedWeights
from paceline.errors import StartupError
from paceline.host import REPLICA_BYTES, available_memory, format_size, require_memory
from paceline.kernels.cpu.ops import CpuOps
from paceline.kernels.ops import KVCache, Ops
from paceline.kv.groups import LayerGroups, peak_blocks
from paceline.kv.keys import BLOCK_TOKENS, digest
from paceline.kv.pool import BlockPool
from paceline.kv.store import BlockStore
from paceline.memory import anonymous_file
from paceline.models.config import read_model
from paceline.models.decoder import Decoder
from paceline.models.digests import file_digest
from paceline.models.weights import Weights
from paceline.protocol import EngineOptions, Facts

_DEFAULT_POOL_SHARE = 0.5  # of the memory that the weights leave
_MAX_BLOCKS = 1 << 22


def load_engine(
    folder: Path,
    options: EngineOptions,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    weights_file: BinaryIO | None = None,
    ops: Ops | None = None,
) -> Engine:
    """Load onto the CPU back end, unless other `ops` are given.

    Replicas that are given the same anonymous `weights_file` hold one copy of the weights.
    """
    architecture, rotary = read_model(folder)
    weights = Weights(folder, on_progress)
    dtype = weights.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    weight_bytes = weights.parameters * dtype.itemsize
    groups = LayerGroups(architecture.windows)
    layer_bytes = 2 * architecture.kv_heads * architecture.head_size * dtype.itemsize
    stride = groups.block_stride(layer_bytes)
    blocks = min(_MAX_BLOCKS, _pool_bytes(options, weight_bytes) // stride)
    context = _fit_context(options.max_model_len, rotary.max_positions, groups, blocks, stride)

    store = BlockStore(anonymous_file("kv"), blocks, stride)
    cache = KVCache(store.memory, blocks, stride, BLOCK_TOKENS)
    shared = SharedWeights(weights_file or anonymous_file("weights"), weight_bytes)
    with shared as space, ThreadPoolExecutor(1) as background:
        digests = background.map(file_digest, weights.files)
        ops = ops or CpuOps(dtype, options.threads, options.max_num_seqs + MAX_CHUNK, space)
        decoder = Decoder(architecture, weights, ops, rotary.table(context), cache, groups)
        fingerprint = digest(
            list(digests), architecture, rotary, str(dtype), BLOCK_TOKENS, __version__, ops.version
        )
        shared.seal(fingerprint)

    name, size = str(dtype).removeprefix("torch."), blocks * stride
    facts = Facts(fingerprint, architecture.vocabulary, context, name, blocks, size, groups.windows)
    scheduler = Scheduler(BlockPool(store.generations), groups.windows, options.max_num_seqs)
    runner = Runner(ops.capture(decoder.forward), cache)
    return Engine(ops, runner, scheduler, Pacer(gentle=options.role == "decode"), store, facts)


def _pool_bytes(options: EngineOptions, weight_bytes: int) -> int:
    available = options.memory or available_memory()
    fixed = weight_bytes + options.replicas * REPLICA_BYTES
    require_memory(fixed, "the model's weights and processes", available)
    if not (size := options.kv_cache_bytes):
        return int((available - fixed) * _DEFAULT_POOL_SHARE / options.replicas)
    require_memory(fixed + options.replicas * size, "the model and --kv-cache-size", available)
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
