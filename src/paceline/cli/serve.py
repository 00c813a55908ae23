"""A server's life: listen, load, serve, stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import uvloop

from paceline.api.access import Access, is_loopback, stored_key
from paceline.api.app import create_app
from paceline.api.catalog import Catalog, fetch_adapter
from paceline.api.pipeline import ServedPipeline
from paceline.api.served import ServedModel, TextSide
from paceline.api.server import HttpServer, listen
from paceline.cli.process import prepare_process
from paceline.cli.progress import LoadProgress
from paceline.cluster.deployment import Deployment
from paceline.cluster.launchers.base import Launcher
from paceline.cluster.launchers.local import LocalLauncher
from paceline.cluster.layout import Layout
from paceline.cluster.quota import Quota
from paceline.cluster.tasks import run_together
from paceline.errors import StartupError, explained
from paceline.host import format_size, require_extra
from paceline.models.folder import needs_own_code, read_config, text_settings
from paceline.models.hub import STREAMED, locate
from paceline.models.pipeline_folder import is_pipeline, require_loadable
from paceline.models.pooling import read_pooling
from paceline.models.quantization import require_roundable
from paceline.models.sharding import require_divisible
from paceline.protocol import EngineOptions, Facts

log = logging.getLogger("paceline")
_NVIDIA = Path("/dev/nvidiactl")
_FAREWELL_SECONDS = 1  # for open streams to be told that the server is stopping


@dataclass(frozen=True)
class ServerOptions:
    model: str
    name: str
    revision: str | None
    chat_template: str | None
    adapters: dict[str, str]  # folders or Hugging Face names
    engine: EngineOptions
    layout: Layout
    host: str
    port: int
    keys: list[str]
    admin_key: str | None
    allowed_origins: list[str]
    media_domains: frozenset[str]
    certificate: Path | None
    private_key: Path | None
    state_folder: Path
    max_queued: int


def run_server(options: ServerOptions) -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    prepare_process()
    status = 0
    try:
        uvloop.new_event_loop().run_until_complete(_serve(options))
    except StartupError as error:
        log.error("paceline: error: %s", error)
        status = 1
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for a download that is under way


async def _serve(options: ServerOptions) -> None:
    stop_now = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop_now.set)
    listener = listen(options.host, options.port)
    access = Access(_keys(options, listener), options.admin_key, options.allowed_origins)
    quota = Quota(options.max_queued, access.tenants)
    launcher = _launcher(options)
    deployment = Deployment(options.name, options.engine, options.layout, launcher, quota)
    try:
        catalog = Catalog(deployment, options.model)
        app = create_app(catalog, access, options.media_domains)
        server = HttpServer(app, options.certificate, options.private_key)
        await _run_until_stopped(server, listener, catalog, options, stop_now)
    finally:
        deployment.close()


async def _run_until_stopped(
    server: HttpServer,
    listener: socket.socket,
    catalog: Catalog,
    options: ServerOptions,
    stop_now: asyncio.Event,
) -> None:
    def drain() -> None:
        if server.should_exit:
            stop_now.set()
        log.info("Finishing the requests under way. Another signal stops at once.")
        server.should_exit = True

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain)
    http = asyncio.create_task(server.serve([listener]))
    model = asyncio.create_task(_run_model(catalog, options, listener.getsockname()[1]))
    tasks = [http, model, asyncio.create_task(stop_now.wait())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    server.should_exit = True
    model.cancel()
    await asyncio.wait([model])
    catalog.deployment.close()
    await asyncio.wait([http], timeout=_FAREWELL_SECONDS)
    for task in done:
        task.result()


async def _run_model(catalog: Catalog, options: ServerOptions, port: int) -> None:
    deployment = catalog.deployment
    await deployment.launcher.open()

    adapters = {name: await fetch_adapter(path) for name, path in options.adapters.items()}

    def check(folder: Path) -> None:
        if is_pipeline(folder):
            _require_fit_for_pictures(options)
            tp = options.layout.replicas[0][1].tp
            return require_loadable(folder, options.engine.trust_remote_code, tp)
        if options.engine.step_cache:
            raise StartupError("--step-cache is for image models")
        needs_own_code(folder, options.engine.trust_remote_code)
        if options.engine.rounding:
            require_roundable(folder, bool(read_pooling(folder)))
        settings = text_settings(read_config(folder))
        for _, shape in options.layout.replicas:
            require_divisible(settings, shape)

    held = _least_held(options) if deployment.launcher.is_local else 0
    folder = await asyncio.to_thread(locate, options.model, options.revision, held, check)
    text = None
    if not is_pipeline(folder):
        text = await asyncio.to_thread(TextSide, folder, options.chat_template, options.engine)
    with (progress := LoadProgress()):
        deployment.on_progress = progress.show

        async def announce() -> None:
            await deployment.loaded.wait()
            progress.stop()
            model = ServedModel(text, deployment) if text else ServedPipeline(deployment)
            for name in list(adapters):
                assert isinstance(model, ServedModel)
                with explained(f"the adapter {name} can't be used"):
                    catalog.add_adapter(model, name, adapters.pop(name), replaces=False)
            catalog.model = model
            gc.freeze()
            _log_serving(options, port, deployment.facts)

        await run_together(deployment.run(folder, text.lexicon if text else None), announce())


def _launcher(options: ServerOptions) -> Launcher:
    if options.layout.transport == "nixl":
        require_extra("nixl", "nixl", "--kv-transport nixl needs NIXL")
    if not options.layout.ray_address:
        return LocalLauncher(options.layout)
    require_extra("ray", "ray", "--ray-address needs Ray")
    from paceline.cluster.launchers.ray import RayLauncher

    return RayLauncher(options.layout, options.model, _least_held(options), options.engine.device)


def _require_fit_for_pictures(options: ServerOptions) -> None:
    engine, layout = options.engine, options.layout
    given = {
        "--quantization": engine.rounding,
        "--max-model-len": engine.max_model_len,
        "--chat-template": options.chat_template,
        "--lora-modules": options.adapters,
        "--mm-processor-kwargs": engine.image_settings,
        "--prefill": any(role != "both" for role, _ in layout.replicas),
        "-pp": any(shape.pp > 1 for _, shape in layout.replicas),
        "--kv-cache-size": engine.kv_cache_bytes,
        "--kv-disk": layout.disk,
    }
    if flag := next((name for name, value in given.items() if value), None):
        raise StartupError(f"{flag} is not for image models")


def _least_held(options: ServerOptions) -> float:
    """Of the weights' saved size."""
    device = options.engine.device
    if not options.layout.ray_address and (
        _NVIDIA.exists() if device == "auto" else device != "cpu"
    ):
        return STREAMED
    if rounding := options.engine.rounding:
        return 0.25 if rounding == "int8" else 0.125
    return 0.75 if options.engine.dtype == "auto" else 0.375


def _log_serving(options: ServerOptions, port: int, facts: Facts) -> None:
    host = f"[{options.host}]" if ":" in options.host else options.host
    url = f"{'https' if options.certificate else 'http'}://{host}:{port}/v1"
    cache = format_size(facts.kv_cache_bytes)
    precision = " and ".join(filter(None, [facts.dtype, options.engine.rounding]))
    details = f"{precision} on {facts.device}"
    if not facts.easel:
        details += f", a context of {facts.max_model_len} tokens, {cache} of KV cache"
    if (replicas := len(options.layout.replicas)) > 1:
        details += f" in each of {replicas} replicas"
    log.info("Serving %s at %s (%s)", options.name, url, details)


def _keys(options: ServerOptions, listener: socket.socket) -> list[str]:
    if options.keys or is_loopback(listener.getsockname()[0]):
        return options.keys
    path = options.state_folder / "api-key"
    key = stored_key(path)
    log.info("Other machines can reach this server, so it needs the API key in %s", path)
    return [key]
