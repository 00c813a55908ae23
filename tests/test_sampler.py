"""Sampling fields, against `transformers`' own logits."""

from collections import Counter

import pytest
import tiny
import torch
import transformers
from engines import cpu_engine, random_prompt, request, run

PROMPT = random_prompt(20)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save_random(tmp_path_factory.mktemp("model"))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with cpu_engine(folder) as engine:
        yield engine, lambda tokens: reference(torch.tensor([tokens])).logits[0, -1].detach()


def test_draws_follow_the_filtered_distribution(model):
    engine, logits_after = model
    filters = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.MinPLogitsWarper(0.02),
            transformers.TopKLogitsWarper(12),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    expected = filters(None, logits_after(PROMPT)[None])[0].softmax(0)
    fields = {"temperature": 0.7, "min_p": 0.02, "top_k": 12, "top_p": 0.9}
    results = run(engine, [request(seed, PROMPT, 1, seed=seed, **fields) for seed in range(4000)])
    counts = Counter(result.tokens[0] for result in results)
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert all(abs(count / 4000 - expected[token]) < 0.025 for token, count in counts.items())


def test_penalties_and_bias_change_the_choice_but_not_the_logprobs(model):
    engine, logits_after = model
    fields = {"presence_penalty": -1.5, "frequency_penalty": 0.4, "repetition_penalty": 1.3}
    asked = request(0, PROMPT, 60, temperature=0, logit_bias={5: 4.0}, logprobs=3, **fields)
    (result,) = run(engine, [asked])
    for index, (token, logprobs) in enumerate(zip(result.tokens, result.logprobs, strict=True)):
        said = result.tokens[:index]
        logits = logits_after(PROMPT + said)
        raw = logits.log_softmax(0)
        logits[5] += 4
        for seen in set(PROMPT + said):
            logits[seen] *= 1 / 1.3 if logits[seen] > 0 else 1.3
        for seen, count in Counter(said).items():
            logits[seen] -= -1.5 + 0.4 * count
        assert token == logits.argmax()
        assert logprobs.chosen == pytest.approx(float(raw[token]), abs=1e-4)
        assert [top for top, _ in logprobs.top] == raw.topk(3).indices.tolist()


def test_min_tokens_holds_off_a_stop_token(model):
    fields = {"logit_bias": {9: 100.0}, "stop_tokens": frozenset({9}), "min_tokens": 5}
    (result,) = run(model[0], [request(0, PROMPT, 20, **fields)])
    assert (result.tokens.index(9), len(result.tokens), result.finish) == (5, 6, "stop")


def test_a_request_with_nothing_to_draw_fails_alone(model):
    every = frozenset(range(tiny.VOCABULARY))
    bad, good = run(
        model[0], [request(0, PROMPT, stop_tokens=every, min_tokens=1), request(1, PROMPT)]
    )
    assert "not finite" in bad.error
    assert (len(good.tokens), good.error) == (8, None)
