"""Copies this rank's part of pulled blocks beside its steps, on a thread for each source."""

from concurrent.futures import Future, ThreadPoolExecutor

from paceline.kv.reader import Reader
from paceline.kv.store import Store
from paceline.protocol import Copy, Peer
from paceline.settings import Network


class Copier:
    def __init__(self, store: Store, network: Network) -> None:
        self._store, self._network = store, network
        self._lanes: dict[Peer, tuple[Reader, ThreadPoolExecutor]] = {}

    def start(self, order: Copy) -> Future[list[bool]]:
        """Calls about one source must not overlap."""
        if order.source not in self._lanes:
            reader = Reader(order.source.holdings, self._store, self._network)
            self._lanes[order.source] = reader, ThreadPoolExecutor(1, "copy")
        reader, thread = self._lanes[order.source]
        return thread.submit(reader.copy, order.moves, order.seconds)

    def forget(self, peer: Peer) -> None:
        """Let go of a dead peer's memory."""
        if lane := self._lanes.pop(peer, None):
            reader, thread = lane
            thread.submit(reader.close)
            thread.shutdown(wait=False)
