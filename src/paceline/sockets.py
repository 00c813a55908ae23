"""Connections between the cluster's processes, which begin by proving its secret."""

import contextlib
import hmac
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from paceline.protocol import Address
from paceline.settings import Network

PATIENCE_SECONDS = 2  # for the other end to go on with something that it has begun
_UNREACHABLE_SECONDS = 20  # after which a host that acknowledges nothing is given up
_MAX_STRANGERS = 64  # connections that have not proved the secret yet
_GREETING, _NONCE_BYTES, _PROOF_BYTES = b"paceline-2", 16, 32


class Listener:
    def __init__(self, network: Network, serve: Callable[[socket.socket], None]) -> None:
        """`serve` gets each connection that has proved the secret, on a thread of its own."""
        self._secret, self._serve = network.secret, serve
        self._strangers = threading.Semaphore(_MAX_STRANGERS)
        self._sockets: list[socket.socket] = []
        port = name = None
        if network.tcp:
            _, port, *_ = self._listen((network.host, 0), _family(network.host))
        if network.unix:
            name = f"\0paceline-{secrets.token_hex(8)}"  # abstract, so it leaves no file
            self._listen(name, socket.AF_UNIX)
        self.address = Address(network.host, port, name)

    def close(self) -> None:
        for listening in self._sockets:
            listening.shutdown(socket.SHUT_RDWR)  # which wakes its thread
            listening.close()

    def _listen(self, address: str | tuple[str, int], family: socket.AddressFamily) -> Any:
        self._sockets.append(listening := socket.create_server(address, family=family))
        threading.Thread(target=self._accept, args=[listening], name="accept", daemon=True).start()
        return listening.getsockname()

    def _accept(self, listening: socket.socket) -> None:
        while listening.fileno() >= 0:
            try:
                connection, _ = listening.accept()
            except OSError:  # closed, or out of files for now
                time.sleep(0.1)
                continue
            if self._strangers.acquire(blocking=False):
                threading.Thread(target=self._greet, args=[connection], daemon=True).start()
            else:
                connection.close()

    def _greet(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                _prepare(connection, PATIENCE_SECONDS)
                _shake_hands(connection, self._secret, is_listener=True)
            finally:
                self._strangers.release()
            self._serve(connection)


def connect(address: Address, network: Network, seconds: int = PATIENCE_SECONDS) -> socket.socket:
    """Each later read or write may take `seconds` too."""
    unix = address.unix if address.host == network.host else None
    connection = socket.socket(socket.AF_UNIX if unix else _family(address.host))
    try:
        _prepare(connection, seconds)
        connection.connect(unix or (address.host, address.port))
        _shake_hands(connection, network.secret, is_listener=False)
    except OSError:
        connection.close()
        raise
    return connection


def set_patience(connection: socket.socket, seconds: int) -> None:
    """0 is for ever. Python's own time limits would read a large buffer in many calls."""
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def receive(connection: socket.socket, size: int) -> bytearray:
    buffer = bytearray(size)
    receive_into(connection, memoryview(buffer))
    return buffer


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        count = connection.recv_into(buffer, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionError("the other end closed the link")
        buffer = buffer[count:]


def interface_of(host: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, own in interfaces if any(it.address == host for it in own))


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _prepare(connection: socket.socket, seconds: int) -> None:
    connection.setblocking(True)
    set_patience(connection, seconds)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {
            socket.TCP_NODELAY: 1,
            socket.TCP_KEEPIDLE: _UNREACHABLE_SECONDS // 2,
            socket.TCP_KEEPINTVL: 1,
            socket.TCP_USER_TIMEOUT: 1000 * _UNREACHABLE_SECONDS,
        }.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _shake_hands(connection: socket.socket, secret: bytes, is_listener: bool) -> None:
    """Each end proves that it knows the secret, and neither sends it."""

    def proof(by_listener: bool) -> bytes:
        nonces = ours + theirs if is_listener else theirs + ours
        return hmac.digest(secret, _GREETING + bytes([by_listener]) + nonces, "sha256")

    ours = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(ours)
    theirs = bytes(receive(connection, _NONCE_BYTES))
    if not is_listener:
        connection.sendall(proof(False))
    if not hmac.compare_digest(receive(connection, _PROOF_BYTES), proof(not is_listener)):
        raise ConnectionError("the other end does not know the cluster's secret")
    if is_listener:
        connection.sendall(proof(True))
