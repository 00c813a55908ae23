"""What a deployment asks of a launcher."""

import socket
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from paceline.protocol import Facts
from paceline.settings import Budget, Shape


@dataclass(frozen=True)
class Post:
    """A rank's process, which waits to be told what to load."""

    connection: socket.socket
    host: str
    folder: str  # the model's, on its host
    threads: int | None  # None is a share of the gateway's host
    budget: Budget


def posts_of(
    connections: list[socket.socket], host: str, folder: str, threads: int | None, first: Budget
) -> list[Post]:
    """For ranks in neighbouring seats."""
    return [
        Post(it, host, folder, threads, replace(first, seat=seat))
        for seat, it in enumerate(connections, first.seat)
    ]


class Crew(Protocol):
    """The processes of one life of a replica."""

    @property
    def pids(self) -> list[int]:
        """By rank, once all have been started."""

    async def assemble(self, folder: Path) -> list[Post]:
        """By rank. `folder` is the model's, on the gateway's host. It may raise StartupError."""

    def stop(self, grace_seconds: float) -> list[int | None]:
        """End the processes, and return their exit statuses where known. This blocks."""


class Launcher(Protocol):
    is_local: bool

    async def open(self) -> None:
        """It may raise StartupError."""

    def add(self, shapes: dict[int, Shape]) -> None:
        """Expect these replicas. It may raise StartupError."""

    def crew(self, replica: int) -> Crew: ...

    def placing(self, replicas: list[int]) -> AbstractAsyncContextManager[None]:
        """Find them room, and keep it while they start. It may raise StartupError."""

    def note_loaded(self, replica: int, facts: Facts) -> None: ...

    def remove(self, replica: int) -> None:
        """Once its processes have ended."""
