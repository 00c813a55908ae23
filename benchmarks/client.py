"""Streams completions from an OpenAI-compatible server, and times them."""

import json
import random
import time
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pydoc_data.topics import topics

import aiohttp

from paceline.chat.tokenizer import Tokenizer
from paceline.models.hub import locate

# Sampled, because a small model's greedy output falls into loops.
SAMPLED, GREEDY = {"temperature": 0.8, "top_p": 0.95}, {"temperature": 0}


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    usage: dict = field(default_factory=dict)

    @property
    def first_token(self):
        return self.arrivals[0] - self.sent

    @property
    def gaps(self):
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


@cache
def _manual(model):
    tokenizer = Tokenizer(locate(model, None, 1))
    words = [word for _, page in sorted(topics.items()) for word in page.split()]
    return tokenizer, tokenizer.encode(" ".join(words), False)


class Client:
    """Clients with one seed send the same prompts: passages of Python's manual."""

    def __init__(self, port, model, seed, sampling=SAMPLED):
        self._model, self._sampling, self._random = model, sampling, random.Random(seed)
        self._tokenizer, self._tokens = _manual(model)
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(900)
        self.http = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=connector, timeout=timeout
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.http.close()

    def text(self, tokens):
        """About so many tokens, under a number that keeps them out of any cache."""
        start = self._random.randrange(len(self._tokens) - tokens)
        body = self._tokenizer.decode(self._tokens[start : start + tokens - 8])
        return f"{self._random.randrange(100_000, 1_000_000)}. {body}"

    def chat(self, question):
        return self._tokenizer.library.apply_chat_template(
            [{"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
        )

    async def complete(self, prompt, tokens, timing=None, **fields):
        """Pass a `timing` to watch it fill."""
        request = {"model": self._model, "prompt": prompt, "max_tokens": tokens, **self._sampling}
        request |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        request |= fields
        timing = timing or Timing(time.perf_counter())
        async with self.http.post("/v1/completions", json=request, raise_for_status=True) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    timing.usage = event.get("usage") or timing.usage
                    for choice in event.get("choices", []):
                        timing.arrivals.append(time.perf_counter())
                        timing.text += choice["text"]
        if timing.usage.get("completion_tokens") != tokens:
            raise RuntimeError(f"{tokens} tokens were asked for, but usage is {timing.usage}")
        return timing
