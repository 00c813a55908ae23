"""Serves a rank's part of its blocks. Nothing is pinned: generations show what was lost."""

import contextlib
import selectors
import socket
from pathlib import Path

from paceline.channel import Channel
from paceline.kv import wire
from paceline.kv.store import Locate, Store
from paceline.protocol import Holding
from paceline.settings import Network
from paceline.sockets import Listener


class Holder:
    def __init__(self, store: Store, network: Network) -> None:
        self._store = store
        self.locate: Locate = lambda name: None  # only rank 0 knows any names
        self._listener = Listener(network, self._serve)
        self.holding = Holding(self._listener.address, store.part)

    def close(self) -> None:
        """Links that are open go on until their readers close them."""
        self._listener.close()

    def _serve(self, connection: socket.socket) -> None:
        if connection.family == socket.AF_UNIX:
            self._hand_over_memory(connection)
        channel = Channel(connection, wire.Request, wire.MAX_BYTES)
        with selectors.PollSelector() as idle:
            idle.register(connection, selectors.EVENT_READ)
            while idle.select():  # a link may idle for ever
                match channel.receive():
                    case wire.Find(names):
                        channel.send(wire.Found([self.locate(name) for name in names]))
                    case wire.Read() as request:
                        self._send_blocks(connection, request)
                    case wire.AskForNixl():
                        channel.send(port.card if (port := self._store.nixl) else wire.NixlCard())

    def _hand_over_memory(self, connection: socket.socket) -> None:
        blocks, file, gpu_handle = self._store.offer()
        with contextlib.ExitStack() as stack:
            paths = [] if file is None else [Path(f"/proc/self/fd/{file}")]
            read_only = [stack.enter_context(it.open("rb")).fileno() for it in paths]
            socket.send_fds(connection, [wire.OFFER.pack(blocks, gpu_handle)], read_only)

    def _send_blocks(self, connection: socket.socket, request: wire.Read) -> None:
        for move in request.moves:
            data = self._store.read(move.source, move.group, request.part)
            connection.sendall(data.ravel().data, socket.MSG_MORE)
            connection.sendall(wire.checksum(move, data))
