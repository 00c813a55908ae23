"""A request's tokens and logprobs are the same bits, however it was run."""

import pytest
import tiny
import torch
from engines import cpu_engine, random_prompt, request, run

from paceline.kv.keys import BLOCK_TOKENS

SAMPLING = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 2}
PROMPTS = [random_prompt(length, length) for length in (1, 31, 32, 70, 257, 600)]
REQUESTS = [request(i, prompt, 40, seed=i, **SAMPLING) for i, prompt in enumerate(PROMPTS)]
MIXED = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
MODELS = {
    "full": {"dtype": torch.bfloat16, "head_dim": 64, "num_attention_heads": 8},
    "experts, latent": {"family": "deepseek_v3", "dtype": torch.bfloat16, "q_lora_rank": 20}
    | tiny.DEEPSEEK
    | tiny.SMALL_LATENT,
    "wide window": {"family": "mistral", "sliding_window": 530},
    "mixed windows": {"family": "qwen3", "head_dim": 24, "num_hidden_layers": 3, **MIXED},
}


def bits(results):
    return [(result.tokens, result.logprobs) for result in results]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder = tiny.save_random(tmp_path_factory.mktemp("model"), **MODELS[request.param])
    with cpu_engine(folder, threads=1) as engine:
        return folder, bits(run(engine, [it], 576)[0] for it in REQUESTS)


@pytest.mark.parametrize(("threads", "budget"), [(1, 576), (2, 7), (3, 100)])
def test_in_a_batch_in_any_chunks_on_any_threads(model, threads, budget):
    folder, alone = model
    with cpu_engine(folder, threads=threads) as engine:
        assert bits(run(engine, REQUESTS, budget)) == alone


def test_from_the_cache(model):
    folder, alone = model
    with cpu_engine(folder) as engine:
        run(engine, REQUESTS)
        again = run(engine, REQUESTS)
    assert bits(again) == alone
    expected = [(len(prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS for prompt in PROMPTS]
    assert [result.cached_tokens for result in again] == expected


@pytest.mark.parametrize("threads", [1, 2])
def test_beside_streams_with_a_common_prefix(model, threads):
    folder, stem = model[0], random_prompt(800)
    prompts = [
        stem[:shared] + random_prompt(9, shared) for shared in (240, 256, 290, 500, 512, 790, 800)
    ]
    requests = [request(i, prompt, 40, seed=i, **SAMPLING) for i, prompt in enumerate(prompts * 2)]
    with cpu_engine(folder, threads=threads) as engine:
        assert bits(run(engine, requests)) == bits(run(engine, [it])[0] for it in requests)


@pytest.mark.parametrize("name", MODELS)
def test_with_a_long_context_divided_among_threads(name, tmp_path):
    folder = tiny.save_random(tmp_path, max_position_embeddings=4096, **MODELS[name])
    stem = random_prompt(2040)
    prompts = [stem, stem[:1800] + stem[:9], stem[:5]]
    requests = [request(i, prompt, 20, seed=i, **SAMPLING) for i, prompt in enumerate(prompts)]
    with cpu_engine(folder, threads=1) as one, cpu_engine(folder, threads=7) as seven:
        assert bits(run(seven, requests)) == bits(run(one, requests))
        assert bits(run(seven, requests[:1])) == bits(run(one, requests[:1]))
        assert seven.stage.ops._inputs.pieces._counts[1] > 1


def test_after_preemption(model):
    folder, _ = model
    requests = [request(i, random_prompt(30, i), 150, seed=i, **SAMPLING) for i in range(12)]
    with cpu_engine(folder) as engine:
        alone, stride = bits(run(engine, requests)), engine.stage.store.stride
    with cpu_engine(folder, kv_cache_bytes=40 * stride) as engine:
        assert bits(run(engine, requests)) == alone
        assert engine.scheduler.preemptions > 0
        assert engine.scheduler.pool.in_use == 0


def test_an_answer_scores_the_same_as_a_prompt(model):
    folder, alone = model
    tokens, logprobs = alone[4]
    with cpu_engine(folder) as engine:
        run(engine, [REQUESTS[4]])
        (scored,) = run(engine, [request(0, PROMPTS[4] + tokens, 0, prompt_logprobs=2)], 90)
    assert scored.cached_tokens == 0
    assert scored.prompt_logprobs[len(PROMPTS[4]) - 1 :] == logprobs


@pytest.mark.parametrize(("shared", "hit"), [(20, 0), (70, 64), (95, 64), (100, 96)])
def test_prompts_that_diverge_under_a_window(tmp_path, shared, hit):
    warm = random_prompt(100)
    prompt = warm[:shared] + random_prompt(30, 1)
    with cpu_engine(tiny.save_random(tmp_path, "mistral", sliding_window=32)) as engine:
        cold = run(engine, [request(0, prompt, root=b"another", **SAMPLING)])
        run(engine, [request(0, warm)])
        warmed = run(engine, [request(0, prompt, **SAMPLING)])
    assert bits(warmed) == bits(cold)
    assert warmed[0].cached_tokens == hit
