"""Makes an embedding or reranking request's texts ready to submit, within its limits."""

from collections.abc import Sequence

from msgspec.structs import replace
from pydantic import Field

from paceline.api.bodies.base import ANY, Body
from paceline.api.bodies.generation import MAX_PROMPT_TOKENS
from paceline.api.hosting.served import ServedModel
from paceline.chat.plain_texts import Beginning, Encoded
from paceline.cluster.record import TokenChain
from paceline.errors import RequestError
from paceline.protocol import Sampling

type Text = tuple[TokenChain, Sampling]


class VectorRequest(Body):
    harmless = {"user": ANY}

    model: str | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    cache_salt: str | None = None


class TextReader:
    def __init__(self, model: ServedModel, body: VectorRequest, tenant: str, param: str) -> None:
        assert model.plain_texts
        self._model, self._texts, self._param = model, model.plain_texts, param
        self._root, asked = model.root(tenant, body.cache_salt), body.truncate_prompt_tokens
        self._truncates, self._count, self._total = asked is not None, 0, 0
        self._limit = model.context if asked is None or asked < 0 else asked
        if not self._texts.least <= self._limit <= model.context:
            message = (
                f"truncate_prompt_tokens is -1, or from {self._texts.least} to {model.context}"
            )
            raise RequestError(message, param="truncate_prompt_tokens")

    def single(self, given: str | list[int]) -> Text:
        if isinstance(given, str):
            return self._finish(self._texts.encode([self._begin(given, True)], self._limit))
        return self._finish(self._texts.cut(given, self._limit))

    def pairs(self, query: str, documents: Sequence[str]) -> list[Text]:
        first = self._begin(query, True)
        return [
            self._finish(self._texts.encode([first, self._begin(it, False)], self._limit))
            for it in documents
        ]

    def _begin(self, text: str, is_first: bool) -> Beginning:
        self._model.check_text(text, self._param)
        return self._texts.begin(text, self._limit, is_first)

    def _finish(self, encoded: Encoded) -> Text:
        model, (tokens, second_text, was_cut) = self._model, encoded
        if was_cut and not self._truncates:
            size = (
                f"{self._param}[{self._count}] takes more; truncate_prompt_tokens: -1 would cut it"
            )
            raise model.too_long(size, self._param)
        self._count, self._total = self._count + 1, self._total + len(tokens)
        if self._total > MAX_PROMPT_TOKENS:
            message = f"the texts have over {MAX_PROMPT_TOKENS} tokens in all, which is the limit"
            raise RequestError(message, param=self._param)
        reading = model.deployment.facts.reading
        assert reading
        assert model.pooling
        while not reading.is_mutual and len(tokens) > 1 and tokens[-1] == model.pooling.padding:
            tokens.pop()
        chain = TokenChain(self._root, model.prompt_tokens(tokens, False, self._param))
        return chain, Sampling(0, reading=replace(reading, second_text=second_text))
