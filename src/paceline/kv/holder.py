"""Serves this replica's blocks to its peers. Nothing is pinned: generations show what was lost."""

import contextlib
import secrets
import selectors
import socket
import threading
import time
from pathlib import Path

from paceline.kv import wire
from paceline.kv.store import BlockStore, Locate, checksum
from paceline.protocol import Address, Name, Transport

_MAX_STRANGERS = 64  # connections that have not proved the secret yet


class Holder:
    def __init__(self, store: BlockStore, locate: Locate, secret: bytes, transport: Transport):
        self._store, self._locate, self._secret = store, locate, secret
        self._strangers = threading.Semaphore(_MAX_STRANGERS)
        self.address: Address
        if transport == "tcp":
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.address = self._listener.getsockname()
        else:
            self.address = f"\0paceline-{secrets.token_hex(8)}"  # abstract, so it leaves no file
            self._listener = socket.create_server(self.address, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, name="holder", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # out of files, for now
                time.sleep(0.1)
                continue
            if self._strangers.acquire(blocking=False):
                threading.Thread(
                    target=self._serve, args=[connection], name="peer", daemon=True
                ).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError), selectors.PollSelector() as idle:
            try:
                wire.prepare(connection)
                wire.shake_hands(connection, self._secret, is_holder=True)
            finally:
                self._strangers.release()
            if shares_memory := connection.family == socket.AF_UNIX:
                self._hand_over_memory(connection)
            idle.register(connection, selectors.EVENT_READ)
            while idle.select():  # a link may idle for ever
                names = wire.receive_names(connection)
                if shares_memory:
                    places = (self._locate(name) or (-1, 0) for name in names)
                    connection.sendall(b"".join(wire.PLACE.pack(*place) for place in places))
                else:
                    for name in names:
                        self._send_block(connection, name)

    def _hand_over_memory(self, connection: socket.socket) -> None:
        store = self._store
        with Path(f"/proc/self/fd/{store.memory.file.fileno()}").open("rb") as read_only:
            pool = wire.POOL.pack(store.blocks, store.stride)
            socket.send_fds(connection, [pool], [read_only.fileno()])

    def _send_block(self, connection: socket.socket, name: Name) -> None:
        if not (place := self._locate(name)):
            return connection.sendall(b"\0")
        block, generation = place
        data = self._store.view(block)
        connection.sendall(b"\1", socket.MSG_MORE)
        connection.sendall(data.data, socket.MSG_MORE)
        total = checksum(name, data)
        connection.sendall(wire.TRAILER.pack(self._store.generations[block] == generation, total))
