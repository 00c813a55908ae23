"""What both ends of a link between replicas say.

After a handshake the puller sends a count and that many names. Over a Unix socket the holder,
which has handed over its pool's memory, answers with each block's place. Over TCP it answers with
each block: a byte that says whether it follows, its bytes, and a trailer.
"""

import hmac
import secrets
import socket
import struct
from collections.abc import Sequence

from paceline.protocol import Name

COUNT = struct.Struct("<I")
NAME = struct.Struct("<H32s")
POOL = struct.Struct("<qq")  # its blocks, and their stride
PLACE = struct.Struct("<qq")  # a block or -1, and its generation
TRAILER = struct.Struct("<?Q")  # whether the block stayed in place while it was sent; its checksum
MAX_NAMES = 4096  # in one request
PATIENCE_SECONDS = 2  # for the other end to go on with something that it has begun

_GREETING, _NONCE_BYTES, _PROOF_BYTES = b"paceline-kv-1", 16, 32


def prepare(connection: socket.socket) -> None:
    # The system's own time limits keep the socket blocking, so that a block is read in one call.
    connection.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", PATIENCE_SECONDS, 0))
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def shake_hands(connection: socket.socket, secret: bytes, is_holder: bool) -> None:
    """Each end proves that it knows the secret, and neither sends it."""

    def proof(by_holder: bool) -> bytes:
        nonces = ours + theirs if is_holder else theirs + ours
        return hmac.digest(secret, _GREETING + bytes([by_holder]) + nonces, "sha256")

    ours = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(ours)
    theirs = receive(connection, _NONCE_BYTES)
    if not is_holder:
        connection.sendall(proof(False))
    if not hmac.compare_digest(receive(connection, _PROOF_BYTES), proof(not is_holder)):
        raise ConnectionError("the peer does not know the cluster's secret")
    if is_holder:
        connection.sendall(proof(True))


def send_names(connection: socket.socket, names: Sequence[Name]) -> None:
    connection.sendall(COUNT.pack(len(names)) + b"".join(NAME.pack(*name) for name in names))


def receive_names(connection: socket.socket) -> list[Name]:
    (count,) = COUNT.unpack(receive(connection, COUNT.size))
    if not 0 < count <= MAX_NAMES:
        raise ConnectionError(f"a request for {count} blocks")
    return list(NAME.iter_unpack(receive(connection, count * NAME.size)))


def receive(connection: socket.socket, size: int) -> bytes:
    buffer = bytearray(size)
    receive_into(connection, memoryview(buffer))
    return bytes(buffer)


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        count = connection.recv_into(buffer, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionError("the peer closed the link")
        buffer = buffer[count:]
