"""Where a replica's starting ranks find each other. It needs no socket but the gateway's."""

import msgspec

from paceline.protocol import Notice
from paceline.replica.link import GatewayLink


class Board:
    """Waits have no deadline: if a rank dies or freezes, the gateway ends them all."""

    def __init__(self, link: GatewayLink, rank: int, ranks: int) -> None:
        self._link, self._rank, self._ranks = link, rank, ranks
        self._posted: dict[str, bytes] = {}

    def post(self, key: str, value: bytes) -> None:
        self._link.send(Notice(key, value))

    def read(self, key: str) -> bytes:
        while key not in self._posted:
            notice = self._link.notices.get()
            self._posted[notice.key] = notice.value
        return self._posted[key]

    def gather[Value](self, topic: str, value: Value) -> list[Value]:
        """Every rank's value, once all have given theirs."""
        self.post(f"{topic} {self._rank}", msgspec.msgpack.encode(value))
        return [
            msgspec.msgpack.decode(self.read(f"{topic} {rank}"), type=type(value))
            for rank in range(self._ranks)
        ]
