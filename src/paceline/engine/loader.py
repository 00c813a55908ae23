"""Builds an engine from a model folder, within the memory that is there."""

from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from paceline import __version__
from paceline.engine.engine import Engine
from paceline.engine.runner import Runner
from paceline.engine.scheduler import MAX_CHUNK, Scheduler
from paceline.errors import StartupError
from paceline.host import available_memory, format_size, require_memory
from paceline.kernels.cpu.ops import CpuOps
from paceline.kernels.ops import KVCache, Ops
from paceline.kv.groups import LayerGroups, peak_blocks
from paceline.kv.keys import BLOCK_TOKENS, digest
from paceline.kv.pool import BlockPool
from paceline.memory import SharedMemory
from paceline.models.config import read_model
from paceline.models.decoder import Decoder
from paceline.models.digests import file_digest
from paceline.models.weights import Weights
from paceline.protocol import EngineOptions, Ready

_DEFAULT_POOL_SHARE = 0.5  # of the memory that the weights leave
_MAX_BLOCKS = 1 << 22


def load_engine(
    folder: Path,
    options: EngineOptions,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    ops: Ops | None = None,
) -> Engine:
    """Load onto the CPU back end, unless other `ops` are given."""
    architecture, rotary = read_model(folder)
    weights = Weights(folder, on_progress)
    dtype = weights.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    weight_bytes = weights.parameters * dtype.itemsize
    require_memory(weight_bytes, "the model's weights")

    groups = LayerGroups(architecture.windows)
    stride = groups.block_stride(
        2 * architecture.kv_heads * architecture.head_size * dtype.itemsize
    )
    if pool_bytes := options.kv_cache_bytes:
        require_memory(weight_bytes + pool_bytes, "the model's weights and --kv-cache-size")
    else:
        pool_bytes = int((available_memory() - weight_bytes) * _DEFAULT_POOL_SHARE)
    blocks = min(_MAX_BLOCKS, pool_bytes // stride)
    context = _fit_context(options.max_model_len, rotary.max_positions, groups, blocks, stride)

    with ThreadPoolExecutor(1) as background:
        digests = background.map(file_digest, weights.files)
        ops = ops or CpuOps(dtype, options.threads, options.max_num_seqs + MAX_CHUNK, weight_bytes)
        cache = KVCache(SharedMemory("kv", (blocks + 1) * stride), blocks, stride, BLOCK_TOKENS)
        decoder = Decoder(architecture, weights, ops, rotary.table(context), cache, groups)
        runner = Runner(ops.capture(decoder.forward), cache)
    fingerprint = digest(
        list(digests), architecture, rotary, str(dtype), BLOCK_TOKENS, __version__, ops.version
    )
    name = str(dtype).removeprefix("torch.")
    facts = Ready(fingerprint, architecture.vocabulary, context, name, blocks, blocks * stride)
    scheduler = Scheduler(BlockPool(blocks), groups.windows, options.max_num_seqs)
    return Engine(ops, runner, scheduler, facts)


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
