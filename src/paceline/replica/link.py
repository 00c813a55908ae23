"""A replica's socket to its gateway. The replica lives exactly as long as it does."""

import os
import socket
import threading
from queue import SimpleQueue

from paceline.protocol import FRAME_HEADER, Message, ToReplica, decode_to_replica, frame


class GatewayLink:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.inbox: SimpleQueue[ToReplica] = SimpleQueue()
        threading.Thread(target=self._read, name="link", daemon=True).start()

    def send(self, message: Message) -> None:
        try:
            self._connection.sendall(frame(message))
        except OSError:
            os._exit(0)

    def _read(self) -> None:
        try:
            stream = self._connection.makefile("rb")
            while header := stream.read(FRAME_HEADER.size):
                self.inbox.put(decode_to_replica(stream.read(*FRAME_HEADER.unpack(header))))
        finally:
            os._exit(0)  # whatever the main thread is in the middle of
