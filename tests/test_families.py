"""Every family against `transformers`."""

import json
from pydoc_data.topics import topics

import pytest
import tiny
import torch
import transformers
from checker import (
    assert_matches,
    assert_matches_in_chunks_cached_pulled_and_at_tp_2,
    assert_reference_ops_match,
    generate,
    reference_logprobs,
    text_case,
)
from engines import cpu_engine
from servers import SMOL_135M, SMOL_360M

from paceline.models.hub import locate


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **parameters}}


ORIGINAL = {"original_max_position_embeddings": 256}
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 40, "num_hidden_layers": 5}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
MODELS = {
    "llama": {"shard": "100KB"},
    "llama, tied and biased": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "llama, odd sizes": {"hidden_size": 75, "intermediate_size": 51, "head_dim": 10}
    | {"num_attention_heads": 5, "num_key_value_heads": 5},
    "llama3 rope": rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL
    ),
    "linear rope": rope("linear", factor=2.0),
    "dynamic rope": rope("dynamic", factor=2.0),
    "mistral": {"family": "mistral", "sliding_window": None},
    "mistral, window": {"family": "mistral", "sliding_window": 32},
    "ministral": {"family": "ministral", "sliding_window": 20, "head_dim": 16}
    | {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen2, yarn": {"family": "qwen2", **rope("yarn", factor=4.0, **ORIGINAL)},
    "qwen2, some windows": {"family": "qwen2", "max_window_layers": 2, **SOME_WINDOWS},
    "qwen3": {"family": "qwen3", "head_dim": 128},
    "gemma2": {"family": "gemma2", "head_dim": 24, "sliding_window": 40, "num_hidden_layers": 3}
    | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": {"family": "gemma3_text", "head_dim": 32, "sliding_window": 40}
    | {"num_hidden_layers": 7, "query_pre_attn_scalar": 32, "rope_parameters": GEMMA3_ROPE},
    "phi3": {"family": "phi3", "sliding_window": 70, "pad_token_id": 0},
    "phi3, partial rotary": {
        "family": "phi3",
        "pad_token_id": 0,
        **rope("default", partial_rotary_factor=0.75),
    },
    "mixtral": {"family": "mixtral", "num_local_experts": 3, "intermediate_size": 76},
    "qwen3_moe": {"family": "qwen3_moe", "num_experts": 70, "moe_intermediate_size": 12}
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False},
    "deepseek_v2": {"family": "deepseek_v2", "q_lora_rank": None, **tiny.DEEPSEEK},
    "deepseek_v2, groups": {"family": "deepseek_v2", "topk_method": "group_limited_greedy"}
    | {"q_lora_rank": 20, "routed_scaling_factor": 3.0, **tiny.DEEPSEEK, **tiny.SMALL_LATENT},
    "deepseek_v3": {
        "family": "deepseek_v3",
        "q_lora_rank": 20,
        **tiny.DEEPSEEK,
        **tiny.SMALL_LATENT,
    }
    | rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.7, **ORIGINAL),
    "glm": {"family": "glm", "head_dim": 24, "pad_token_id": 0},
    "glm4": {"family": "glm4", "head_dim": 128, "pad_token_id": 0},
    "internlm3": {"family": "internlm3", "head_dim": 16, **rope("dynamic", factor=6.0)},
    # These run their `transformers` definitions.
    "gpt2": {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"family": "gpt_neox"},
    "bert": {"family": "bert", "is_decoder": True},
    "opt": {"family": "opt", "ffn_dim": 96, "word_embed_proj_dim": 32},
    "granite": {"family": "granite", "logits_scaling": 2.0, "attention_multiplier": 0.3},
    "starcoder2": {"family": "starcoder2", "sliding_window": 40},
    "olmoe": {"family": "olmoe", "num_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 0},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_matches_in_chunks_cached_pulled_and_at_tp_2(name, tmp_path):
    case = text_case(tiny.save_random(tmp_path, **MODELS[name]))
    assert_reference_ops_match(case)
    assert_matches_in_chunks_cached_pulled_and_at_tp_2(case)


@pytest.mark.parametrize(("asked", "original"), [(None, 512), (1024, 256)])
def test_longrope_takes_its_frequencies_from_the_context(asked, original, tmp_path):
    factors = {"short_factor": [1.1] * 8, "long_factor": [float(it) for it in range(1, 9)]}
    settings = rope("longrope", **factors) | {"original_max_position_embeddings": original}
    folder = tiny.save_random(tmp_path, "phi3", pad_token_id=0, **settings)
    with cpu_engine(folder, max_model_len=asked) as engine:
        assert engine.facts.max_model_len == (asked or original)
        assert_matches(text_case(folder), engine)


@pytest.mark.parametrize(
    ("saved", "flag", "used", "tolerance"),
    [
        (torch.float16, "auto", "float16", 0.02),
        (torch.bfloat16, "auto", "bfloat16", 0.15),
        (torch.bfloat16, "float32", "float32", 2e-4),
        (torch.float32, "float16", "float16", 0.03),
    ],
)
def test_dtypes(saved, flag, used, tolerance, tmp_path):
    folder = tiny.save_random(tmp_path, dtype=saved)
    with cpu_engine(folder, dtype=flag) as engine:
        assert engine.facts.dtype == used
        assert_matches(text_case(folder), engine, tolerance)


def test_a_latent_cache_in_bf16(tmp_path):
    settings = MODELS["deepseek_v2"] | {"num_experts_per_tok": 12}  # so no choice can flip
    folder = tiny.save_random(tmp_path, dtype=torch.bfloat16, **settings)
    with cpu_engine(folder) as engine:
        assert engine.stage.store.part.head_bytes == 32 * (576 + 512) * 2
        assert_matches(text_case(folder), engine, 0.15)


def test_yarn_added_as_qwens_model_cards_say(tmp_path):
    folder = tiny.save_random(tmp_path, "qwen2", max_position_embeddings=256)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL}}
    (folder / "config.json").write_text(json.dumps(config))
    with cpu_engine(folder) as engine:
        assert engine.facts.max_model_len == 1024
        assert_matches(text_case(folder), engine)


def test_real_gpt2_matches():
    folder = locate("openai-community/gpt2", None, 1)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(topics["types"][:400])
    assert_matches_in_chunks_cached_pulled_and_at_tp_2(text_case(folder, prompt), 1e-3)


@pytest.mark.parametrize("name", [SMOL_135M, pytest.param(SMOL_360M, marks=pytest.mark.slow)])
def test_real_weights_are_as_close_to_fp32_as_transformers_own_bf16(name):
    folder = locate(name, None, 1)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(topics["types"][:3000])[:400]
    with cpu_engine(folder) as engine:
        tokens, ours = generate(engine, text_case(folder, prompt))
    exact = reference_logprobs(folder, tokens)
    our_error = (ours - exact).abs()
    their_error = (reference_logprobs(folder, tokens, torch.bfloat16) - exact).abs()
    print(f"mean {our_error.mean():.4f} and {their_error.mean():.4f}")
    print(f"largest {our_error.max():.4f} and {their_error.max():.4f}")
    assert our_error.mean() <= their_error.mean()
    assert our_error.max() <= their_error.max()
