"""One choice's text, built from a replica's outputs. Streamed and whole answers both use it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.chat.detokenizer import Detokenizer
from paceline.chat.stops import StopFilter
from paceline.chat.tokenizer import Tokenizer
from paceline.protocol import Finish, Logprobs, Output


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


@dataclass
class Delta:
    text: str = ""
    scored: list[ScoredToken] = field(default_factory=list)
    finish: Finish | None = None


class Answer:
    def __init__(self, tokenizer: Tokenizer, options: TextOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._detokenizer = Detokenizer(tokenizer, options.skip_special, options.starts_text)
        self._stops = StopFilter(options.stops, options.keep_stop)
        self._pieces: list[str] = []
        self._scored: list[ScoredToken] = []
        self._length = 0
        self.tokens = 0
        self.finish: Finish | None = None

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
        self._pieces.append(text)
        self._length = len(text)

    def feed(self, output: Output) -> None:
        for index, token in enumerate(output.tokens):
            self.tokens += 1
            if output.logprobs:
                self._scored.append(ScoredToken(token, output.logprobs[index], self._length))
            is_stop_token = output.finish == "stop" and index == len(output.tokens) - 1
            if not is_stop_token or self._options.keep_stop:
                self._add(self._detokenizer.feed(token))
            if self.finish:
                return
        if output.finish:
            self._add(self._detokenizer.flush())
            self._pieces.append(self._stops.flush())
            self.finish = self.finish or output.finish

    def take(self) -> Delta:
        """All that is new since the last call."""
        delta = Delta("".join(self._pieces), self._scored, self.finish)
        self._pieces, self._scored = [], []
        return delta

    def _add(self, text: str) -> None:
        self._length += len(text)
        self._pieces.append(self._stops.feed(text, self.tokens > self._options.min_tokens))
        if self._stops.stopped:
            self.finish = "stop"
