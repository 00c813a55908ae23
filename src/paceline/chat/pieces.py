"""What a parser gives out."""

from collections.abc import Callable
from typing import Literal

# A "call" is a tool's name, and the "arguments" that follow it join to a JSON object.
type Kind = Literal["reasoning", "content", "call", "arguments"]
type Emit = Callable[[Kind, str], None]


class Trimmer:
    """Passes on a text without the white space at its ends."""

    def __init__(self, sink: Callable[[str], None], has_begun: bool = False) -> None:
        self._sink, self._has_begun = sink, has_begun
        self._held: list[str] = []

    def add(self, text: str) -> None:
        text = text if self._has_begun else text.lstrip()
        if body := text.rstrip():
            self.flush()
            self._sink(body)
            self._has_begun = True
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        self._sink("".join(self._held))
        self._held = []
