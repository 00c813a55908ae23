"""Reads blocks from their holders: through a window onto their memory, or else from a socket."""

import contextlib
import os
import socket
import time
from collections.abc import Generator, Iterator, Sequence

from paceline.channel import Channel
from paceline.kv import wire
from paceline.kv.store import Offer, Store, Window, overlap, size_of
from paceline.protocol import Holding, Move, Name, Place
from paceline.settings import Network
from paceline.sockets import connect, receive, receive_into


class HolderLink:
    """It opens on first use, and again after any failure. It is for one thread."""

    def __init__(self, holding: Holding, network: Network, store: Store | None = None) -> None:
        """With no `store` to fill, it can only find."""
        self.holding, self._network, self._store = holding, network, store
        self._channel: Channel | None = None
        self._window: Window | None = None

    def find(self, names: list[Name]) -> list[Place | None]:
        with self._opened() as channel:
            channel.send(wire.Find(names))
            return channel.receive().places

    def read(self, moves: list[Move]) -> Generator[bool]:
        """Copy what both hold of each block, and yield whether it arrived undamaged."""
        assert self._store
        part = overlap(self.holding.part, self._store.part)
        with self._opened() as channel:
            if self._window:
                yield from (True for _ in self._window.copy(moves, part))
                return
            channel.send(wire.Read(part, moves))
            for move in moves:
                with self._store.writing(move.destination, move.group, part) as data:
                    receive_into(channel.connection, data.ravel().data)
                yield receive(channel.connection, wire.CHECKSUM.size) == wire.checksum(move, data)

    def close(self) -> None:
        if self._channel:
            self._channel.connection.close()
        if self._window:
            self._window.close()
        self._channel = self._window = None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Channel]:
        try:
            yield self._channel or self._connect()
        except BaseException:  # a reader that gives up also leaves the link in mid-answer
            self.close()
            raise

    def _connect(self) -> Channel:
        connection = connect(self.holding.address, self._network)
        self._channel = channel = Channel(connection, wire.Answer, wire.MAX_BYTES)
        store, part = self._store, self.holding.part
        offer = _receive_offer(connection) if connection.family == socket.AF_UNIX else Offer(0)
        is_taken = False
        try:
            if store and store.nixl:
                channel.send(wire.AskForNixl())
                if (card := channel.receive()).metadata:
                    self._window = store.nixl.open(card, part)
            if store and not self._window:
                self._window = store.open(offer, part)
                is_taken = self._window is not None
        finally:
            if offer.file is not None and not is_taken:
                os.close(offer.file)
        return channel


def _receive_offer(connection: socket.socket) -> Offer:
    data, files, _, _ = socket.recv_fds(connection, wire.OFFER.size, 1)
    if len(data) < wire.OFFER.size:
        raise ConnectionError("the peer did not offer its memory")
    blocks, gpu_handle = wire.OFFER.unpack(data)
    return Offer(blocks, files[0] if files else None, gpu_handle)


class Reader:
    """Fills a store's part of blocks from another layout's, whatever ranks hold them there."""

    def __init__(self, holdings: Sequence[Holding], store: Store, network: Network) -> None:
        self._store = store
        self._links = [
            HolderLink(it, network, store)
            for it in holdings
            if size_of(overlap(it.part, store.part))
        ]

    def copy(self, moves: list[Move], seconds: float) -> list[bool]:
        """Which arrived in time. The caller checks that their sources were not reused meanwhile."""
        deadline, arrivals = time.monotonic() + seconds, [0] * len(moves)
        self._store.commit(max(it.destination for it in moves) + 1)
        with contextlib.suppress(OSError):
            for link in self._links:
                with contextlib.closing(link.read(moves)) as blocks:
                    for index, undamaged in enumerate(blocks):
                        arrivals[index] += undamaged
                        if time.monotonic() > deadline:
                            raise TimeoutError
        return [count == len(self._links) for count in arrivals]

    def close(self) -> None:
        for link in self._links:
            link.close()
