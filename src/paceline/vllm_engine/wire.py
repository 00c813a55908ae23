"""What the connector, in vLLM's processes, and the replica's own process tell each other."""

import msgspec

from paceline.protocol import Address, Holding, Image, Message, Name, Peer
from paceline.settings import Network


class Invitation(msgspec.Struct):
    address: Address
    network: Network


class Ticket(msgspec.Struct):
    """It goes with a request."""

    attempt: int
    root: bytes
    images: tuple[Image, ...]  # without their files
    hit: int  # leading blocks that the replica's pool has
    pool: Peer


class Hello(Message):
    """From each of vLLM's processes."""

    is_worker: bool
    holding: Holding | None = None  # of its tray, if its blocks can be shared
    form: str = ""  # all that decides their bytes


class Beat(Message):
    pass


class Saved(Message):
    """A worker's part of these blocks is on its tray, in this order, until it is answered."""

    step: int
    names: list[Name]


class Taken(Message):
    pass


class Missed(Message):
    """A load ended early, so vLLM computes the rest."""

    attempt: int
    blocks: int


type FromConnector = Hello | Beat | Saved | Missed
