"""The gateway's end of its socket to one rank."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from paceline.cluster.launchers.base import Post
from paceline.protocol import FRAME_HEADER, FromReplica, Message, decode_from_replica, frame


class Rank:
    def __init__(self, post: Post) -> None:
        self.post = post
        self.silent_ticks = 0
        self.progress = 0
        self.loaded_bytes = 0

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self.post.connection.dup())

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def messages(self) -> AsyncIterator[FromReplica]:
        """Ends when the process does, or when it is hung up on."""
        try:
            while True:
                (size,) = FRAME_HEADER.unpack(await self._reader.readexactly(FRAME_HEADER.size))
                yield decode_from_replica(await self._reader.readexactly(size))
        except asyncio.IncompleteReadError, OSError:
            pass
        finally:
            self._writer.transport.abort()

    def hang_up(self) -> None:
        """A healthy rank takes this as its cue to exit."""
        with contextlib.suppress(OSError):
            self.post.connection.shutdown(socket.SHUT_RDWR)
