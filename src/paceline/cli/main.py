"""The commands and their options."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from paceline.cli.bench import bench
from paceline.cli.values import (
    option,
    parse_adapters,
    parse_domain,
    parse_keys,
    parse_origins,
    parse_ray_address,
    parse_roles,
    parse_settings,
    parse_size,
)
from paceline.host import state_folder
from paceline.protocol import DiskOptions, EngineOptions, Shape

_DISK_BYTES = 10 << 30

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _ranks(meaning: str, *names: str) -> Any:
    return option("Layout", meaning, *names, min=1, max=256)


@app.callback()
def main() -> None:
    """A fast OpenAI-compatible server for open models."""


@app.command(context_settings={"allow_extra_args": True})
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")],
    host: Annotated[str, option("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("Server", "0 picks a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None,
        option("Server", "A key that clients must send. Repeatable.", envvar="PACELINE_API_KEY"),
    ] = None,
    admin_key: Annotated[
        str | None, option("Server", "The operator's key.", envvar="PACELINE_ADMIN_KEY")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, option("Server", "A site whose pages may call the server. Repeatable.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None,
        option("Server", "Fetch images only from this host, even a private one. Repeatable."),
    ] = None,
    ssl_certfile: Annotated[Path | None, option("Server", "Serve HTTPS.")] = None,
    ssl_keyfile: Annotated[Path | None, option("Server", "The certificate's key.")] = None,
    state_dir: Annotated[Path | None, option("Server", "Where a made-up key is kept.")] = None,
    ray_address: Annotated[
        str | None, option("Server", "Place ranks on this Ray cluster: auto, or HOST:PORT.")
    ] = None,
    max_num_queued_reqs: Annotated[
        int, option("Server", "The most choices waiting or running; more get a 429.", min=1)
    ] = 2048,
    served_model_name: Annotated[str | None, option("Model", "Its name in the API.")] = None,
    revision: Annotated[str | None, option("Model", "A branch, tag or commit.")] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda", "mps", "npu", "xpu"],
        option("Model", "Where to compute. auto is cuda if there is a GPU."),
    ] = "auto",
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        option("Model", "Of weights and cache. auto keeps the checkpoint's."),
    ] = "auto",
    quantization: Annotated[
        Literal["int8", "int4"] | None,
        option(
            "Model", "Round the weights at load: faster, and less exact.", "--quantization", "-q"
        ),
    ] = None,
    max_model_len: Annotated[
        int | None, option("Model", "The context, in tokens. By default the model's.", min=1)
    ] = None,
    max_num_seqs: Annotated[
        int, option("Model", "The most choices in a replica's batch.", min=1, max=4096)
    ] = 256,
    chat_template: Annotated[str | None, option("Model", "A Jinja file, or its text.")] = None,
    lora_modules: Annotated[
        list[str] | None,
        option("Model", "LoRA adapters, to serve under these names.", metavar="NAME=PATH..."),
    ] = None,
    speculate: Annotated[
        Literal["auto", "off"],
        option("Model", "Guess tokens from the text. It changes no answer."),
    ] = "auto",
    trust_remote_code: Annotated[
        bool, option("Model", "Run the code in the model's folder.", "--trust-remote-code")
    ] = False,
    mm_processor_kwargs: Annotated[
        str, option("Model", "JSON: settings for the image processor, such as max_pixels.")
    ] = "{}",
    step_cache: Annotated[
        float,
        option(
            "Model",
            "For image models: a threshold such as 0.1. Faster, but the picture changes.",
            min=0,
            max=1,
        ),
    ] = 0,
    replicas: Annotated[
        int | None, option("Layout", "Replicas that share their KV caches.", min=1, max=256)
    ] = None,
    prefill: Annotated[int, option("Layout", "Replicas that compute prompts.", min=0, max=256)] = 0,
    decode: Annotated[int, option("Layout", "Replicas that answer them.", min=0, max=256)] = 0,
    tensor_parallel_size: Annotated[
        int, _ranks("Ranks on one host that share each layer.", "--tensor-parallel-size", "-tp")
    ] = 1,
    pipeline_parallel_size: Annotated[
        int, _ranks("Stages that the layers are dealt to.", "--pipeline-parallel-size", "-pp")
    ] = 1,
    prefill_tp: Annotated[int | None, _ranks("-tp for prefill replicas.")] = None,
    prefill_pp: Annotated[int | None, _ranks("-pp for prefill replicas.")] = None,
    decode_tp: Annotated[int | None, _ranks("-tp for decode replicas.")] = None,
    decode_pp: Annotated[int | None, _ranks("-pp for decode replicas.")] = None,
    threads: Annotated[
        int | None,
        option(
            "Layout",
            "A rank's compute threads. By default its share of the cores.",
            min=1,
            max=1024,
        ),
    ] = None,
    routing: Annotated[
        Literal["cache", "round-robin"],
        option("Layout", "cache weighs a replica's cached prefix against its queue."),
    ] = "cache",
    kv_cache_size: Annotated[
        int | None,
        option(
            "Cache",
            "A replica's, such as 2GiB. By default they share half of what the weights leave.",
            parser=parse_size,
            metavar="SIZE",
        ),
    ] = None,
    gpu_memory_utilization: Annotated[
        float, option("Cache", "The share of each GPU's memory to use.", min=0.01, max=1)
    ] = 0.9,
    kv_offloading_size: Annotated[
        float | None,
        option(
            "Cache", "GiB of the host's memory, a replica, for blocks that a GPU evicts.", min=0
        ),
    ] = None,
    kv_disk: Annotated[Path | None, option("Cache", "A folder that keeps KV blocks.")] = None,
    kv_disk_size: Annotated[
        int | None,
        option(
            "Cache", "The most it may hold. By default 10GiB.", parser=parse_size, metavar="SIZE"
        ),
    ] = None,
    kv_transport: Annotated[
        Literal["auto", "tcp", "nixl"],
        option("Cache", "How replicas pull blocks. auto is shared memory, or CUDA IPC."),
    ] = "auto",
) -> None:
    """Serve a model over the OpenAI API."""
    from paceline.cli.serve import ServerOptions, run_server  # slow, and no use to --help
    from paceline.cluster.layout import Layout

    if context.args and not lora_modules:  # as in vLLM, that option alone takes several values
        raise typer.BadParameter(f"unexpected argument {context.args[0]!r}")
    if ssl_keyfile and not ssl_certfile:
        raise typer.BadParameter("--ssl-keyfile needs --ssl-certfile")
    if kv_disk_size and not kv_disk:
        raise typer.BadParameter("--kv-disk-size needs --kv-disk")
    if not math.isfinite(gpu_memory_utilization + (kv_offloading_size or 0)):
        raise typer.BadParameter("--gpu-memory-utilization and --kv-offloading-size take numbers")
    aliases: dict[str, Any] = {"half": "float16", "float": "float32"}
    engine = EngineOptions(
        device=device,
        gpu_share=gpu_memory_utilization,
        spill_bytes=None if kv_offloading_size is None else int(kv_offloading_size * 2**30),
        dtype=aliases.get(dtype, dtype),
        rounding=quantization,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        kv_cache_bytes=kv_cache_size,
        speculate=speculate == "auto",
        trust_remote_code=trust_remote_code,
        step_cache=step_cache,
        image_settings=parse_settings(mm_processor_kwargs),
    )
    if not prefill and any([prefill_tp, prefill_pp, decode_tp, decode_pp]):
        raise typer.BadParameter("a role's own -tp or -pp needs --prefill and --decode")
    tp, pp = tensor_parallel_size, pipeline_parallel_size
    shapes = {
        "both": Shape(tp, pp),
        "prefill": Shape(prefill_tp or tp, prefill_pp or pp),
        "decode": Shape(decode_tp or tp, decode_pp or pp),
    }
    disk_folder = kv_disk and str(kv_disk.expanduser().absolute())
    layout = Layout(
        replicas=tuple((role, shapes[role]) for role in parse_roles(replicas, prefill, decode)),
        threads=threads,
        routing=routing,
        transport=kv_transport,
        disk=DiskOptions(disk_folder, kv_disk_size or _DISK_BYTES) if disk_folder else None,
        ray_address=None if ray_address is None else parse_ray_address(ray_address),
    )
    options = ServerOptions(
        model=model,
        name=served_model_name or model,
        revision=revision,
        chat_template=chat_template,
        adapters=parse_adapters([*(lora_modules or []), *context.args]),
        engine=engine,
        layout=layout,
        host=host,
        port=port,
        keys=parse_keys([*(api_key or []), *([] if admin_key is None else [admin_key])]),
        admin_key=admin_key and admin_key.strip(),
        allowed_origins=parse_origins(allowed_origins or []),
        media_domains=frozenset(map(parse_domain, allowed_media_domains or [])),
        certificate=ssl_certfile,
        private_key=ssl_keyfile,
        state_folder=state_dir or state_folder(port),
        max_queued=max_num_queued_reqs,
    )
    run_server(options)


app.command()(bench)
