"""Guesses change how many steps an answer takes, and nothing else."""

import random
from array import array
from itertools import pairwise

import pytest
import tiny
import tiny_vision
import torch
from engines import cpu_engine, random_prompt, request, run
from hypothesis import given
from hypothesis import strategies as st

from paceline.engine.pacer import Pacer
from paceline.engine.sequence import Sequence
from paceline.engine.speculation import Guesser

FEW_TOKENS = dict.fromkeys([5, 6, 7], 12.0)  # so that a random model repeats itself
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": FEW_TOKENS, "frequency_penalty": 0.02},
    {"seed": 1, "logit_bias": FEW_TOKENS, "repetition_penalty": 1.1},
    {"seed": 2, "logit_bias": FEW_TOKENS, "min_tokens": 60, "stop_tokens": frozenset([7])},
]


def results_of(engine, asked):
    results = [(it.tokens, it.logprobs, it.finish) for it in run(engine, asked, 100)]
    assert engine.scheduler.pool.in_use == 0
    return results


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(Pacer, "least_chance", lambda pacer, streams: 0.02)


@pytest.mark.parametrize("blocks", [1000, 12])
@pytest.mark.parametrize("window", [None, 40])
def test_no_bit_changes_and_the_blocks_can_be_reused(eager, window, blocks, tmp_path):
    folder = tiny.save_random(tmp_path, "mistral", torch.bfloat16, sliding_window=window)
    asked = [
        request(number, random_prompt(20, number), 150, logprobs=1, **it)
        for number, it in enumerate(SETTINGS)
    ]
    with cpu_engine(folder, speculate=False) as plain:
        expected = results_of(plain, asked)
        longer = [request(0, random_prompt(20, 1) + expected[1][0], logprobs=0)]
        cold, size = run(plain, longer)[0].logprobs, blocks * plain.stage.store.stride
    with cpu_engine(folder, kv_cache_bytes=size) as engine:
        assert results_of(engine, asked) == expected
        assert run(engine, longer)[0].logprobs == cold


def test_after_an_image(eager, tmp_path):
    folder = tiny_vision.save(tmp_path, "qwen2_vl")
    processor = tiny_vision.library_processor(folder, "qwen2_vl")
    asked = [
        tiny_vision.case(folder, processor, tiny_vision.noise(30, 20), "?").request(
            60, logprobs=0, **SETTINGS[2]
        )
    ]
    with cpu_engine(folder, speculate=False) as plain, cpu_engine(folder) as engine:
        assert results_of(engine, asked) == results_of(plain, asked)


def test_a_repeating_answer_takes_few_steps(eager, tmp_path):
    folder = tiny.save_scripted(tmp_path, [[b"a", b"b", b"c", b"a"]])
    with cpu_engine(folder) as engine:
        engine.scheduler.add(Sequence(request(0, [tiny.token(b"a")], 300, temperature=0)))
        outputs = []
        while engine.has_work:
            outputs += engine.step().outputs
    assert [it for output in outputs for it in output.tokens] == [
        *map(tiny.token, [b"b", b"c", b"a"])
    ] * 100
    assert len(outputs) < 30


def test_a_crowd_of_streams_stops_guesses_at_once():
    pacer = Pacer(gentle=False)
    pacer.observe({"prompt": 300}, 0, 1.0)
    pacer.observe({"stream": 1}, 0, 0.02)
    assert (pacer.least_chance(1), pacer.least_chance(32)) == (pytest.approx(0.2), 1)


def test_it_backs_off_where_guesses_fail():
    draw, guesser, tokens, guessed = random.Random(0), Guesser(), array("i", [0]), []
    for _ in range(600):
        guessed.append(len(list(guesser.guesses(tokens, 0.25))))
        tokens.append(draw.randrange(20))
    assert sum(guessed[300:]) < 20


@given(st.lists(st.sampled_from([0, 1, 256, 257, 65536]), min_size=1, max_size=40))
def test_a_guess_followed_the_same_token_before(text):
    guesser = Guesser()
    for length in range(1, len(text) + 1):
        guess = next(guesser.guesses(array("i", text[:length]), 0), None)
        followers = {
            after for before, after in pairwise(text[:length]) if before == text[length - 1]
        }
        assert guess in (followers or {None})
