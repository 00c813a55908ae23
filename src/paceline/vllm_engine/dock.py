"""The replica's end of the connector: it watches vLLM's processes, and takes in their blocks."""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from paceline.channel import Channel
from paceline.kv.pool import BlockPool
from paceline.kv.reader import Reader
from paceline.kv.store import Store
from paceline.protocol import Move, Name
from paceline.settings import Network
from paceline.sockets import Listener, set_patience
from paceline.vllm_engine.wire import Beat, FromConnector, Hello, Invitation, Saved, Taken

_COPY_SECONDS = 10


class Delivery(NamedTuple):
    channel: Channel
    saved: Saved


class Dock:
    def __init__(self, network: Network, post: Callable[[object], None]) -> None:
        """`post` gets each `Delivery` and `Missed`, on any thread."""
        self._post, self._listener = post, Listener(network, self._attend)
        self.invitation = msgspec.json.encode(Invitation(self._listener.address, network)).decode()
        self.hellos: dict[Channel, Hello] = {}
        self._beats: dict[Channel, int] = {}
        self.has_lost_one = False

    @property
    def beats(self) -> int:
        """It stops rising if any one of the processes freezes."""
        return min(self._beats.copy().values(), default=0)

    def close(self) -> None:
        """To newcomers."""
        self._listener.close()
        self._beats.update(dict.fromkeys(self._beats, 0))

    def _attend(self, connection: socket.socket) -> None:
        set_patience(connection, 0)
        channel = Channel(connection, FromConnector)
        with contextlib.suppress(OSError):
            while True:
                match message := channel.receive():
                    case Beat():
                        self._beats[channel] = self._beats.get(channel, 0) + 1
                    case Hello():
                        self.hellos[channel] = message
                    case Saved():
                        self._post(Delivery(channel, message))
                    case _:
                        self._post(message)
        self.has_lost_one = True
        self._post(None)


@dataclass
class _Assembly:
    block: int | None  # None if it is not wanted
    missing_parts: int
    is_good: bool = True


class Receiver:
    """A block is named once every worker has given its part of it, from the same step."""

    def __init__(
        self, pool: BlockPool, store: Store, workers: dict[Channel, Hello], network: Network
    ) -> None:
        self._pool = pool
        self._readers = {
            channel: Reader([it.holding], store, network)
            for channel, it in workers.items()
            if it.holding
        }
        self._assemblies: dict[tuple[int, Name], _Assembly] = {}

    def take(self, delivery: Delivery) -> None:
        channel, saved = delivery
        assemblies = [self._assembly(saved.step, name) for name in saved.names]
        wanted = {slot: it.block for slot, it in enumerate(assemblies) if it.block is not None}
        moves = [Move(0, slot, block) for slot, block in wanted.items()]
        is_good = not moves or all(self._readers[channel].copy(moves, _COPY_SECONDS))
        for name, assembly in zip(saved.names, assemblies, strict=True):
            assembly.missing_parts -= 1
            assembly.is_good &= is_good
            if not assembly.missing_parts:
                del self._assemblies[saved.step, name]
                if (block := assembly.block) is not None:
                    self._pool.release(
                        [self._pool.publish(block, name) if assembly.is_good else block]
                    )
        with contextlib.suppress(OSError):  # the dock notices
            channel.send(Taken())

    def _assembly(self, step: int, name: Name) -> _Assembly:
        if (step, name) not in self._assemblies:
            is_wanted = name not in self._pool and self._pool.available
            block = self._pool.allocate() if is_wanted else None
            self._assemblies[step, name] = _Assembly(block, len(self._readers))
        return self._assemblies[step, name]
