"""Typed messages over a blocking socket."""

import socket
import threading
from typing import Any

import msgspec

from paceline.protocol import FRAME_HEADER, Message, frame
from paceline.sockets import receive


class Channel:
    """Any thread may send, and one may receive. Whatever goes wrong is an OSError."""

    def __init__(self, connection: socket.socket, incoming: Any, limit: int = 1 << 32) -> None:
        """`incoming` is the type of what arrives, and `limit` its size in bytes."""
        self.connection, self._limit, self._sending = connection, limit, threading.Lock()
        self._decode = msgspec.msgpack.Decoder(incoming).decode

    def send(self, message: Message) -> None:
        with self._sending:
            self.connection.sendall(frame(message))

    def receive(self) -> Any:
        (size,) = FRAME_HEADER.unpack(receive(self.connection, FRAME_HEADER.size))
        if size > self._limit:
            raise ConnectionError(f"a message of {size} bytes")
        try:
            return self._decode(receive(self.connection, size))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ConnectionError(f"a malformed message: {error}") from error
