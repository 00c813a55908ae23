"""Rank 0's links to the other ranks of its replica, which are its followers."""

import itertools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from paceline.channel import Channel
from paceline.protocol import Copied, Copy, Forget, Message, Move, Peer
from paceline.replica.copier import Copier


class Team:
    def __init__(
        self, followers: list[socket.socket], copier: Copier, on_lost: Callable[[], object]
    ) -> None:
        self._copier, self._on_lost = copier, on_lost
        self._followers = [Channel(it, Copied) for it in followers]
        self._answers: dict[tuple[Channel, int], Future[list[bool]]] = {}
        self._ids = itertools.count()
        for follower in self._followers:
            threading.Thread(target=self._attend, args=[follower], daemon=True).start()

    def tell(self, message: Message) -> None:
        for follower in self._followers:
            follower.send(message)

    def copy(self, source: Peer, moves: list[Move], seconds: float) -> list[bool]:
        """Which blocks every rank has its part of. It returns once none will write any more."""
        order = Copy(next(self._ids), source, moves, seconds)
        answers = {(follower, order.id): Future[list[bool]]() for follower in self._followers}
        self._answers.update(answers)
        self.tell(order)
        copies, _ = wait([self._copier.start(order), *answers.values()])
        results = [it.result() for it in copies]
        return [all(parts) for parts in zip(*results, strict=True)]

    def forget(self, peer: Peer) -> None:
        self.tell(Forget(peer))
        self._copier.forget(peer)

    def _attend(self, follower: Channel) -> None:
        try:
            while True:
                copied = follower.receive()
                self._answers.pop((follower, copied.id)).set_result(copied.whole)
        finally:
            self._on_lost()
