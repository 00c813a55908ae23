"""How much of a host's memory, or a GPU's, goes to the KV cache."""

from bisect import bisect_right

from paceline.errors import StartupError
from paceline.host import PROCESS_BYTES, available_memory, format_size, require_memory
from paceline.kernels.device import Device
from paceline.kv.groups import LayerGroups, peak_blocks
from paceline.kv.keys import BLOCK_TOKENS
from paceline.models.architecture import Architecture
from paceline.models.sharding import Shard
from paceline.protocol import MAX_CHUNK
from paceline.settings import Budget, EngineOptions

_SPILL_SHARE = 0.25  # of the host's memory
_DRIVER_BYTES = 1 << 30  # of a GPU: its context, graphs and libraries' workspaces


def host_pool_bytes(options: EngineOptions, weight_bytes: int) -> int:
    """For the whole replica, as far as this rank's host is concerned."""
    budget = _budget(options)
    fixed = int(budget.models * weight_bytes) + budget.processes * PROCESS_BYTES
    require_memory(fixed, "the model's weights and processes", budget.memory)
    if not (size := options.kv_cache_bytes):
        left = (budget.memory - fixed) / budget.caches
        return int(min(left, budget.usual_cache or left * budget.cache_share))
    require_memory(
        fixed + int(budget.caches * size), "the model and --kv-cache-size", budget.memory
    )
    return size


def device_bytes(options: EngineOptions, device: Device, fixed: int, asked: int | None) -> int:
    """For this rank's part of the pool, beside `fixed`. Ranks on one device get equal shares."""
    budget, (free, total) = _budget(options), device.memory()
    place = (budget.seat - budget.first_seat) % device.count
    sharers = len(range(place, budget.processes, device.count))
    ours = min(free, int(total * options.gpu_share / sharers))
    if fixed + (asked or 0) >= ours:
        raise StartupError(
            f"not enough memory on {device.name}: a rank needs {format_size(fixed + (asked or 0))}"
            f"{' with --kv-cache-size' * bool(asked)}, and may have {format_size(ours)} "
            f"({format_size(free)} is free; --gpu-memory-utilization is {options.gpu_share}, "
            f"for {sharers} of them)"
        )
    return asked or ours - fixed


def rank_bytes(
    model: Architecture, shard: Shard, options: EngineOptions, weight_bytes: int, rows: int
) -> int:
    """At most: its weights, and the activations of a step of `rows`."""
    weights = weight_bytes * len(shard.layers) // len(model.windows)
    if options.shape.pp > 1:
        weights += 2 * model.vocabulary * model.hidden
    inner = model.intermediate
    if experts := model.experts:
        inner = max(inner, experts.routing.chosen * (experts.intermediate + model.hidden))
    logits = 8 * model.vocabulary * (options.max_num_seqs + MAX_CHUNK)
    row = 8 * inner + 16 * (model.hidden + model.heads * model.head_size)
    return weights // options.shape.tp + rows * row + logits + _DRIVER_BYTES


def spill_bytes(options: EngineOptions, device: Device | None) -> int:
    """For the replica."""
    budget, sharers = _budget(options), max(1, _budget(options).caches)
    if options.spill_bytes is None:
        is_apart = device and device.place.type in ("cuda", "npu", "xpu")
        return int(budget.memory * _SPILL_SHARE / sharers) if is_apart else 0
    if options.spill_bytes:
        require_memory(
            int(options.spill_bytes * sharers), "the caches of --kv-offloading-size", budget.memory
        )
    return options.spill_bytes


def beside_vllm(options: EngineOptions, held: int, is_on_cpu: bool) -> tuple[int | None, int]:
    """The bytes of vLLM's cache, unless that is for it to decide, and of the replica's own pool.

    `held` is what else of the host's memory a replica takes.
    """
    budget, cache, pool = _budget(options), options.kv_cache_bytes, options.spill_bytes
    replicas = max(1, int(budget.caches))
    half = int((budget.memory / replicas - held) * budget.cache_share / 2)
    if is_on_cpu:
        cache = cache or half
    pool = min(half, cache or half) if pool is None else pool
    size = replicas * (held + max(0, pool) + max(0, cache or 0) * is_on_cpu)
    require_memory(size, "vLLM's weights, processes and caches", budget.memory)
    return cache, pool


def _budget(options: EngineOptions) -> Budget:
    return options.budget or Budget(available_memory())


def fit_context(
    asked: int | None, trained: int, groups: LayerGroups, blocks: int, stride: int, chunk: int
) -> int:
    """The context length: what was asked for, or else the longest that the pool holds."""

    def needed(tokens: int) -> int:
        return peak_blocks(groups.windows, tokens, chunk)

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
