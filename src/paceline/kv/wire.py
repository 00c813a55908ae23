"""What a holder of blocks is asked, and what it answers."""

import struct

from xxhash import xxh3_64_intdigest

from paceline.kv.store import Bytes
from paceline.protocol import Message, Move, Name, Part, Place

MAX_BLOCKS = 4096  # in one request
MAX_BYTES = 1 << 20  # of a request
# Over a Unix socket it comes first, with any file: the number of blocks, and any GPU handle.
OFFER = struct.Struct("<Q128p")
CHECKSUM = struct.Struct("<Q")


class Find(Message):
    """For a replica's rank 0. The places hold for all of its ranks."""

    names: list[Name]


class Found(Message):
    places: list[Place | None]


class Read(Message):
    """The answer is that part of each source block, and a checksum after each."""

    part: Part
    moves: list[Move]


class AskForNixl(Message):
    pass


class NixlCard(Message):
    """Its metadata is empty if the holder has no NIXL."""

    metadata: bytes = b""
    address: int = 0
    gpu: int | None = None


type Request = Find | Read | AskForNixl
type Answer = Found | NixlCard


def checksum(move: Move, data: Bytes) -> bytes:
    return CHECKSUM.pack(xxh3_64_intdigest(data.data, seed=move.source))
