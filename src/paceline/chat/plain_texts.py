"""Turns texts to embed or rerank into tokens, as sentence-transformers does."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from paceline.chat.tokenizer import Tokenizer
from paceline.errors import StartupError, explained
from paceline.models.pooling import Pooling

_CHARACTERS_A_TOKEN = 8  # a first guess at how much of a text it takes to fill a limit
_TRIALS = ("Trial 1", "Trial 2"), ("Other x", "Other y")


class Encoded(NamedTuple):
    tokens: list[int]
    second_text: int | None  # where tokens of the second type begin
    was_cut: bool


class Beginning(NamedTuple):
    """As much of a text as can matter."""

    text: str
    tokens: list[int]


class PlainTexts:
    def __init__(self, tokenizer: Tokenizer, pooling: Pooling) -> None:
        self._tokenizer, self._pooling = tokenizer, pooling
        self._roles = ["query", "document"] if pooling.task == "rerank" else ["user"]
        self._frame = tokenizer.frame(len(self._roles))
        self._ending = self._frame.gaps[-1]  # that a cut leaves in place
        self._is_templated = self._template_fits()
        if self._is_templated:
            pairs = zip(*(self._through_template(it)[::-1] for it in _TRIALS), strict=False)
            self._ending = [it for it, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
        self.least = max(self._frame.size, len(self._ending)) + len(self._roles)

    def begin(self, text: str, limit: int, is_first: bool) -> Beginning:
        """A long one is tokenized only until it is surely too long."""
        text = text.lower() if self._pooling.lowercases else text
        text = self._pooling.prefix + text if is_first and not self._is_templated else text
        length = 2 * limit * _CHARACTERS_A_TOKEN
        while len(
            tokens := self._tokenizer.encode(text[:length], False)
        ) < 2 * limit and length < len(text):
            length *= 4
        return Beginning(text[:length], tokens[: 2 * limit].tolist())

    def encode(self, texts: Sequence[Beginning], limit: int) -> Encoded:
        if self._is_templated:
            return self.cut(self._through_template([it.text for it in texts]), limit)
        was_cut = self._frame.size + sum(len(it.tokens) for it in texts) > limit
        return Encoded(*self._frame.around([it.tokens for it in texts], limit), was_cut)

    def cut(self, tokens: list[int], limit: int) -> Encoded:
        if len(tokens) <= limit:
            return Encoded(tokens, None, False)
        ending = self._ending if tokens[len(tokens) - len(self._ending) :] == self._ending else []
        return Encoded(tokens[: limit - len(ending)] + ending, None, True)

    def _template_fits(self) -> bool:
        if self._pooling.template == "unused":
            return False
        try:
            with explained("the model's chat template can't be used"):
                prompt = self._render(_TRIALS[0])
                if not all(it in prompt for it in _TRIALS[0][: len(self._roles)]):
                    raise StartupError(f"it does not show the roles {' and '.join(self._roles)}")
        except StartupError:
            if self._pooling.template != "if it fits":
                raise
            return False
        return True

    def _through_template(self, texts: Sequence[str]) -> list[int]:
        return self._tokenizer.encode(self._render(texts), False).tolist()

    def _render(self, texts: Sequence[str]) -> str:
        prefix, is_flat = self._pooling.prefix, self._pooling.template != "structured"
        turns = [("system", prefix)] * bool(prefix) + list(zip(self._roles, texts, strict=False))
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        return self._tokenizer.library.apply_chat_template(messages, tokenize=False)
