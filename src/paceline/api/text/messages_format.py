"""Anthropic's spelling of an answer."""

import uuid
from collections.abc import Iterator

import msgspec

from paceline.api.errors import anthropic_error
from paceline.api.text.block_format import BlockFormat
from paceline.api.text.job import Job
from paceline.chat.answer import Delta, Part
from paceline.chat.tool_formats import Json
from paceline.errors import RequestError

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesFormat(BlockFormat):
    def __init__(self, job: Job, max_tokens: int, shows_thinking: bool) -> None:
        super().__init__(job)
        self._shows_thinking = shows_thinking
        self._id, self._max_tokens = f"msg_{uuid.uuid4().hex}", max_tokens

    def chunks(self, index: int, delta: Delta) -> Iterator[Json]:
        for part in delta.parts:
            if part.kind == "reasoning" and not self._shows_thinking:
                part.pieces = []
        return super().chunks(index, delta)

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._answer()}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: RequestError) -> Json:
        return anthropic_error(error)

    def _answer(self) -> Json:
        head = {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._job.model.name,
        }
        content = [_spell(block) for block in self._blocks]
        return head | {"content": content, **self._ending(), "usage": self._usage()}

    def _open(self, index: int) -> Iterator[Json]:
        block = _spell(self._blocks[index])
        yield {"type": "content_block_start", "index": index, "content_block": block}

    def _grow(self, index: int, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[self._blocks[index].kind]
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, field: text}}

    def _close(self, index: int) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": index}

    def _ending(self) -> Json:
        is_context_full = self._job.usage().output < self._max_tokens
        reasons = {
            None: None,
            "stop": "stop_sequence" if self._stop else "end_turn",
            "length": "model_context_window_exceeded" if is_context_full else "max_tokens",
            "tool_calls": "tool_use",
        }
        return {"stop_reason": reasons[self._finish], "stop_sequence": self._stop}

    def _usage(self) -> Json:
        usage = self._job.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _spell(block: Part) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = msgspec.json.decode(block.text)
    except msgspec.DecodeError, RecursionError:  # it has only begun, or was cut short
        arguments = {}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
