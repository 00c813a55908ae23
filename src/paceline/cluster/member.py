"""A running replica, and the work that it has been given."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from paceline.cluster.record import Record, TokenChain
from paceline.protocol import Message, Peer
from paceline.settings import LOOPBACK, Role

_attempt_ids = itertools.count()


@dataclass(eq=False)
class Member:
    """One incarnation. A restarted replica is a new member, so nothing of the old one sticks."""

    peer: Peer
    role: Role
    tokens_per_second: float
    blocks: int  # in its pool
    send: Callable[[Message], None]
    host: str = LOOPBACK
    attempts: dict[int, Attempt] = field(default_factory=dict)
    queued_tokens: int = 0  # of prompts, still to be computed here
    promised_blocks: int = 0  # a guess at what its answers need
    trial: int | None = None  # the attempt that it is working on alone
    is_leaving: bool = False  # it takes no new work, but its blocks can still be pulled


@dataclass(eq=False)
class Attempt:
    """A record on one member. It is submitted once the blocks before `point` are computed."""

    record: Record
    member: Member
    chain: TokenChain
    length: int  # of the chain's tokens that it covers
    point: int  # in blocks
    ready: int  # the leading blocks that are known to be computed
    prefill_only: bool
    id: int = field(default_factory=lambda: next(_attempt_ids))
    fetched: int = 0  # the leading blocks that its member has been told about
    queued_tokens: int = 0
    promised_blocks: int = 0
    claims: list[bytes] = field(default_factory=list)
    sources: set[Member] = field(default_factory=set)  # that it pulls from
    deadline: float = 0.0  # for the next block that it waits for
    submitted: bool = False
    answered: bool = False
    skipped_tokens: int = 0  # that its member found computed

    def set_queued(self, tokens: int) -> None:
        self.member.queued_tokens += tokens - self.queued_tokens
        self.queued_tokens = tokens

    def set_promised(self, blocks: int) -> None:
        self.member.promised_blocks += blocks - self.promised_blocks
        self.promised_blocks = blocks
