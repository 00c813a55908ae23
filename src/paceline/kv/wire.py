"""What a holder of blocks is asked, and what it answers."""

import struct
from typing import TypeAlias

from xxhash import xxh3_64_intdigest

from paceline.kv.store import Bytes
from paceline.protocol import Message, Move, Name, Part, Place

MAX_BLOCKS = 4096  # in one request
MAX_BYTES = 1 << 20  # of a request
COUNT = struct.Struct("<Q")  # of blocks; over a Unix socket it comes first, with their memory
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


Request: TypeAlias = Find | Read


def checksum(move: Move, data: Bytes) -> bytes:
    return CHECKSUM.pack(xxh3_64_intdigest(data.data, seed=move.source))
