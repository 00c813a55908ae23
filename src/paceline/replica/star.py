"""Joins rank 0 to each of the other ranks, by sockets that can idle for ever."""

import socket
from queue import SimpleQueue

import msgspec

from paceline.protocol import Address
from paceline.replica.board import Board
from paceline.settings import Network
from paceline.sockets import Listener, connect, set_patience

JOIN_SECONDS = 10


def join_star(board: Board, network: Network, rank: int, ranks: int) -> list[socket.socket]:
    """Rank 0 gets a socket for each of the others, and they get one to it."""
    if rank:
        address = msgspec.msgpack.decode(board.read("leader"), type=Address)
        connections = [connect(address, network, JOIN_SECONDS)]
    else:
        joined: SimpleQueue[socket.socket] = SimpleQueue()
        listener = Listener(network, lambda it: joined.put(it.dup()))
        board.post("leader", msgspec.msgpack.encode(listener.address))
        connections = [joined.get() for _ in range(ranks - 1)]
        listener.close()
    for connection in connections:
        set_patience(connection, 0)
    return connections
