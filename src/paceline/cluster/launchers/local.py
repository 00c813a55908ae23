"""Runs every rank on the gateway's host, and divides its cores and memory among them."""

import socket
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from paceline.cluster.launchers.base import Post, posts_of
from paceline.cluster.launchers.processes import Processes
from paceline.cluster.layout import Layout
from paceline.errors import StartupError
from paceline.host import PROCESS_BYTES, available_memory, require_memory, usable_cores
from paceline.kv.disk import Disk
from paceline.memory import anonymous_file
from paceline.protocol import LOOPBACK, Budget, Shape


class LocalLauncher:
    is_local = True

    def __init__(self, layout: Layout) -> None:
        self._shapes = [shape for _, shape in layout.replicas]
        # Kept open, so that replicas of one shape share them and a restart reads no weights.
        self._weights = {
            shape: [anonymous_file("weights") for _ in range(shape.ranks)]
            for shape in set(self._shapes)
        }
        ranks = sum(shape.ranks for shape in self._shapes)
        self._budget = Budget(available_memory(), ranks, len(self._weights), len(self._shapes))
        require_memory(ranks * PROCESS_BYTES, "the replicas' processes", self._budget.memory)
        self._threads = [layout.threads or it for it in divide_cores(usable_cores(), self._shapes)]
        if layout.disk:
            Disk(Path(layout.disk.folder), layout.disk.size).require_usable()

    async def open(self) -> None:
        pass

    def crew(self, replica: int) -> "_Crew":
        shape = self._shapes[replica]
        budget = replace(self._budget, seat=sum(it.ranks for it in self._shapes[:replica]))
        return _Crew(shape, self._weights[shape], self._threads[replica], budget)


def divide_cores(cores: int, shapes: list[Shape]) -> list[int]:
    """By replica, each rank's threads. Its ranks wait for each other, so they get as many."""
    share, spare = divmod(cores, sum(shape.ranks for shape in shapes))
    threads = []
    for shape in shapes:
        has_extra = spare >= shape.ranks
        spare -= has_extra * shape.ranks
        threads.append(max(1, share + has_extra))
    return threads


class _Crew:
    """Its processes start at once, and import their libraries while the model is fetched."""

    def __init__(self, shape: Shape, weights: list[BinaryIO], threads: int, budget: Budget) -> None:
        self._threads, self._budget = threads, budget
        self._processes = Processes()
        self._connections: list[socket.socket] = []
        try:
            for first in range(0, shape.ranks, shape.tp):
                ours, theirs = zip(*(socket.socketpair() for _ in range(shape.tp)), strict=True)
                self._connections += ours
                self._processes.start_stage(theirs, weights[first : first + shape.tp])
        except OSError as error:
            self.stop(0)
            raise StartupError(f"no process could be started: {error.strerror}") from error

    @property
    def pids(self) -> list[int]:
        return self._processes.pids

    async def assemble(self, folder: Path) -> list[Post]:
        return posts_of(self._connections, LOOPBACK, str(folder), self._threads, self._budget)

    def stop(self, grace_seconds: float) -> list[int | None]:
        for connection in self._connections:
            connection.close()
        return self._processes.stop(grace_seconds)
