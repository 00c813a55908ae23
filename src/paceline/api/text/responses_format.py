"""The Responses API's spelling of an answer."""

import itertools
import time
import uuid
from collections.abc import Iterator

from paceline.api.text.block_format import BlockFormat
from paceline.api.text.job import Job
from paceline.chat.tool_formats import Json
from paceline.errors import RequestError

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_STREAMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


class ResponsesFormat(BlockFormat):
    def __init__(self, job: Job, settings: Json) -> None:
        super().__init__(job)
        self._key, self._numbers = uuid.uuid4().hex, itertools.count()
        self._head = settings | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": job.model.name,
            "store": False,
            "error": None,
        }

    def opening(self) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield self._event(stage, response=self._answer())

    def closing(self) -> Iterator[Json]:
        answer = self._answer()
        yield self._event(answer["status"], response=answer)

    def failure(self, error: RequestError) -> Json:
        cause = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._answer() | {"status": "failed", "error": cause})

    def _answer(self) -> Json:
        is_cut = self._finish == "length"
        return self._head | {
            "status": "incomplete" if is_cut else "completed" if self._finish else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(index) for index in range(len(self._blocks))],
            "usage": self._usage() if self._finish else None,
        }

    def _open(self, index: int) -> Iterator[Json]:
        item, is_call = self._item(index), self._blocks[index].kind == "call"
        empty: Json = item | {"status": "in_progress"} | ({} if is_call else {"content": []})
        yield self._event("output_item.added", output_index=index, item=empty)
        if not is_call:
            yield self._event("content_part.added", **self._place(index), part=item["content"][0])

    def _grow(self, index: int, text: str) -> Iterator[Json]:
        yield self._text_event(index, "delta", delta=text)

    def _close(self, index: int) -> Iterator[Json]:
        block, item = self._blocks[index], self._item(index)
        if block.kind == "call":
            yield self._text_event(index, "done", name=block.name, arguments=block.text)
        else:
            yield self._text_event(index, "done", text=block.text)
            yield self._event("content_part.done", **self._place(index), part=item["content"][0])
        yield self._event("output_item.done", output_index=index, item=item)

    def _item(self, index: int) -> Json:
        block, is_cut = (
            self._blocks[index],
            self._finish == "length" and index == len(self._blocks) - 1,
        )
        item = {
            "id": self._place(index)["item_id"],
            "status": "incomplete" if is_cut else "completed",
        }
        if block.kind == "call":
            call = {"call_id": block.id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        part: Json = {"type": _STREAMS[block.kind], "text": block.text}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        part |= {"annotations": [], "logprobs": []}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _place(self, index: int) -> Json:
        kind = self._blocks[index].kind
        place = {"item_id": f"{_ID_PREFIXES[kind]}_{self._key}{index}", "output_index": index}
        return place if kind == "call" else place | {"content_index": 0}

    def _text_event(self, index: int, stage: str, **fields: object) -> Json:
        kind = self._blocks[index].kind
        scores: Json = {"logprobs": []} if kind == "content" else {}
        return self._event(f"{_STREAMS[kind]}.{stage}", **self._place(index), **fields, **scores)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _usage(self) -> Json:
        usage = self._job.usage()
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        }
