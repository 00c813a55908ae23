"""The built-in workloads."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline.bench.client import Body, Client, Timing
from paceline.bench.prompts import Prompts

# Sampled, because a small model's greedy output falls into loops.
SAMPLED, GREEDY = {"temperature": 0.8, "top_p": 0.95}, {"temperature": 0.0}
_TERM = {
    "name": {"type": "string"},
    "kind": {"enum": ["keyword", "function", "type", "other"]},
    "meaning": {"type": "string"},
    "mentions": {"type": "integer"},
    "is_builtin": {"type": "boolean"},
}
_TERMS = {  # too long to be finished
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": _TERM,
        "required": list(_TERM),
        "additionalProperties": False,
    },
}


@dataclass(frozen=True)
class Asker:
    """Asks for answers of an exact length."""

    client: Client
    model: str
    prompts: Prompts
    is_greedy: bool = False

    async def ask(self, prompt: str | list[Body], tokens: int, **fields: Any) -> Timing:
        body = {"model": self.model, "prompt" if isinstance(prompt, str) else "messages": prompt}
        length = {"max_tokens": tokens, "ignore_eos": True}
        timing = await self.client.send(
            body | length | (GREEDY if self.is_greedy else SAMPLED) | fields
        )
        if not timing.error and timing.usage and timing.usage.completion_tokens != tokens:
            timing.error = f"an answer did not have the {tokens} tokens that ignore_eos asks for"
        return timing

    async def at_once(self, count: int, prompt_tokens: int, tokens: int, **fields: Any) -> None:
        prompts = [self.prompts.text(prompt_tokens) for _ in range(count)]
        await asyncio.gather(*(self.ask(it, tokens, **fields) for it in prompts))


class Workload(NamedTuple):
    requests: int
    run: Callable[[Asker], Awaitable[object]]


async def _solo(asker: Asker) -> None:
    for _ in range(3):
        await asker.at_once(1, 128, 128)


async def _typos(asker: Asker) -> None:
    words = asker.prompts.text(1200).split()[:400]
    for index in range(12, len(words), 25):
        words[index] = words[index][1::-1] + words[index][2:]
    question = f"Fix the typos in this text, and give all of it back:\n\n{' '.join(words)}"
    await asker.ask([{"role": "user", "content": question}], 400, **GREEDY)


async def _agents(asker: Asker) -> None:
    async def converse(history: str, questions: list[str]) -> None:
        for question in questions:
            history += f"\nUser: {question}\nAssistant:"
            history += (await asker.ask(history, 48)).text

    text = asker.prompts.text
    contexts = [it for it in (text(2048), text(2048)) for _ in range(8)]
    await asyncio.gather(*(converse(it, [text(48) for _ in range(3)]) for it in contexts))


_SCHEMA = {"type": "json_schema", "json_schema": {"name": "terms", "schema": _TERMS}}
WARM_UP = Workload(4, lambda asker: asker.at_once(4, 32, 4))
WORKLOADS = {
    "solo": Workload(3, _solo),
    "batch": Workload(32, lambda asker: asker.at_once(32, 256, 128)),
    "long": Workload(1, lambda asker: asker.at_once(1, 4096, 16)),
    "agents": Workload(48, _agents),
    "typos": Workload(1, _typos),
    "schema": Workload(32, lambda asker: asker.at_once(32, 256, 128, response_format=_SCHEMA)),
}
