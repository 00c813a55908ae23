"""The HTTP server, on a socket that is already bound."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from paceline.api.connection import Connection
from paceline.errors import StartupError, one_line

_IDLE_CONNECTION_SECONDS = 75  # longer than clients keep theirs, so that they close first
_STALLED_READER_SECONDS = 300


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, certificate: Path | None, private_key: Path | None) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            http=Connection,
            ws="none",
            log_level="warning",
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            ssl_certfile=certificate,
            ssl_keyfile=private_key,
        )
        try:
            config.load()
        except OSError as error:
            reason = one_line(error)
            raise StartupError(f"can't use --ssl-certfile and --ssl-keyfile: {reason}") from error
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the command's, which has replicas to stop as well


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise StartupError(f"can't listen on {host} port {port}: {reason}") from error
    # Connections inherit it. A client that stops reading would otherwise pin its answer for ever.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _STALLED_READER_SECONDS)
    return listener
