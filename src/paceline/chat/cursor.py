"""Reads a text that arrives in pieces. Each step is a generator, which yields to wait for more.

No step goes back, and none depends on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator

from paceline.chat.markup import words

type Step[Result] = Generator[None, None, Result]
type Sink = Callable[[str], None]

SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+-]*")
_ESCAPED = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})  # models often leave them bare


class MismatchError(Exception):
    """The text is not what it seemed to be."""


class Cursor:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._taken: list[str] = []
        self.ended = False

    def feed(self, piece: str) -> None:
        self._text, self._at = self._text[self._at :] + piece, 0

    def release(self) -> str:
        """All that was read since the last call, apart from what `until` passed on."""
        taken, self._taken = "".join(self._taken), []
        return taken

    def sees(self, word: str) -> Step[bool]:
        while not self._text.startswith(word, self._at):
            if self.ended or not word.startswith(self._text[self._at : self._at + len(word)]):
                return False
            yield
        return True

    def accept(self, marker: str) -> Step[bool]:
        """Read as many of its words as come, and say whether all did."""
        for word in words(marker):
            yield from self.run(SPACE)
            if not (yield from self.sees(word)):
                return False
            self._take(len(word))
        return True

    def expect(self, marker: str) -> Step[None]:
        if not (yield from self.accept(marker)):
            raise MismatchError

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Step[str]:
        """The longest run of some characters, which `sink` gets as they come."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            pieces.append(self._take(match.end() - self._at if match else 0))
            if sink:
                sink(pieces[-1])
            if self.ended or self._at < len(self._text):
                return "".join(pieces)
            yield

    def until(self, marker: str, sink: Sink, keep: bool = False) -> Step[bool]:
        """Pass on all before `marker`, and say whether it came. An empty one never does."""
        while True:
            text = self._text
            stop = found = text.find(marker, self._at) if marker else -1
            if found < 0:
                stop = len(text) if self.ended else self._start_of_partial(marker)
            sink(self._take(stop - self._at, keep))
            if found >= 0 or self.ended:
                return found >= 0
            yield

    def json_value(self, sink: Sink) -> Step[None]:
        """Pass on a string, an object or an array. Only its extent is checked."""
        yield from self.run(SPACE)
        depth = 0
        while True:
            character = yield from self._peek()
            if character not in ('"{[]}' if depth else '"{['):
                raise MismatchError
            sink(self._take(1))
            if character == '"':
                yield from self._rest_of_string(sink)
            depth += (character in "{[") - (character in "]}")
            if not depth:
                return
            yield from self.run(_BETWEEN_STRINGS, sink)

    def _rest_of_string(self, sink: Sink) -> Step[None]:
        while True:
            yield from self.run(_IN_STRING, lambda piece: sink(piece.translate(_ESCAPED)))
            character = yield from self._peek()
            sink(self._take(1))
            if character == '"':
                return
            yield from self._peek()
            sink(self._take(1))

    def _peek(self) -> Step[str]:
        while self._at == len(self._text):
            if self.ended:
                raise MismatchError
            yield
        return self._text[self._at]

    def _start_of_partial(self, marker: str) -> int:
        text = self._text
        start = max(self._at, len(text) - len(marker) + 1)
        while marker and (start := text.find(marker[0], start)) >= 0:
            if marker.startswith(text[start:]):
                return start
            start += 1
        return len(text)

    def _take(self, length: int, keep: bool = True) -> str:
        piece, self._at = self._text[self._at : self._at + length], self._at + length
        if keep and piece:
            self._taken.append(piece)
        return piece
