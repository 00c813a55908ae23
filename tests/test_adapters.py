"""LoRA adapters against PEFT, and what is refused."""

import json
from dataclasses import replace

import pytest
import tiny
import torch
from adapters import adapted_case, save_adapter
from checker import (
    assert_matches,
    assert_matches_in_chunks_cached_pulled_and_at_tp_2,
    assert_reference_ops_match,
)
from engines import cpu_engine, random_prompt, request, run
from quantizer import FORMATS, quantize
from servers import SMOL_135M

from paceline.errors import StartupError
from paceline.models.hub import locate
from paceline.models.peft import read_adapter
from paceline.protocol import SetAdapter

PATTERNS = {
    "rank_pattern": {"k_proj": 3, r"layers\.1\..*up_proj": 70},
    "alpha_pattern": {"o_proj": 1},
}
LATENT = {"family": "deepseek_v3", "q_lora_rank": 20, **tiny.DEEPSEEK, **tiny.SMALL_LATENT}
ADAPTERS = {
    "every layer": ({}, {}),
    "some layers": (
        {"family": "qwen2"},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    ),
    "patterns and rsLoRA": ({}, {"use_rslora": True, **PATTERNS}),
    "fused weights": ({"family": "phi3", "pad_token_id": 0}, {}),
    "reordered heads": ({"family": "glm4", "head_dim": 32, "pad_token_id": 0}, {}),
    "latent attention": (
        LATENT,
        {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]},
    ),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_matches_peft_in_chunks_cached_pulled_and_at_tp_2(name, tmp_path):
    model, settings = ADAPTERS[name]
    base = tiny.save_random(tmp_path / "base", **model)
    case = adapted_case(base, save_adapter(base, tmp_path / "adapter", **settings))
    assert_reference_ops_match(case)
    assert_matches_in_chunks_cached_pulled_and_at_tp_2(case)


def test_over_a_quantized_base(tmp_path):
    packed, plain = quantize(
        tiny.save_random(tmp_path / "base"), tmp_path, FORMATS["gptq, act-order"]
    )
    case = adapted_case(plain, save_adapter(plain, tmp_path / "adapter"))
    assert_matches_in_chunks_cached_pulled_and_at_tp_2(replace(case, folder=packed), 2e-3)


def test_over_real_weights(tmp_path):
    base = locate(SMOL_135M, None, 1)
    case = adapted_case(base, save_adapter(base, tmp_path, r=16), random_prompt(40))
    with cpu_engine(base, dtype="float32") as engine:
        assert_matches(case, engine, 2e-3)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_random(tmp_path_factory.mktemp("base"), dtype=torch.bfloat16)


def test_other_adapters_in_the_batch_change_no_bit(base, tmp_path):
    asked = [
        request(it, random_prompt(5 + 9 * it, it), root=bytes(it), adapter=it % 4, logprobs=0)
        for it in range(12)
    ]
    with cpu_engine(base, threads=1) as one, cpu_engine(base) as two:
        (plain,) = run(two, [asked[0]])
        for slot, rank in enumerate([1, 8, 33], 1):
            adapter = read_adapter(save_adapter(base, tmp_path / str(slot), slot, r=rank))
            for engine in (one, two):
                engine.stage.set_adapter(SetAdapter(slot, adapter.modules))
        alone = [run(one, [it])[0].logprobs for it in asked]
        assert [it.logprobs for it in run(two, asked, 50)] == alone
    assert alone[0] == plain.logprobs


def facts_of(folder):
    with cpu_engine(folder) as engine:
        return engine.facts


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A, which is no factor"),
        ({"target_modules": ["lm_head"]}, "changes lm_head"),
        ({"spread": float("inf")}, "not finite"),
        ({"r": 513}, "the limit is 512"),
    ],
)
def test_an_option_that_is_not_applied_is_refused(base, settings, cause, tmp_path):
    save_adapter(base, tmp_path, **settings)
    with pytest.raises(StartupError, match=cause):
        read_adapter(tmp_path).require_fit(str(base), facts_of(base))


def test_another_base_is_refused(base, tmp_path):
    wider = tiny.save_random(tmp_path / "wider", intermediate_size=128)
    with pytest.raises(StartupError, match=r"another base model: .*down_proj is 64 x 128"):
        read_adapter(save_adapter(wider, tmp_path / "adapter")).require_fit(
            str(base), facts_of(base)
        )
    path = save_adapter(base, tmp_path / "named") / "adapter_config.json"
    named = {"base_model_name_or_path": "unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit"}
    path.write_text(json.dumps(json.loads(path.read_text()) | named), "utf-8-sig")
    adapter, facts = read_adapter(path.parent), facts_of(base)
    adapter.require_fit("meta-llama/Llama-3.1-8B-Instruct", facts)
    with pytest.raises(StartupError, match="is for the base model unsloth/"):
        adapter.require_fit("meta-llama/Llama-3.1-8B", facts)
