"""Streams answers from an OpenAI-compatible server, and times them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from paceline.errors import StartupError, one_line

type Body = dict[str, Any]
_LONGEST_LINE, _QUOTED = 1 << 24, 300


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _BadAnswerError(Exception):
    pass


_FAILURES = (
    aiohttp.ClientError,
    HttpProcessingError,
    TimeoutError,
    msgspec.DecodeError,
    _BadAnswerError,
)
_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass
class Timing:
    """One request, in seconds of `perf_counter`."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the events that carry output
    gaps: list[float] = field(default_factory=list)  # between those of one choice
    choices: int = 1
    ended: float = 0
    text: str = ""
    usage: Usage | None = None
    error: str | None = None

    @property
    def first_token(self) -> float:
        return (self.arrivals[0] if self.arrivals else self.ended) - self.sent


class Client:
    def __init__(self, url: str, key: str | None = None, timeout: float = 900) -> None:
        """`url` ends before `/completions`. `timeout` is the longest silence."""
        self.url, self._timeout = url, timeout
        self.timings: list[Timing] = []
        self.on_end: Callable[[], None] = lambda: None
        self.http = aiohttp.ClientSession(
            # A server may close a kept connection just as it is used again.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            read_bufsize=_LONGEST_LINE,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()

    async def first_model(self) -> str:
        try:
            async with self.http.get(f"{self.url}/models") as reply:
                await _require_success(reply)
                models = msgspec.json.decode(await reply.read(), type=_Models).data
        except _FAILURES as error:
            raise StartupError(f"can't list {self.url}/models: {self._cause(error)}") from error
        if not models:
            raise StartupError(f"{self.url} serves no model")
        return models[0].id

    async def send(self, body: Body) -> Timing:
        """A failure is noted, and not raised."""
        path = "chat/completions" if "messages" in body else "completions"
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        self.timings.append(timing := Timing(time.perf_counter()))
        try:
            async with self.http.post(f"{self.url}/{path}", json=streamed) as reply:
                await _require_success(reply)
                await _follow(reply, timing)
        except _FAILURES as error:
            timing.error = self._cause(error)
        timing.ended = time.perf_counter()
        self.on_end()
        return timing

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer for {self._timeout:g} s"
        if isinstance(error, aiohttp.ClientPayloadError):
            return "the connection was lost in the middle of the answer"
        return "".join(filter(str.isprintable, one_line(error)[:_QUOTED]))


async def _require_success(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        raise _BadAnswerError(f"HTTP {reply.status}: {await reply.text(errors='replace')}")


async def _follow(reply: aiohttp.ClientResponse, timing: Timing) -> None:
    is_finished, latest = False, dict[int, float]()
    async for line in reply.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        event = _decode_event(data)
        if event.error:
            raise _BadAnswerError(f"in the stream: {event.error}")
        timing.usage = event.usage or timing.usage
        for choice in event.choices or []:
            delta = choice.delta or _Delta(choice.text)
            if any(msgspec.structs.astuple(delta)):
                timing.arrivals.append(now := time.perf_counter())
                if choice.index in latest:
                    timing.gaps.append(now - latest[choice.index])
                latest[choice.index] = now
                timing.choices = len(latest)
                timing.text += delta.content or ""
            is_finished |= bool(choice.finish_reason)
    if not is_finished:
        raise _BadAnswerError("the answer was no stream, or ended with no finish_reason")
    if not timing.usage:
        raise _BadAnswerError("the stream had no usage, so its tokens can't be counted")
