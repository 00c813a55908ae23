"""Starts a server from a shell command, and freezes it while others are timed."""

import asyncio
import contextlib
import socket
import subprocess
import tempfile
import time

import aiohttp
import psutil
from client import Client

SETTLE_SECONDS = 3  # of idleness before each timed run
_START_SECONDS = 900


class Server:
    def __init__(self, command, model):
        """`command` has `{port}` and `{model}` in it."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._command = command.replace("{port}", str(self.port)).replace("{model}", model)
        self._model, self._process = model, None

    @property
    def pid(self):
        return self._process.pid

    async def start(self):
        """Return the seconds from the command to a first token."""
        async with Client(self.port, self._model, seed=0) as client:
            with tempfile.TemporaryFile("a+") as log:
                started = time.perf_counter()
                self._process = psutil.Popen(
                    self._command, shell=True, stdout=log, stderr=subprocess.STDOUT
                )
                while (
                    self._process.poll() is None and time.perf_counter() < started + _START_SECONDS
                ):
                    with contextlib.suppress(aiohttp.ClientError):
                        return (await client.complete("Hello", 1)).arrivals[0] - started
                    await asyncio.sleep(0.1)
                log.seek(0)
                raise RuntimeError(f"{self._command} did not start:\n{log.read()[-2000:]}")

    def signal(self, number):
        """Send it to all of the server's processes."""
        if self._process and self._process.poll() is None:
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
