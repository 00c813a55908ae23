"""A server's life: listen, load, serve, stop."""

import asyncio
import logging
import os
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import uvloop

from paceline.api.access import Access, is_loopback
from paceline.api.app import create_app
from paceline.api.hosting.catalog import Catalog
from paceline.api.hosting.hosted import Premises
from paceline.api.hosting.spec import ModelSpec
from paceline.api.hosting.state import StateFolder
from paceline.api.server import HttpServer, listen
from paceline.cli.process import prepare_process
from paceline.cli.progress import LoadProgress
from paceline.errors import StartupError
from paceline.host import require_extra, state_folder

log = logging.getLogger("paceline")
_FAREWELL_SECONDS = 1  # for open streams to be told that the server is stopping


@dataclass(frozen=True)
class ServerOptions:
    spec: ModelSpec | None
    device: str  # for models that name none
    trust_remote_code: bool
    ray_address: str | None
    host: str
    port: int
    keys: list[str]
    admin_key: str | None
    allowed_origins: list[str]
    media_domains: frozenset[str]
    certificate: Path | None
    private_key: Path | None
    state_folder: Path | None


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
    if options.ray_address:
        require_extra("ray", "ray", "--ray-address needs Ray (not yet built for Python 3.15)")
    listener = listen(options.host, options.port)
    port = listener.getsockname()[1]
    state = _open_state(options, port)
    access = _access(options, listener, state)
    host = f"[{options.host}]" if ":" in options.host else options.host
    url = f"{'https' if options.certificate else 'http'}://{host}:{port}"
    premises = Premises(
        url, access.tenants, options.device, options.trust_remote_code, options.ray_address
    )
    catalog = Catalog(premises, state)
    try:
        catalog.open(options.spec)
        app = create_app(catalog, access, options.media_domains)
        server = HttpServer(app, options.certificate, options.private_key)
        if not options.spec:
            log.info("Listening at %s, with the dashboard. `paceline launch` adds models.", url)
        await _run_until_stopped(server, listener, catalog, stop_now)
    finally:
        await catalog.close()


async def _run_until_stopped(
    server: HttpServer, listener: socket.socket, catalog: Catalog, stop_now: asyncio.Event
) -> None:
    def drain() -> None:
        if server.should_exit:
            stop_now.set()
        log.info("Finishing the requests under way. Another signal stops at once.")
        server.should_exit = True

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain)
    http = asyncio.create_task(server.serve([listener]))
    first = asyncio.create_task(_watch_first_model(catalog))
    tasks = [http, first, asyncio.create_task(stop_now.wait())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    server.should_exit = True
    first.cancel()
    await catalog.close()
    await asyncio.wait([http], timeout=_FAREWELL_SECONDS)
    for task in done:
        task.result()


async def _watch_first_model(catalog: Catalog) -> NoReturn:
    """It raises if the model of the command line can't be served."""
    if first := catalog.first:
        with LoadProgress() as bar:
            first.on_progress = bar.show
            await asyncio.wait([first.starting])
        if first.error:
            raise StartupError(first.error)
    while True:
        await asyncio.Event().wait()


def _open_state(options: ServerOptions, port: int) -> StateFolder:
    state = StateFolder((options.state_folder or state_folder(port)).expanduser())
    try:
        state.lock()
    except StartupError:
        # One model needs no state, and its home may be read-only or shared with other hosts.
        if options.state_folder or not options.spec:
            raise
    return state


def _access(options: ServerOptions, listener: socket.socket, state: StateFolder) -> Access:
    if options.keys or is_loopback(listener.getsockname()[0]):
        return Access(options.keys, options.admin_key, options.allowed_origins)
    key, admin_key = state.key("api-key"), state.key("admin-key")
    log.info(
        "Other machines can reach this server, so it needs a key: see %s, and %s to manage it",
        state.path / "api-key",
        state.path / "admin-key",
    )
    return Access([key, admin_key], admin_key, options.allowed_origins)
