"""What vLLM reads from the environment, which must be set before it is imported."""

import os

import torch
from msgspec.structs import replace

from paceline.errors import StartupError
from paceline.protocol import Load
from paceline.settings import Budget
from paceline.sockets import interface_of
from paceline.vllm_engine.support import require_supported_vllm


def prepare_for_vllm(order: Load) -> Load:
    """The result has this replica's own share of its GPUs' memory."""
    require_supported_vllm()
    options, host = order.options, order.network.host
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", RAY_USAGE_STATS_ENABLED="0")
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # this process has threads
    defaults = {
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        # Each replica would bind its threads to the same cores.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(options.threads),
    }
    if options.ray_address:
        os.environ["RAY_ADDRESS"] = options.ray_address
    else:
        os.environ["VLLM_HOST_IP"] = host  # or it would probe for one
        defaults |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], interface_of(host))
        sharers = _show_own_gpus(options.budget or Budget(0), options.shape.ranks)
        options = replace(options, gpu_share=options.gpu_share / sharers)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    return replace(order, options=options)


def _show_own_gpus(budget: Budget, ranks: int) -> int:
    """Return the most ranks that share one."""
    if not (count := torch.cuda.device_count()):
        return 1
    if ranks > count:
        raise StartupError(f"a replica's {ranks} ranks need a GPU each, and this host has {count}")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else list(map(str, range(count)))
    own = (names[it % count] for it in range(budget.seat, budget.seat + ranks))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    return -(-budget.processes // count)
