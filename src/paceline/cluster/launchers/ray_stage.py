"""The Ray actor that starts one stage's ranks on its host. Tokens and KV don't pass through it."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from paceline.cluster.launchers.processes import Processes
from paceline.errors import StartupError
from paceline.host import available_memory, usable_cores
from paceline.kv.disk import Disk
from paceline.memory import anonymous_file
from paceline.models.hub import locate
from paceline.protocol import Address
from paceline.settings import DiskOptions, Network
from paceline.sockets import Listener, set_patience

_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Site:
    address: Address  # where the gateway connects, once for each rank
    folder: str
    memory: int
    cores: int
    cpus: int  # as Ray counts them, with each core's siblings


class StageActor:
    def __init__(self) -> None:
        self._processes = Processes()
        self._connections: SimpleQueue[socket.socket] = SimpleQueue()
        self._accepted: list[socket.socket] = []

    def check_disk(self, disk: DiskOptions) -> None:
        Disk(Path(disk.folder), disk.size).require_usable()

    def prepare(self, model: str, revision: str | None, held: float, network: Network) -> Site:
        """Find or fetch the model, and listen for the gateway."""
        if Path(model).is_absolute() and not Path(model).is_dir():
            raise StartupError(f"{model} is missing: the folder must be at that path on every host")
        folder = locate(model, revision, held, lambda folder: None)  # the gateway has checked it
        self._listener = Listener(network, lambda it: self._connections.put(it.dup()))
        cpus = len(os.sched_getaffinity(0))
        return Site(self._listener.address, str(folder), available_memory(), usable_cores(), cpus)

    def accept(self) -> None:
        """Take the gateway's newest connection as the next rank's."""
        self._accepted.append(connection := self._connections.get(timeout=_CONNECT_SECONDS))
        set_patience(connection, 0)

    def start(self) -> list[int]:
        self._listener.close()
        weights = [anonymous_file("weights") for _ in self._accepted]
        self._processes.start_stage(self._accepted, weights)
        return self._processes.pids

    def stop(self, grace_seconds: float) -> list[int | None]:
        return self._processes.stop(grace_seconds)
