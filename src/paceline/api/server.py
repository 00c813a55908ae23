"""The HTTP server, on a socket that is already bound."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from paceline.errors import StartupError, one_line

_IDLE_CONNECTION_SECONDS = 75  # longer than clients keep theirs, so that they close first


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, certificate: Path | None, private_key: Path | None) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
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
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise StartupError(f"can't listen on {host} port {port}: {reason}") from error
