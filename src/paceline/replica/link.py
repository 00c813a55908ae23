"""A rank's socket to its gateway. The rank lives exactly as long as it does."""

import os
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

from paceline.channel import Channel
from paceline.protocol import HEARTBEAT_SECONDS, Failed, Heartbeat, Message, Notice, ToReplica, Tune


class GatewayLink:
    def __init__(self, connection: socket.socket) -> None:
        self._channel = Channel(connection, ToReplica)
        self.inbox: SimpleQueue[object] = SimpleQueue()
        self.notices: SimpleQueue[Notice] = SimpleQueue()
        self.pulse: Callable[[], Heartbeat] = Heartbeat
        self.on_tune: Callable[[Tune], None] = lambda order: None
        self.before_exit: Callable[[], object] = lambda: None
        for work in (self._read, self._beat):
            threading.Thread(target=work, name="link", daemon=True).start()

    def send(self, message: Message) -> None:
        try:
            self._channel.send(message)
        except OSError:
            self._exit()

    def fail(self, reason: str) -> NoReturn:
        self.send(Failed(reason))
        os._exit(1)

    def _read(self) -> None:
        try:
            while True:
                match message := self._channel.receive():
                    case Notice():
                        self.notices.put(message)
                    case Tune():
                        self.on_tune(message)
                    case _:
                        self.inbox.put(message)
        finally:
            self._exit()

    def _beat(self) -> None:
        """Kernels hold no GIL, so this goes on through the longest step."""
        while True:
            self.send(self.pulse())
            time.sleep(HEARTBEAT_SECONDS)

    def _exit(self) -> NoReturn:
        self.before_exit()
        os._exit(0)  # whatever the other threads are in the middle of
