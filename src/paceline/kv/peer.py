"""Reads another replica's blocks: one copy out of its memory, or straight from a TCP socket."""

import os
import socket
from collections.abc import Iterator, Sequence

import numpy as np

from paceline.kv import wire
from paceline.kv.store import BlockStore, Bytes, checksum
from paceline.protocol import Address, Name


class PeerSource:
    """The link opens on first use, and again after any failure. It is for one thread."""

    def __init__(self, address: Address, secret: bytes) -> None:
        self._address, self._secret = address, secret
        self._connection: socket.socket | None = None
        self._theirs: BlockStore | None = None

    def read(self, names: Sequence[Name], destinations: Sequence[Bytes]) -> Iterator[bool]:
        try:
            connection = self._connection or self._connect()
            for start in range(0, len(names), wire.MAX_NAMES):
                part = slice(start, start + wire.MAX_NAMES)
                wire.send_names(connection, names[part])
                if self._theirs:
                    yield from _copy(connection, self._theirs, destinations[part])
                else:
                    yield from _receive(connection, names[part], destinations[part])
        except BaseException:  # a reader that gives up also leaves the link in mid-answer
            self.close()
            raise

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        if self._theirs:
            self._theirs.memory.file.close()
        self._connection = self._theirs = None

    def _connect(self) -> socket.socket:
        is_local = isinstance(self._address, str)
        self._connection = connection = socket.socket(
            socket.AF_UNIX if is_local else socket.AF_INET
        )
        wire.prepare(connection)
        connection.connect(self._address)
        wire.shake_hands(connection, self._secret, is_holder=False)
        if is_local:
            pool, files, _, _ = socket.recv_fds(connection, wire.POOL.size, 1)
            if not files:
                raise ConnectionError("the peer did not hand over its memory")
            self._theirs = BlockStore(os.fdopen(files[0], "rb"), *wire.POOL.unpack(pool))
        return connection


def _copy(
    connection: socket.socket, theirs: BlockStore, destinations: Sequence[Bytes]
) -> Iterator[bool]:
    places = wire.PLACE.iter_unpack(wire.receive(connection, len(destinations) * wire.PLACE.size))
    for (block, generation), destination in zip(places, destinations, strict=True):
        if block >= 0:
            np.copyto(destination, theirs.view(block))
        yield block >= 0 and theirs.generations[block] == generation


def _receive(
    connection: socket.socket, names: Sequence[Name], destinations: Sequence[Bytes]
) -> Iterator[bool]:
    for name, destination in zip(names, destinations, strict=True):
        if wire.receive(connection, 1) == b"\0":
            yield False
            continue
        wire.receive_into(connection, destination.data)
        stayed, total = wire.TRAILER.unpack(wire.receive(connection, wire.TRAILER.size))
        yield stayed and total == checksum(name, destination)
