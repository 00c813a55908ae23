"""OpenAI's two spellings of an answer: text completions and chat completions."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from paceline.api.bodies.generation import Generation
from paceline.api.errors import openai_error
from paceline.api.text.job import Job
from paceline.chat.answer import Delta, Part, ScoredToken
from paceline.chat.tool_formats import Json
from paceline.errors import RequestError


class OpenAIFormat(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    names_events = False

    def __init__(self, job: Job, body: Generation, logprobs: bool) -> None:
        self._job, self._tokenizer, self._logprobs = job, job.model.tokenizer, logprobs
        self._as_ids, self._options = body.return_tokens_as_token_ids, body.stream_options
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": job.model.name,
        }

    def whole(self, choices: list[tuple[int, Delta]]) -> Json:
        spelled = [self._choice(index, delta, self._whole_text(delta)) for index, delta in choices]
        return self._head | {"choices": spelled, "usage": self._usage()}

    def opening(self) -> Iterator[Json]:
        yield from ()

    def chunks(self, index: int, delta: Delta) -> Iterator[Json]:
        if delta.parts or delta.scored or delta.finish:
            yield self._chunk(self._choice(index, delta, self._chunk_text(delta)))

    def closing(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def failure(self, error: RequestError) -> Json:
        return openai_error(error)

    def _usage(self) -> Json:
        usage = self._job.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached, "pulled_tokens": usage.pulled},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    def _chunk(self, choice: Json) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return chunk

    def _choice(self, index: int, delta: Delta, text: Json) -> Json:
        logprobs = self._spell_logprobs(delta.scored) if self._logprobs else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _spell_token(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeError:  # part of a character, spelled as OpenAI spells it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _whole_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _spell_logprobs(self, scored: list[ScoredToken]) -> Json: ...


class CompletionFormat(OpenAIFormat):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _whole_text(self, delta: Delta) -> Json:
        return {"text": delta.joined("content")}

    _chunk_text = _whole_text

    def _spell_logprobs(self, scored: list[ScoredToken]) -> Json:
        return {
            "tokens": [self._spell_token(it.token) for it in scored],
            "token_logprobs": [it.logprobs and it.logprobs.chosen for it in scored],
            "top_logprobs": [self._alternatives(it) for it in scored],
            "text_offset": [it.offset for it in scored],
        }

    def _alternatives(self, scored: ScoredToken) -> dict[str, float] | None:
        if not scored.logprobs:
            return None
        spelled: dict[str, float] = {}
        for token, logprob in [*scored.logprobs.top, (scored.token, scored.logprobs.chosen)]:
            spelled.setdefault(self._spell_token(token), logprob)
        return spelled


class ChatFormat(OpenAIFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        for index in range(len(self._job.records)):
            delta = {"role": "assistant", "content": ""}
            yield self._chunk(
                {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            )

    def _whole_text(self, delta: Delta) -> Json:
        fields = self._chunk_text(delta)["delta"]
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in fields else ""
        return {"message": {"role": "assistant", "content": content, "refusal": None} | fields}

    def _chunk_text(self, delta: Delta) -> Json:
        fields: Json = {}
        for part in delta.parts:
            if part.kind == "call":
                fields.setdefault("tool_calls", []).append(_spell_call(part))
            else:
                name = "content" if part.kind == "content" else "reasoning_content"
                fields[name] = fields.get(name, "") + part.text
        return {"delta": fields}

    def _spell_logprobs(self, scored: list[ScoredToken]) -> Json:
        content = [
            self._entry(token, logprobs.chosen)
            | {"top_logprobs": [self._entry(*alternative) for alternative in logprobs.top]}
            for token, logprobs, _ in scored
            if logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._spell_token(token), "logprob": logprob, "bytes": data}


def _spell_call(part: Part) -> Json:
    if not part.id:
        return {"index": part.index, "function": {"arguments": part.text}}
    function = {"name": part.name, "arguments": part.text}
    return {"index": part.index, "id": part.id, "type": "function", "function": function}
