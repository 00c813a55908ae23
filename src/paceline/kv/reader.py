"""Reads blocks from their holders: one copy out of their memory, or straight from a TCP socket."""

import contextlib
import os
import socket
import time
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from paceline.channel import Channel
from paceline.kv import wire
from paceline.kv.store import BlockStore, overlap, size_of
from paceline.protocol import Holding, Move, Name, Network, Place
from paceline.sockets import connect, receive, receive_into


class HolderLink:
    """It opens on first use, and again after any failure. It is for one thread."""

    def __init__(self, holding: Holding, network: Network) -> None:
        self.holding, self._network = holding, network
        self._channel: Channel | None = None
        self._theirs: BlockStore | None = None

    def find(self, names: list[Name]) -> list[Place | None]:
        with self._opened() as channel:
            channel.send(wire.Find(names))
            return channel.receive().places

    def read(self, moves: list[Move], store: BlockStore) -> Generator[bool, None, None]:
        """Copy what both hold of each block, and yield whether it arrived undamaged."""
        part = overlap(self.holding.part, store.part)
        with self._opened() as channel:
            if not self._theirs:
                channel.send(wire.Read(part, moves))
            for move in moves:
                ours = store.piece(move.destination, move.group, part)
                if self._theirs:
                    np.copyto(ours, self._theirs.piece(move.source, move.group, part))
                    yield True
                    continue
                data = ours if ours.flags.c_contiguous else np.empty(ours.shape, np.uint8)
                receive_into(channel.connection, data.ravel().data)
                if data is not ours:
                    np.copyto(ours, data)
                yield receive(channel.connection, wire.CHECKSUM.size) == wire.checksum(move, data)

    def close(self) -> None:
        if self._channel:
            self._channel.connection.close()
        if self._theirs:
            self._theirs.memory.file.close()
        self._channel = self._theirs = None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Channel]:
        try:
            yield self._channel or self._connect()
        except BaseException:  # a reader that gives up also leaves the link in mid-answer
            self.close()
            raise

    def _connect(self) -> Channel:
        connection = connect(self.holding.address, self._network)
        self._channel = Channel(connection, wire.Found, wire.MAX_BYTES)
        if connection.family == socket.AF_UNIX:
            count, files, _, _ = socket.recv_fds(connection, wire.COUNT.size, 1)
            if not files:
                raise ConnectionError("the peer did not hand over its memory")
            (blocks,) = wire.COUNT.unpack(count)
            self._theirs = BlockStore(os.fdopen(files[0], "rb"), blocks, self.holding.part)
        return self._channel


class Reader:
    """Fills a store's part of blocks from another layout's, whatever ranks hold them there."""

    def __init__(self, holdings: Sequence[Holding], store: BlockStore, network: Network) -> None:
        self._store = store
        self._links = [
            HolderLink(it, network) for it in holdings if size_of(overlap(it.part, store.part))
        ]

    def copy(self, moves: list[Move], seconds: float) -> list[bool]:
        """Which arrived in time. The caller checks that their sources were not reused meanwhile."""
        deadline, arrivals = time.monotonic() + seconds, [0] * len(moves)
        self._store.memory.commit((max(it.destination for it in moves) + 1) * self._store.stride)
        with contextlib.suppress(OSError):
            for link in self._links:
                with contextlib.closing(link.read(moves, self._store)) as blocks:
                    for index, undamaged in enumerate(blocks):
                        arrivals[index] += undamaged
                        if time.monotonic() > deadline:
                            raise TimeoutError
        return [count == len(self._links) for count in arrivals]

    def close(self) -> None:
        for link in self._links:
            link.close()
