"""Runs every rank on the gateway's host, and divides its memory among them."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from paceline.cluster.launchers.base import Post, posts_of
from paceline.cluster.launchers.processes import Processes
from paceline.cluster.layout import Layout
from paceline.errors import StartupError
from paceline.host import PROCESS_BYTES, available_memory, require_memory
from paceline.kv.disk import Disk
from paceline.memory import anonymous_file
from paceline.protocol import Facts
from paceline.settings import LOOPBACK, Budget, Shape


class Machine:
    """What all models have been promised here. Caches fill slowly, so the system can't tell."""

    def __init__(self) -> None:
        self._memory = available_memory()
        self.promised: dict[object, int] = {}
        self.seats: dict[object, range] = {}
        self.loading = asyncio.Lock()  # what one start takes is known only at its end

    def free_memory(self, started_ranks: int = 0) -> int:
        """For new ranks, some of whose processes may be running already."""
        unpromised = self._memory - sum(self.promised.values())
        return max(0, min(unpromised, available_memory() + started_ranks * PROCESS_BYTES))

    def first_free_seat(self, ranks: int) -> int:
        taken = {seat for seats in self.seats.values() for seat in seats}
        return next(it for it in itertools.count() if taken.isdisjoint(range(it, it + ranks)))


class LocalLauncher:
    is_local = True

    def __init__(self, layout: Layout, machine: Machine) -> None:
        self._machine, self._layout = machine, layout
        self._shapes: dict[int, Shape] = {}
        self._budgets: dict[int, Budget] = {}  # kept, so that a restart gets the same cache
        # Kept open, so that replicas of one shape share them and a restart reads no weights.
        self._weights: dict[Shape, list[BinaryIO]] = {}
        if layout.disk:
            Disk(Path(layout.disk.folder), layout.disk.size).require_usable()

    async def open(self) -> None:
        pass

    def add(self, shapes: dict[int, Shape]) -> None:
        size = sum(it.ranks for it in shapes.values()) * PROCESS_BYTES
        require_memory(size, "the replicas' processes", self._machine.free_memory())
        self._shapes |= shapes
        for shape in set(shapes.values()) - set(self._weights):
            self._weights[shape] = [anonymous_file("weights") for _ in range(shape.ranks)]

    def crew(self, replica: int) -> _Crew:
        shape = self._shapes[replica]
        return _Crew(
            self._layout.launched(shape), self._weights[shape], lambda: self._budgets[replica]
        )

    @contextlib.asynccontextmanager
    async def placing(self, replicas: list[int]) -> AsyncIterator[None]:
        machine, shapes = self._machine, [self._shapes[it] for it in replicas]
        async with machine.loading:
            ranks = sum(it.ranks for it in shapes)
            unloaded = {it for it in shapes if (self, it) not in machine.promised}
            seat = machine.first_free_seat(ranks)
            memory, share = machine.free_memory(ranks), self._layout.cache_share
            budget = Budget(memory, ranks, len(unloaded), len(shapes), seat, seat, share)
            if not self._budgets:
                budget = replace(budget, usual_cache=self._layout.usual_cache)
            for replica, shape in zip(replicas, shapes, strict=True):
                self._budgets[replica] = replace(budget, seat=seat)
                machine.seats[self, replica] = range(seat, seat := seat + shape.ranks)
            yield

    def note_loaded(self, replica: int, facts: Facts) -> None:
        shape, promised = self._shapes[replica], self._machine.promised
        promised[self, shape] = facts.shared_bytes
        promised[self, replica] = facts.own_bytes + shape.ranks * PROCESS_BYTES
        if facts.device == "cpu":
            del self._machine.seats[self, replica]

    def remove(self, replica: int) -> None:
        shape, machine = self._shapes.pop(replica), self._machine
        self._budgets.pop(replica, None)
        machine.seats.pop((self, replica), None)
        machine.promised.pop((self, replica), None)
        if shape not in self._shapes.values():
            machine.promised.pop((self, shape), None)
            for file in self._weights.pop(shape):
                file.close()


class _Crew:
    """Its processes start at once, and import their libraries while the model is fetched."""

    def __init__(self, shape: Shape, weights: list[BinaryIO], budget: Callable[[], Budget]) -> None:
        self._budget = budget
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
        return posts_of(self._connections, LOOPBACK, str(folder), None, self._budget())

    def stop(self, grace_seconds: float) -> list[int | None]:
        for connection in self._connections:
            connection.close()
        return self._processes.stop(grace_seconds)
