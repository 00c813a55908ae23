"""A replica's process on this host, and the socket to it."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import BinaryIO

from paceline.protocol import FRAME_HEADER, FromReplica, Message, decode_from_replica, frame


class ReplicaProcess:
    def __init__(self, weights_file: BinaryIO) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            files = theirs.fileno(), weights_file.fileno()
            self._process = subprocess.Popen(
                # -P: a file in the user's folder must not shadow a module.
                [sys.executable, "-P", "-m", "paceline.replica", *map(str, files)],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                process_group=0,  # Ctrl-C is for the gateway, which then ends its replicas
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"},
            )
        self.pid = self._process.pid

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket.dup())

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def messages(self) -> AsyncIterator[FromReplica]:
        """Ends when the process does, or when it is hung up on."""
        try:
            while True:
                (size,) = FRAME_HEADER.unpack(await self._reader.readexactly(FRAME_HEADER.size))
                yield decode_from_replica(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._writer.transport.abort()

    def hang_up(self) -> None:
        """A healthy replica takes this as its cue to exit."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def stop(self, grace_seconds: float = 0) -> int:
        """End the process, and return its exit status. This blocks."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(grace_seconds)
        self._process.kill()
        return self._process.wait()
