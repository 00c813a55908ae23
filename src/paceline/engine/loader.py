"""Loads one rank's share of a model, within the memory that is there."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch

from paceline import __version__
from paceline.engine import room
from paceline.engine.back_ends import BackEnd, CpuBackEnd, DeviceBackEnd
from paceline.engine.stage import Relay, Stage
from paceline.errors import StartupError
from paceline.kernels.device import Device
from paceline.kernels.ops import KVCache, Ops
from paceline.kv.groups import LayerGroups
from paceline.kv.keys import BLOCK_TOKENS, blocks_for, digest
from paceline.kv.store import stride_of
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
from paceline.protocol import Facts
from paceline.settings import EngineOptions

_MAX_BLOCKS = 1 << 22


@dataclass(frozen=True)
class Ties:
    """What ties a rank to other processes. The defaults are those of one that stands alone."""

    # Ranks that are given the same one hold one copy of their weights.
    weights_file: BinaryIO = field(default_factory=lambda: anonymous_file("weights"))
    exchange_file: BinaryIO = field(default_factory=lambda: anonymous_file("exchange"))
    device: Device | None = None
    ranks: Any = None  # on a device: the stage's process group
    relay: Relay | None = None
    least: Callable[[int], int] = int  # of the numbers that the replica's ranks give it
    on_progress: Callable[[int, int], None] = lambda done, total: None


def load_stage(
    folder: Path, options: EngineOptions, ties: Ties, ops: Ops | None = None
) -> tuple[Stage, Facts]:
    """`ops` stand in for the back end's own."""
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
    back_end: BackEnd = (
        DeviceBackEnd(options, weight_bytes, ties.device, ties.ranks)
        if ties.device
        else CpuBackEnd(options, weight_bytes, ties.weights_file, ties.exchange_file)
    )
    shard, stride = every_shard[options.rank], sum(map(stride_of, parts))
    longest = source.max_positions
    if pooling and pooling.max_length and not options.max_model_len:
        longest = min(longest, pooling.max_length)
    # An encoder caches nothing, so a batch's blocks are all that it can use.
    most = options.max_num_seqs * blocks_for(longest) if source.is_mutual else _MAX_BLOCKS
    blocks = ties.least(min(most, back_end.most_blocks(model, shard, parts)))
    context = room.fit_context(
        options.max_model_len, longest, groups, blocks, stride, back_end.chunk
    )
    chunk = max(back_end.chunk, context) if source.is_mutual else back_end.chunk

    store = back_end.store(blocks, parts[options.rank])
    cache = KVCache(torch.as_tensor(store.bytes), blocks, store.stride, BLOCK_TOKENS)
    loading = back_end.loading(dtype, options.max_num_seqs + chunk, len(groups.windows))
    with loading as own_ops, ThreadPoolExecutor(1) as background:
        digests, ops = background.map(file_digest, weights.files), ops or own_ops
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
        back_end.seal(fingerprint)

    spill_bytes = room.spill_bytes(options, ties.device)
    facts = Facts(
        identity=identity,
        fingerprint=fingerprint,
        vocabulary=model.vocabulary,
        max_model_len=context,
        dtype=str(dtype).removeprefix("torch."),
        blocks=blocks,
        kv_cache_bytes=blocks * stride,
        windows=groups.windows,
        device=back_end.name,
        spill_bytes=spill_bytes,
        shared_bytes=0 if ties.device else weight_bytes,
        own_bytes=spill_bytes + (0 if ties.device else blocks * stride),
        chunk=back_end.chunk,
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
