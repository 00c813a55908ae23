"""Splits an answer into reasoning, content and tool calls as it comes, in linear time."""

import re
from functools import partial

from paceline.chat.calls import CallReader
from paceline.chat.cursor import Cursor, Step
from paceline.chat.markup import Markup, Thinking
from paceline.chat.pieces import Emit, Trimmer

_NEWLINES = re.compile(r"\n*")


class Parser:
    def __init__(self, markup: Markup, emit: Emit) -> None:
        self._markup, self._emit, self._cursor = markup, emit, Cursor()
        self.is_thinking = False
        self.is_done = False  # it has the one call that was asked for
        self._steps = self._read()
        next(self._steps)

    def feed(self, text: str) -> None:
        self._cursor.feed(text)
        next(self._steps, None)

    def end(self) -> None:
        self._cursor.ended = True
        next(self._steps, None)

    def _read(self) -> Step[None]:
        cursor, markup, say = self._cursor, self._markup, partial(self._emit, "content")
        if markup.thinking:
            yield from self._think(markup.thinking)
        if markup.tools:
            yield from CallReader(cursor, markup.tools, markup.is_enforced, self._emit).read()
            self.is_done = not cursor.ended
        else:
            say(cursor.release())
            yield from cursor.until("", say)

    def _think(self, thinking: Thinking) -> Step[None]:
        cursor, thought = self._cursor, Trimmer(partial(self._emit, "reasoning"))
        self.is_thinking = thinking.is_open
        if not (yield from cursor.accept(thinking.opener)) and not thinking.is_open:
            return
        self.is_thinking = True
        yield from cursor.until(thinking.closer, thought.add)
        yield from cursor.accept(thinking.closer)
        self.is_thinking = False
        yield from cursor.run(_NEWLINES)
        cursor.release()
