"""Keeps a replica's ranks in step, even when one of them raises."""

from collections.abc import Sequence

from paceline.channel import Channel
from paceline.protocol import Vote


class AbandonedError(Exception):
    """Another rank has given the batch up."""


class Lockstep:
    """Ranks meet before each collective, so none enters one that another will never reach.

    A rank that has raised comes to one more meeting, whichever that is for the others, and objects.
    """

    def __init__(self, rank: int, links: Sequence[Channel]) -> None:
        """Rank 0 has a link to each of the others, and they have one to it."""
        self.rank, self.links = rank, links

    def meet(self, gift: bytes = b"") -> bytes:
        """Return rank 0's gift."""
        verdict = self._exchange(Vote(None, gift))
        if verdict.objection:
            raise AbandonedError(verdict.objection)
        return verdict.gift

    def object(self, reason: str) -> None:
        self._exchange(Vote(reason))

    def _exchange(self, own: Vote) -> Vote:
        if self.rank:
            self.links[0].send(own)
            return self.links[0].receive()
        votes = [own, *(link.receive() for link in self.links)]
        verdict = next((it for it in votes if it.objection), own)
        for link in self.links:
            link.send(verdict)
        return verdict
