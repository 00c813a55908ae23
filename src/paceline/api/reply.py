"""Sends a job's answer, whole or as server-sent events, and ends the job if its client leaves."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline.api.errors import hung_up
from paceline.api.job import BaseJob
from paceline.api.journal import track
from paceline.chat.tool_formats import Json
from paceline.errors import RequestError

KEEP_ALIVE_SECONDS = 5.0
# JSON allows these as they are, but some clients split a stream's lines at them.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}

_encode = msgspec.json.Encoder().encode


class Format[Part](Protocol):
    """How a protocol spells an answer."""

    names_events: bool  # each by its "type". If not, a stream ends with [DONE]

    def whole(self, choices: list[tuple[int, Part]]) -> object: ...

    def opening(self) -> Iterable[Json]: ...

    def chunks(self, index: int, part: Part, /) -> Iterable[Json]: ...

    def closing(self) -> Iterable[Json]: ...

    def failure(self, error: RequestError) -> Json: ...


class Reply[Part](Response):
    def __init__(self, job: BaseJob[Part], form: Format[Part], stream: bool) -> None:
        super().__init__()
        self._job, self._form, self._stream = job, form, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def abort(_: object) -> None:
            self._job.abort(hung_up())

        self._job.start()
        track(scope, self._job.model_name, self._job.records)
        # The body has been read, so the only message left to come is the disconnection.
        hang_up = asyncio.ensure_future(receive())
        hang_up.add_done_callback(abort)
        try:
            await (
                self._send_events(send) if self._stream else self._send_whole(scope, receive, send)
            )
        finally:
            hang_up.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        while not job.ended:
            await job.news.wait()
            job.news.clear()
        choices = sorted(job.take(), key=lambda choice: choice[0])
        response = await self._spell(choices, lambda: json_response(self._form.whole(choices)))
        response.headers.update(self._replica_header())
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        job, form, loop = self._job, self._form, asyncio.get_running_loop()
        sent = loop.time()
        if not job.records[0].replica:  # it waits for a restart, or for room
            await self._await_news(sent)
        headers = self._replica_header() | {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        has_opened = ended = False
        while not ended:
            await self._await_news(sent)
            ended, body = job.ended, b""
            try:
                choices = job.take()
                # The opening waits for the first token, since clients time that by the first event.
                if choices and not has_opened:
                    body, has_opened = self._events(form.opening()), True
                body += await self._spell(choices, partial(self._chunks, choices))
                body += self._events(form.closing()) if ended else b""
            except RequestError as error:
                body = self._events([*(() if has_opened else form.opening()), form.failure(error)])
            if ended and not form.names_events:
                body += b"data: [DONE]\n\n"
            if not body:
                if loop.time() - sent < KEEP_ALIVE_SECONDS / 2:
                    continue
                body = b": keep-alive\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": not ended})
            sent = loop.time()

    async def _spell[Spelled](
        self, parts: list[tuple[int, Part]], spell: Callable[[], Spelled]
    ) -> Spelled:
        return await asyncio.to_thread(spell) if self._job.is_slow_to_spell(parts) else spell()

    def _chunks(self, choices: list[tuple[int, Part]]) -> bytes:
        return self._events(it for choice in choices for it in self._form.chunks(*choice))

    def _events(self, chunks: Iterable[Json]) -> bytes:
        if self._form.names_events:
            lines = [
                b"event: %b\ndata: %b\n\n" % (it["type"].encode(), _encode(it)) for it in chunks
            ]
        else:
            lines = [b"data: %b\n\n" % _encode(chunk) for chunk in chunks]
        events = b"".join(lines)
        if not events.isascii():
            for character, escaped in _LINE_BREAKS.items():
                events = events.replace(character, escaped)
        return events

    async def _await_news(self, last_sent: float) -> None:
        """Or until a keep-alive is due."""
        news = self._job.news
        timer = asyncio.get_running_loop().call_at(last_sent + KEEP_ALIVE_SECONDS, news.set)
        await news.wait()
        timer.cancel()

    def _replica_header(self) -> dict[str, str]:
        replica = self._job.records[0].replica
        return {"x-paceline-replica": replica} if replica else {}


def json_response(content: object) -> Response:
    return Response(_encode(content), media_type="application/json")
