"""Turns our options, and any of --engine-arg, into vLLM's."""

import dataclasses
from typing import Any, NoReturn

from vllm import AsyncEngineArgs
from vllm.config import KVTransferConfig, StructuredOutputsConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

from paceline.errors import StartupError
from paceline.kv.keys import BLOCK_TOKENS
from paceline.settings import EngineOptions

_FITTING = -1  # as a context: the model's, or else the longest that the cache holds


def engine_arguments(
    folder: str, options: EngineOptions, cache_bytes: int | None, invitation: str
) -> AsyncEngineArgs:
    """`cache_bytes` is a replica's. `invitation` is for the connector."""
    ours = {
        "model": folder,
        "dtype": options.dtype,
        "trust_remote_code": options.trust_remote_code,
        "max_model_len": options.max_model_len or _FITTING,
        "max_num_seqs": options.max_num_seqs,
        "tensor_parallel_size": options.shape.tp,
        "pipeline_parallel_size": options.shape.pp,
        "distributed_executor_backend": "ray" if options.ray_address else None,
        "gpu_memory_utilization": options.gpu_share,
        "kv_cache_memory_bytes": cache_bytes and cache_bytes // options.shape.ranks,
        "mm_processor_kwargs": options.image_settings or None,
        "block_size": BLOCK_TOKENS,
        "generation_config": "vllm",  # the gateway has applied the model's
        "structured_outputs_config": StructuredOutputsConfig(backend="guidance"),
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "kv_transfer_config": KVTransferConfig(
            kv_connector="PacelineConnector",
            kv_connector_module_path="paceline.vllm_engine.connector",
            kv_role="kv_both",
            kv_load_failure_policy="recompute",
            kv_connector_extra_config={"invitation": invitation},
        ),
    }
    arguments = AsyncEngineArgs(**ours | _parsed(options.vllm_arguments))
    if arguments.disable_hybrid_kv_cache_manager is None:
        # Sliding layers then keep all their blocks, in one group with the others.
        arguments.disable_hybrid_kv_cache_manager = not arguments.create_model_config().is_hybrid
    return arguments


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"--engine-arg: {message}")


def _parsed(given: dict[str, str]) -> dict[str, Any]:
    if not given:
        return {}
    parser, line = AsyncEngineArgs.add_cli_args(_Parser()), []
    defaults = vars(parser.parse_args([]))
    for name, value in given.items():
        # The parser would also take abbreviations, of names that are ours to set too.
        if name not in defaults or name not in (
            it.name for it in dataclasses.fields(AsyncEngineArgs)
        ):
            raise StartupError(f"--engine-arg: vLLM's engine has no argument {name!r}")
        flag = name.replace("_", "-")
        switches = {"true": f"--{flag}", "false": f"--no-{flag}"}
        if (switch := switches.get(value.lower())) is None:
            line.append(f"--{flag}={value}")
        elif defaults[name] is not (value.lower() == "true"):
            line.append(switch)
    values = vars(parser.parse_args(line))
    return {name: values[name] for name in given}
