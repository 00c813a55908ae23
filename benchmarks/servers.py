"""Starts a server from a shell command, and freezes it while others are timed."""

import asyncio
import contextlib
import socket
import subprocess
import tempfile
import time

import psutil

from paceline.bench.client import Client
from paceline.bench.prompts import Prompts
from paceline.bench.results import Result
from paceline.bench.workloads import Asker

SETTLE_SECONDS = 3  # of idleness before each timed run
_START_SECONDS = 900


class Server:
    def __init__(self, command, model):
        """`command` has `{port}` and `{model}` in it."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = command.replace("{port}", str(self.port)).replace("{model}", model)
        self._model, self._process = model, None

    @property
    def pid(self):
        return self._process.pid

    @contextlib.asynccontextmanager
    async def asker(self, seed=0):
        """No request of its may fail."""
        async with Client(f"{self.url}/v1") as client:
            yield Asker(client, self._model, Prompts(self._model, seed))
        if errors := Result("", client.timings).errors:
            raise RuntimeError(f"{self._command}: {errors}")

    async def start(self):
        """Return the seconds from the command to a first token."""
        async with self.asker() as asker:
            with tempfile.TemporaryFile("a+") as log:
                started = time.perf_counter()
                self._process = psutil.Popen(
                    self._command, shell=True, stdout=log, stderr=subprocess.STDOUT
                )
                while (
                    self._process.poll() is None and time.perf_counter() < started + _START_SECONDS
                ):
                    if not (timing := await asker.ask("Hello", 1)).error:
                        return timing.ended - started
                    asker.client.timings.clear()
                    await asyncio.sleep(0.1)
                log.seek(0)
                raise RuntimeError(f"{self._command} did not start:\n{log.read()[-2000:]}")

    def signal(self, number):
        """Send it to all of the server's processes."""
        if self._process and self._process.poll() is None:
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
