"""A rank other than 0: it runs the steps and copies that rank 0 orders."""

import contextlib
import socket
import threading
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn

from paceline.channel import Channel
from paceline.engine.stage import Stage
from paceline.protocol import Copied, Copy, Forget, Step, ToFollower
from paceline.replica.copier import Copier
from paceline.replica.worker import IDLE_SECONDS
from paceline.sockets import set_patience


class Follower:
    def __init__(self, leader: socket.socket, stage: Stage, copier: Copier) -> None:
        set_patience(leader, 0)
        self._leader, self._stage, self._copier = Channel(leader, ToFollower), stage, copier
        self._steps: SimpleQueue[bool] = SimpleQueue()  # False when no more will come
        self.leader_gone = threading.Event()
        threading.Thread(target=self._read, name="orders", daemon=True).start()

    def run(self) -> NoReturn:
        while self._next_step():
            self._stage.run()
        raise ConnectionError("rank 0 is gone")

    def _next_step(self) -> bool:
        with contextlib.suppress(Empty):
            return self._steps.get(timeout=IDLE_SECONDS)
        while self._steps.empty() and self._stage.use_idle_moment():
            pass
        return self._steps.get()

    def _read(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while True:
                    self._obey(self._leader.receive())
        finally:
            self.leader_gone.set()
            self._steps.put(False)

    def _obey(self, order: ToFollower) -> None:
        match order:
            case Step():
                self._stage.expect(order)
                self._steps.put(True)
            case Copy():
                self._copier.start(order).add_done_callback(partial(self._answer, order.id))
            case Forget():
                self._copier.forget(order.peer)

    def _answer(self, order: int, copy: Future[list[bool]]) -> None:
        with contextlib.suppress(OSError):  # the reading thread notices
            self._leader.send(Copied(order, copy.result()))
