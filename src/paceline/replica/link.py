"""A replica's socket to its gateway. The replica lives exactly as long as it does."""

import os
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

from paceline.protocol import (
    FRAME_HEADER,
    HEARTBEAT_SECONDS,
    Heartbeat,
    Message,
    decode_to_replica,
    frame,
)


class GatewayLink:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self.inbox: SimpleQueue[object] = SimpleQueue()
        self.before_exit: Callable[[], None] = lambda: None
        for work in (self._read, self._beat):
            threading.Thread(target=work, name="link", daemon=True).start()

    def send(self, message: Message) -> None:
        try:
            with self._sending:
                self._connection.sendall(frame(message))
        except OSError:
            self._exit()

    def _read(self) -> None:
        try:
            stream = self._connection.makefile("rb")
            while header := stream.read(FRAME_HEADER.size):
                self.inbox.put(decode_to_replica(stream.read(*FRAME_HEADER.unpack(header))))
        finally:
            self._exit()

    def _beat(self) -> None:
        """Kernels hold no GIL, so this goes on through the longest step."""
        while True:
            self.send(Heartbeat())
            time.sleep(HEARTBEAT_SECONDS)

    def _exit(self) -> NoReturn:
        self.before_exit()
        os._exit(0)  # whatever the other threads are in the middle of
