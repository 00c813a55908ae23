"""A rank other than 0: it runs the steps and copies that rank 0 orders."""

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn

from paceline.channel import Channel
from paceline.engine.stage import Stage
from paceline.protocol import Copied, Copy, Forget, SetAdapter, Step, ToFollower
from paceline.replica.copier import Copier
from paceline.replica.worker import IDLE_SECONDS

type Work = Callable[[], object]


class Follower:
    def __init__(self, leader: socket.socket, stage: Stage, copier: Copier) -> None:
        self._leader, self._stage, self._copier = Channel(leader, ToFollower), stage, copier
        self._work: SimpleQueue[Work | None] = SimpleQueue()  # None when no more will come
        self.leader_gone = threading.Event()
        threading.Thread(target=self._read, name="orders", daemon=True).start()

    def run(self) -> NoReturn:
        while work := self._next_work():
            work()
        raise ConnectionError("rank 0 is gone")

    def _next_work(self) -> Work | None:
        with contextlib.suppress(Empty):
            return self._work.get(timeout=IDLE_SECONDS)
        while self._work.empty() and self._stage.use_idle_moment():
            pass
        return self._work.get()

    def _read(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while True:
                    self._obey(self._leader.receive())
        finally:
            self.leader_gone.set()
            self._work.put(None)

    def _obey(self, order: ToFollower) -> None:
        match order:
            case Step():
                self._stage.expect(order)
                self._work.put(self._stage.run)
            case SetAdapter():
                self._work.put(partial(self._stage.set_adapter, order))
            case Copy():
                self._copier.start(order).add_done_callback(partial(self._answer, order.id))
            case Forget():
                self._copier.forget(order.peer)

    def _answer(self, order: int, copy: Future[list[bool]]) -> None:
        with contextlib.suppress(OSError):  # the reading thread notices
            self._leader.send(Copied(order, copy.result()))
