"""Rank 0's links to the other ranks of its replica, which are its followers."""

import itertools
import socket
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue

from paceline.channel import Channel
from paceline.protocol import Copied, Copy, Forget, Message, Move, Network, Peer
from paceline.replica.copier import Copier
from paceline.sockets import Listener, set_patience


class Team:
    """Its links are plain sockets with no deadlines, so a replica can idle for ever."""

    def __init__(
        self, followers: int, network: Network, copier: Copier, on_lost: Callable[[], object]
    ) -> None:
        self._size, self._copier, self._on_lost = followers, copier, on_lost
        self._joined: SimpleQueue[Channel] = SimpleQueue()
        self._followers: list[Channel] = []
        self._answers: dict[tuple[Channel, int], Future[list[bool]]] = {}
        self._ids = itertools.count()
        self._listener = Listener(network, self._attend)
        self.address = self._listener.address

    def assemble(self) -> None:
        self._followers = [self._joined.get() for _ in range(self._size)]
        self._listener.close()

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

    def _attend(self, connection: socket.socket) -> None:
        set_patience(connection, 0)
        self._joined.put(follower := Channel(connection, Copied))
        try:
            while True:
                copied = follower.receive()
                self._answers.pop((follower, copied.id)).set_result(copied.whole)
        finally:
            self._on_lost()
