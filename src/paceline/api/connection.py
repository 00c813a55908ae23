"""One client's connection: uvicorn's fast protocol, with what that leaves out."""

import re
from collections import deque
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 64 << 10
_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._head_bytes = 0  # since the last whole head, or piece of a body
        self._is_in_head, self._open_line = True, b""
        self._unanswered: deque[RequestResponseCycle] = deque()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_in_head:
            data = self._without_upgrade(self._open_line + data)
        # The parser would gather a URL, headers or trailers without end.
        while data and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes == MAX_HEAD_BYTES:
                self.send_400_response(f"the URL and headers are over {MAX_HEAD_BYTES >> 10} KiB")

    def _without_upgrade(self, data: bytes) -> bytes:
        """Java and `curl --http2` offer one, and the parser would then drop the body."""
        head, end, rest = data.partition(b"\r\n\r\n")
        self._open_line = b""
        if not end and self._head_bytes + len(head) < MAX_HEAD_BYTES and b"\r" in head:
            last = head.rindex(b"\r\n" if b"\r\n" in head else b"\r")
            head, self._open_line = head[:last], head[last:]
        return _UPGRADE.sub(b"", head) + end + rest

    def on_headers_complete(self) -> None:
        self._head_bytes, self._is_in_head = 0, False
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_head = True
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # of pipelined requests, uvicorn tells only the last
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
