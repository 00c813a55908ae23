"""Ranks' processes on this host. Every launcher starts them in this way."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import BinaryIO

from paceline.memory import anonymous_file


class Processes:
    """They die with the thread that starts them."""

    def __init__(self) -> None:
        self._all: list[subprocess.Popen[bytes]] = []

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._all]

    def start_stage(
        self, connections: Sequence[socket.socket], weights_files: Sequence[BinaryIO]
    ) -> None:
        """One rank for each connection to the gateway, which this closes."""
        try:
            with anonymous_file("exchange") as exchange:
                for connection, weights in zip(connections, weights_files, strict=True):
                    self._start(connection.fileno(), weights.fileno(), exchange.fileno())
        finally:
            for connection in connections:
                connection.close()

    def stop(self, grace_seconds: float) -> list[int | None]:
        deadline = time.monotonic() + grace_seconds
        for process in self._all:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            with contextlib.suppress(ProcessLookupError):  # any that an engine has started
                os.killpg(process.pid, signal.SIGTERM)
        return [process.wait() for process in self._all]

    def _start(self, *files: int) -> None:
        self._all.append(
            subprocess.Popen(
                # -P: a file in the user's folder must not shadow a module.
                [sys.executable, "-P", "-m", "paceline.replica", *map(str, files)],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                process_group=0,  # Ctrl-C is for the gateway, which then ends its replicas
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"},
            )
        )
