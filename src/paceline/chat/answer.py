"""One choice's text, built from a replica's outputs. Streamed and whole answers both use it."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paceline.chat.detokenizer import Detokenizer
from paceline.chat.markup import Markup
from paceline.chat.parser import Parser
from paceline.chat.pieces import Kind
from paceline.chat.stops import StopFilter
from paceline.chat.tokenizer import Tokenizer
from paceline.protocol import Logprobs, Output

type Ending = Literal["stop", "length", "tool_calls"]
type PartKind = Literal["reasoning", "content", "call"]


class ScoredToken(NamedTuple):
    token: int
    logprobs: Logprobs | None  # a prompt's first token has none
    offset: int  # in the choice's text


@dataclass(frozen=True)
class TextOptions:
    stops: list[str] = field(default_factory=list)
    keep_stop: bool = False
    skip_special: bool = True
    min_tokens: int = 0
    starts_text: bool = False  # as a chat's answer does, unlike the continuation of a prompt
    end_tokens: Collection[int] = ()
    markup: Markup = field(default_factory=Markup)


@dataclass
class Part:
    """Some reasoning, some content, or some of a call's arguments."""

    kind: PartKind
    pieces: list[str] = field(default_factory=list)
    index: int = 0  # among its choice's calls
    id: str | None = None  # these two come with a call's first part
    name: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class Delta:
    parts: list[Part]
    scored: list[ScoredToken]
    finish: Ending | None
    stop: str | None  # the stop string that ended it

    def joined(self, kind: str) -> str:
        return "".join([part.text for part in self.parts if part.kind == kind])


class Answer:
    def __init__(self, tokenizer: Tokenizer, options: TextOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._detokenizer = Detokenizer(
            tokenizer, options.skip_special, options.starts_text, options.markup.spells
        )
        self._stops = StopFilter(options.stops, options.keep_stop)
        self._parts: list[Part] = []
        self._scored: list[ScoredToken] = []
        self._length = self._calls = 0
        self.tokens = self.reasoning_tokens = 0
        self.finish: Ending | None = None
        self._parser = Parser(options.markup, self._emit)

    def echo(self, text: str, tokens: list[int], logprobs: list[Logprobs] | None) -> None:
        """Begin with the prompt."""
        if logprobs is not None:
            detokenizer, offset = Detokenizer(self._tokenizer, False, True), 0
            for token, scores in zip(tokens, [None, *logprobs], strict=True):
                self._scored.append(ScoredToken(token, scores, offset))
                piece = detokenizer.feed(token)
                # A token that the tokenizer added, such as BOS, is not in the text.
                if token not in self._tokenizer.special_tokens or text.startswith(piece, offset):
                    offset += len(piece)
        self._emit("content", text)
        self._length = len(text)

    def feed(self, output: Output) -> None:
        for index, token in enumerate(output.tokens):
            self.tokens += 1
            if output.logprobs:
                self._scored.append(ScoredToken(token, output.logprobs[index], self._length))
            is_stop_token = output.finish == "stop" and index == len(output.tokens) - 1
            was_thinking = self._parser.is_thinking
            if not is_stop_token or self._options.keep_stop:
                self._add(self._spell(token))
            if was_thinking or self._parser.is_thinking:
                self.reasoning_tokens = self.tokens
            if self._stops.stop or self._parser.is_done:
                return self._end("stop")
        if output.finish:
            self._add(self._detokenizer.flush())
            self._parser.feed(self._stops.flush())
            self._end("stop" if self._stops.stop else output.finish)

    def take(self) -> Delta:
        """All that is new since the last call."""
        delta = Delta(self._parts, self._scored, self.finish, self._stops.stop)
        self._parts, self._scored = [], []
        return delta

    def _spell(self, token: int) -> str:
        markup = self._options.markup
        # Under a grammar, a model that would end the answer in mid-thought ends only the thought.
        if markup.is_enforced and self._parser.is_thinking and token in self._options.end_tokens:
            return markup.thinking.closer if markup.thinking else ""
        return self._detokenizer.feed(token)

    def _add(self, text: str) -> None:
        self._length += len(text)
        self._parser.feed(self._stops.feed(text, self.tokens > self._options.min_tokens))

    def _end(self, finish: Ending) -> None:
        self._parser.end()
        has_called = self._calls and finish == "stop" and not self._stops.stop
        self.finish = "tool_calls" if has_called else finish

    def _emit(self, kind: Kind, text: str) -> None:
        if kind == "call":
            self._parts.append(Part(kind, [], self._calls, f"call_{secrets.token_hex(12)}", text))
            self._calls += 1
        elif text:
            part_kind: PartKind = "call" if kind == "arguments" else kind
            if not self._parts or self._parts[-1].kind != part_kind:
                self._parts.append(Part(part_kind, [], self._calls - 1))
            self._parts[-1].pieces.append(text)
