"""Starts vLLM, gives it a pool to save blocks to, and sets the replica to work."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import vllm
from msgspec.structs import replace
from vllm.platforms import current_platform

from paceline import __version__, heap
from paceline.channel import Channel
from paceline.engine import room
from paceline.errors import StartupError, explained
from paceline.host import PROCESS_BYTES
from paceline.kv.holder import Holder
from paceline.kv.keys import BLOCK_TOKENS, digest
from paceline.kv.pool import BlockPool
from paceline.kv.store import BlockStore, stride_of, union
from paceline.memory import anonymous_file
from paceline.models.digests import file_digest
from paceline.models.folder import read_config, weight_files
from paceline.models.stored import StoredTensor, list_tensors
from paceline.protocol import Facts, Load, Part, Peer
from paceline.replica.copier import Copier
from paceline.replica.link import GatewayLink
from paceline.replica.team import Team
from paceline.replica.vllm_worker import Handover, VllmWorker
from paceline.settings import EngineOptions, Network
from paceline.vllm_engine.arguments import engine_arguments
from paceline.vllm_engine.dock import Dock, Receiver
from paceline.vllm_engine.runner import Runner
from paceline.vllm_engine.wire import Hello

_NO_PART = Part(((0, 1),), (0, 1), 1)
_RANK_BYTES = 3 * PROCESS_BYTES  # a worker's libraries, and its share of the scheduler's


def run_vllm(link: GatewayLink, order: Load) -> NoReturn:
    options, folder, platform = order.options, Path(order.folder), current_platform.device_type
    if options.device not in ("auto", platform):
        raise StartupError(f"--device is {options.device}, but this vLLM computes on {platform}")
    network = _reachable(order.network) if options.ray_address else order.network
    files = weight_files(folder)
    tensors = [it for path in files for it in list_tensors(path, lambda size: None)]
    options, held = _weigh(options, files, tensors)
    cache_bytes, pool_bytes = room.beside_vllm(options, held, platform == "cpu")
    dock = Dock(network, link.inbox.put)
    with (
        ThreadPoolExecutor(1) as background,
        explained("vLLM did not start (its own lines above say more)"),
    ):
        digests = background.map(file_digest, files)
        arguments = engine_arguments(order.folder, options, cache_bytes, dock.invitation)
        runner = Runner(arguments, link.inbox.put)
    workers = _await_workers(dock, options.shape.ranks)
    parts = [it.holding.part for it in workers.values() if it.holding]
    is_shared = len(parts) == len(workers)
    if not is_shared and (options.role != "both" or order.disk):
        raise StartupError(
            "vLLM's cache for this model can't be shared, so --prefill and --kv-disk can't be used"
        )
    whole = union(parts) if is_shared else _NO_PART
    blocks = max(1, pool_bytes // stride_of(whole) * is_shared)
    pool, store = BlockPool(blocks), BlockStore(anonymous_file("kv"), blocks, whole)
    holder = Holder(store, network)
    holder.locate = pool.locate

    config, lora = runner.engine.model_config, runner.engine.vllm_config.lora_config
    identity = digest(
        ("vllm", vllm.__version__, __version__, BLOCK_TOKENS),
        (list(digests), read_config(folder), str(config.dtype), options.image_settings),
        (options.vllm_arguments, sorted({it.form for it in workers.values()})),
    )
    is_adaptable = lora and not (
        config.is_multimodal_model or config.quantization or options.ray_address
    )
    facts = Facts(
        identity=identity,
        fingerprint=identity,
        dtype=str(config.dtype).removeprefix("torch."),
        vocabulary=config.get_vocab_size(),
        max_model_len=config.max_model_len,
        blocks=blocks,
        kv_cache_bytes=blocks * store.stride,
        device=platform,
        own_bytes=held + pool_bytes + (cache_bytes or 0) * (platform == "cpu"),
        adaptable=_linear_layers(tensors) if is_adaptable else {},
        max_adapter_rank=lora.max_lora_rank if lora else 0,
        replays_output=False,
    )
    handover = Handover(runner, pool, Peer("", (holder.holding,)) if is_shared else None)
    receiver, team = Receiver(pool, store, workers, network), Team([], Copier(store, network), dict)
    order = replace(order, network=network)
    worker = VllmWorker(link, runner, dock, receiver, handover, facts, team, holder.holding, order)
    heap.end_start()
    worker.run()


def _weigh(
    options: EngineOptions, files: list[Path], tensors: list[StoredTensor]
) -> tuple[EngineOptions, int]:
    """The options with the checkpoint's dtype, and the host's memory for weights and libraries."""
    libraries = options.shape.ranks * _RANK_BYTES
    if current_platform.device_type != "cpu":
        return options, libraries
    is_wide = max(tensors, key=lambda it: math.prod(it.shape)).stored_as == "F32"
    if is_wide and options.dtype == "auto":  # which vLLM would take to mean 16 bits
        options = replace(options, dtype="float32")
    growth = 2 if options.dtype == "float32" and not is_wide else 1
    return options, libraries + growth * sum(it.stat().st_size for it in files)


def _await_workers(dock: Dock, ranks: int) -> dict[Channel, Hello]:
    while len(dock.hellos) <= ranks and not dock.has_lost_one:
        time.sleep(0.01)  # they have been sent
    dock.close()
    return {channel: it for channel, it in dock.hellos.items() if it.is_worker}


def _linear_layers(tensors: list[StoredTensor]) -> dict[str, tuple[int, ...]]:
    return {
        it.name.removesuffix(".weight"): it.shape
        for it in tensors
        if ".layers." in it.name and ".experts." not in it.name and len(it.shape) == 2
    }


def _reachable(network: Network) -> Network:
    """By workers on the other hosts of the Ray cluster."""
    import ray

    with explained("can't join Ray"):
        ray.init(logging_level="ERROR")
    return replace(network, host=ray.util.get_node_ip_address(), tcp=True)
