"""Turns an embedding or reranking request's texts into tokens, as sentence-transformers would."""

from collections.abc import Sequence
from typing import TypeAlias

from msgspec.structs import replace
from pydantic import Field

from paceline.api.schemas import ANY, MAX_PROMPT_TOKENS, Body
from paceline.api.served import ServedModel
from paceline.cluster.record import TokenChain
from paceline.errors import RequestError
from paceline.protocol import Sampling

Text: TypeAlias = tuple[TokenChain, Sampling]


class VectorRequest(Body):
    harmless = {"user": ANY}

    model: str | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    cache_salt: str | None = None


class TextReader:
    def __init__(
        self, model: ServedModel, body: VectorRequest, tenant: str, texts: int, param: str
    ) -> None:
        assert model.pooling
        self._model, self._pooling, self._param = model, model.pooling, param
        self._root, self._frame = model.root(tenant, body.cache_salt), model.tokenizer.frame(texts)
        self._truncates, self._total = (asked := body.truncate_prompt_tokens) is not None, 0
        self._limit = model.context if asked is None or asked < 0 else asked
        if not (least := self._frame.size + texts) <= self._limit <= model.context:
            message = f"truncate_prompt_tokens is -1, or from {least} to {model.context}"
            raise RequestError(message, param="truncate_prompt_tokens")

    def encode(self, texts: list[str], prefixed: bool) -> list[list[int]]:
        for text in texts:
            self._model.check_text(text, self._param)
        texts = [self._pooling.prefix * prefixed + it for it in texts]
        lowered = [it.lower() for it in texts] if self._pooling.lowercases else texts
        return self._model.tokenizer.encode_bare(lowered)

    def framed(self, index: int, texts: Sequence[list[int]]) -> Text:
        self._require_room(index, self._frame.size + sum(map(len, texts)))
        return self._text(*self._frame.around(texts, self._limit))

    def given(self, index: int, tokens: list[int]) -> Text:
        self._require_room(index, len(tokens))
        return self._text(tokens[: self._limit], None)

    def _require_room(self, index: int, length: int) -> None:
        if length > self._limit and not self._truncates:
            size = f"{self._param}[{index}] takes {length}; truncate_prompt_tokens: -1 would cut it"
            raise self._model.too_long(size, self._param)

    def _text(self, tokens: list[int], second_text: int | None) -> Text:
        self._total += len(tokens)
        if self._total > MAX_PROMPT_TOKENS:
            message = f"the texts have over {MAX_PROMPT_TOKENS} tokens in all, which is the limit"
            raise RequestError(message, param=self._param)
        chain = TokenChain(self._root, self._model.prompt_tokens(tokens, False, self._param))
        reading = self._model.deployment.facts.reading
        assert reading
        return chain, Sampling(0, reading=replace(reading, second_text=second_text))
