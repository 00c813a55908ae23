"""Turns tokens into text as they come."""

import codecs
from collections.abc import Callable

from paceline.chat.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """A character that is split over tokens comes out with its last byte."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        skip_special: bool,
        starts_text: bool,
        is_needed: Callable[[str], bool] = lambda piece: False,
    ) -> None:
        """A special token that `is_needed` is never skipped."""
        self._tokenizer, self._is_needed = tokenizer, is_needed
        self._skipped = tokenizer.special_tokens if skip_special else frozenset()
        self._drop_space = starts_text and tokenizer.drops_first_space
        self._utf8 = _Utf8Decoder("replace")

    def feed(self, token: int) -> str:
        if token in self._skipped and not self._is_needed(self._tokenizer.piece(token)):
            return ""
        data = self._tokenizer.token_bytes(token)
        if self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
