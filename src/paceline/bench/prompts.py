"""Prompts of a given length: passages of Python's manual, which every installation has."""

import random
from functools import cache
from pydoc_data.topics import topics

from paceline.chat.tokenizer import Tokenizer
from paceline.models.hub import locate_tokenizer

_NUMBER_TOKENS = 8


@cache
def _manual(name: str) -> tuple[Tokenizer, list[int]]:
    tokenizer = Tokenizer(locate_tokenizer(name))
    words = [word for _, page in sorted(topics.items()) for word in page.split()]
    return tokenizer, tokenizer.encode(" ".join(words), False).tolist()


class Prompts:
    """One seed gives the same ones."""

    def __init__(self, tokenizer: str, seed: object) -> None:
        self._tokenizer, self._tokens = _manual(tokenizer)
        self._random = random.Random(str(seed))

    def text(self, tokens: int) -> str:
        """About so many, under a number that keeps them out of any cache."""
        start = self._random.randrange(len(self._tokens) - tokens)
        body = self._tokenizer.decode(self._tokens[start : start + tokens - _NUMBER_TOKENS])
        return f"{self._random.randrange(100_000, 1_000_000)}. {body}"
