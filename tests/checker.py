"""The one check that every family passes against `transformers`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import transformers
from engines import (
    cpu_engine,
    load_engine,
    parallel_engine,
    pull_everything,
    random_prompt,
    request,
    run,
)

from paceline.kernels.reference import ReferenceOps
from paceline.protocol import SetAdapter
from paceline.settings import EngineOptions

PROMPT = random_prompt(400)


@dataclass(frozen=True)
class Case:
    folder: Path
    prompt: list[int]
    reference: Callable  # from a tuple of tokens, to the logprobs of all but the first
    images: tuple = ()
    adapter: dict | None = None  # its modules

    def request(self, tokens, **fields):
        slot = int(bool(self.adapter))
        return request(0, self.prompt, tokens, images=self.images, adapter=slot, **fields)


def scores(logits, tokens):
    return logits[0, :-1].float().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def reference_logprobs(folder, tokens, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        return scores(model(torch.tensor([tokens])).logits, tokens)


def text_case(folder, prompt=PROMPT):
    return Case(folder, prompt, cache(partial(reference_logprobs, folder)))


def generate(engine, case):
    """A prompt and an answer to it, and the logprobs of all but the first of those tokens."""
    for stage in getattr(engine, "stages", [engine.stage]) if case.adapter else []:
        stage.set_adapter(SetAdapter(1, case.adapter))
    asked = case.request(24, logprobs=0, prompt_logprobs=0)
    (result,) = run(engine, [asked], 150)
    assert not result.error
    chosen = [it.chosen for it in result.prompt_logprobs + result.logprobs]
    return (*case.prompt, *result.tokens), torch.tensor(chosen)


def assert_matches(case, engine, tolerance=2e-4):
    tokens, logprobs = generate(engine, case)
    torch.testing.assert_close(logprobs, case.reference(tokens), atol=tolerance, rtol=0)


def assert_reference_ops_match(case):
    assert_matches(case, load_engine(case.folder, EngineOptions(), ReferenceOps(torch.float32)))


def assert_matches_in_chunks_cached_pulled_and_at_tp_2(case, tolerance=2e-4):
    asked = case.request(8, root=b"cold", temperature=0, logprobs=0)
    folder, options = case.folder, {"dtype": "float32"}
    with cpu_engine(folder, **options) as engine, parallel_engine(folder, 2, **options) as pair:
        assert_matches(case, engine, tolerance)
        assert_matches(case, pair, tolerance)
        (cold,), (cached,) = run(engine, [asked], 37), run(engine, [asked])
        pull_everything(engine, pair)
        (pulled,) = run(pair, [asked])
    whole_blocks = (len(case.prompt) - 1) // 32 * 32
    assert [it.cached_tokens for it in (cold, cached, pulled)] == [0, whole_blocks, whole_blocks]
    assert cached.tokens == pulled.tokens == cold.tokens
    if engine.facts.adaptable:  # a native decoder
        assert cached.logprobs == cold.logprobs
    first, *others = ([it.chosen for it in result.logprobs] for result in (cold, cached, pulled))
    assert others == [pytest.approx(first, abs=tolerance)] * 2
