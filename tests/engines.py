"""Engines in the test's own process."""

import contextlib
import random
from array import array

import tiny

from paceline.engine.engine import Engine
from paceline.engine.loader import Ties, load_stage
from paceline.engine.sequence import Sequence
from paceline.protocol import EngineOptions, Output, Sampling, Submit


def load_engine(folder, options, ops=None):
    return Engine(*load_stage(folder, options, Ties(), ops), options)


@contextlib.contextmanager
def cpu_engine(folder, **options):
    engine = load_engine(folder, EngineOptions(**{"threads": 2} | options))
    try:
        yield engine
    finally:
        engine.stage.ops.close()


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(2, tiny.VOCABULARY), k=length)


def request(number, prompt, max_tokens=8, root=b"", tenant="", **sampling):
    tokens = array("i", prompt).tobytes()
    return Submit(number, tokens, len(prompt), Sampling(max_tokens, **sampling), 0, root, tenant)


def run(engine, requests, budget=None):
    """Each request's outputs, joined into one."""
    results = {it.id: Output(it.id, []) for it in requests}
    for it in requests:
        engine.scheduler.add(Sequence(it))
    while engine.has_work:
        for output in engine.step(budget).outputs:
            result = results[output.id]
            result.tokens += output.tokens
            result.logprobs += output.logprobs
            result.prompt_logprobs += output.prompt_logprobs
            result.cached_tokens += output.cached_tokens
            result.finish, result.error = output.finish, output.error
    return list(results.values())
