"""What an answer may hold besides its text. The parser reads it, and a grammar enforces it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from paceline.chat.tool_formats import Json, ToolFormat

_WORD = re.compile(r"<[^<>\s]*>?|\[[A-Z_/]+\]|[^<\[\s]+|\[")


class Thinking(NamedTuple):
    opener: str
    closer: str
    is_open: bool  # the prompt has opened the block


@dataclass(frozen=True)
class ToolUse:
    form: ToolFormat
    schemas: dict[str, Json]  # of the arguments, by the name of each tool that may be called
    required: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # the tools whose calls a grammar holds to their schemas
    instead_of_text: bool = False  # calls can't follow any


@dataclass(frozen=True)
class Markup:
    thinking: Thinking | None = None
    tools: ToolUse | None = None
    is_enforced: bool = False  # so a call that has begun will be well-formed

    def spells(self, piece: str) -> bool:
        """Whether a special token is a part of it."""
        texts = [*self.thinking[:2]] if self.thinking else []
        if self.tools:
            form = self.tools.form
            texts += [form.lead, form.joint, form.tail, form.middle or "", form.id_marker]
            texts += form.pair or []
        return any(piece in text for text in texts)


def words(text: str) -> list[str]:
    """The parts of a marker, between which models put white space as they please."""
    return _WORD.findall(text)
