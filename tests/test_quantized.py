"""Quantized checkpoints, against `transformers` on the weights that they stand for."""

import json
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import tiny
import tiny_vision
import torch
import transformers
from checker import (
    assert_matches,
    assert_matches_in_chunks_cached_pulled_and_at_tp_2,
    assert_reference_ops_match,
    generate,
    text_case,
)
from engines import cpu_engine, random_prompt, request, run
from quantizer import FORMATS, quantize
from safetensors.torch import load_file, save_file
from servers import SMOL_135M

from paceline.errors import StartupError
from paceline.models.hub import locate

ACT_ORDER, AWQ = FORMATS["gptq, act-order"], FORMATS["awq"]
WIDE = {"hidden_size": 192, "intermediate_size": 320}
LATENT = {"family": "deepseek_v3", "q_lora_rank": 24, **tiny.DEEPSEEK, **tiny.SMALL_LATENT}
MODELS = {name: (WIDE, settings) for name, settings in FORMATS.items()} | {
    "gptq, 2 bits": (WIDE, FORMATS["gptq"] | {"bits": 2}),
    "fp8, one scale": (WIDE, {"quant_method": "fp8"}),
    "qwen2, awq": ({"family": "qwen2"}, AWQ),
    "phi3, act-order": ({"family": "phi3", "pad_token_id": 0}, ACT_ORDER),
    "glm4, awq": ({"family": "glm4", "head_dim": 32, "pad_token_id": 0}, AWQ),
    "mixtral, act-order": ({"family": "mixtral", "num_local_experts": 2}, ACT_ORDER),
    "deepseek_v3, fp8": (LATENT, FORMATS["fp8"] | {"weight_block_size": [16, 16]}),
}
TOLERANCE = 2e-3  # inputs are rounded to 16 bits


def quantized_case(source, target, settings, make=text_case):
    packed, plain = quantize(source, target, settings)
    return replace(make(plain), folder=packed)


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_matches_in_chunks_cached_pulled_and_at_tp_2(name, tmp_path):
    model, settings = MODELS[name]
    case = quantized_case(tiny.save_random(tmp_path / "source", **model), tmp_path, settings)
    assert_reference_ops_match(case)
    assert_matches_in_chunks_cached_pulled_and_at_tp_2(case, TOLERANCE)


def test_a_vision_model_whose_tower_is_partly_quantized_too(tmp_path):
    def make(folder):
        processor = tiny_vision.library_processor(folder, "qwen2_vl")
        return tiny_vision.case(folder, processor, tiny_vision.noise(50, 40), "What is it?")

    case = quantized_case(tiny_vision.save(tmp_path / "source", "qwen2_vl"), tmp_path, AWQ, make)
    assert_matches_in_chunks_cached_pulled_and_at_tp_2(case, TOLERANCE)


@pytest.mark.parametrize("name", ["gptq, act-order", "awq", "fp8"])
def test_real_weights_stay_small_and_talk_sense(name, tmp_path):
    source = locate(SMOL_135M, None, 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.encode(topics["types"][:400])
    case = quantized_case(source, tmp_path, FORMATS[name], lambda it: text_case(it, prompt))
    with cpu_engine(case.folder) as engine:
        tokens, ours = generate(engine, case)
        (answer,) = run(
            engine, [request(0, tokenizer.encode("The capital of France is"), temperature=0)]
        )
        held = engine.stage.ops._packer._used
    assert (ours - case.reference(tokens)).abs().mean() < 0.03
    assert "Paris" in tokenizer.decode(answer.tokens)
    assert held < 1.1 * (case.folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", ["gptq, act-order", "gptq v2, 8 bits", "fp8"])
def test_neighbours_and_chunks_change_no_bit(name, tmp_path):
    source = tiny.save_random(tmp_path / "source", dtype=torch.bfloat16, **WIDE)
    folder, _ = quantize(source, tmp_path, FORMATS[name])
    asked = [request(it, random_prompt(9 + 40 * it, it), logprobs=0) for it in range(8)]
    with cpu_engine(folder, threads=1) as one, cpu_engine(folder) as two:
        assert [run(one, [it], 7)[0].logprobs for it in asked] == [
            it.logprobs for it in run(two, asked, 576)
        ]


def test_a_checkpoint_from_an_old_autogptq(tmp_path):
    """Its settings have their own file, and its layers biases of 0. Here one is not quantized."""
    case = quantized_case(tiny.save_random(tmp_path / "source"), tmp_path, FORMATS["gptq"])
    config = json.loads((case.folder / "config.json").read_text())
    (case.folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    (case.folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    path, whole = case.folder / "model.safetensors", "model.layers.0.self_attn.k_proj."
    saved = {name: it for name, it in load_file(path).items() if not name.startswith(whole)}
    saved[f"{whole}weight"] = load_file(tmp_path / "plain/model.safetensors")[f"{whole}weight"]
    save_file(saved | {"model.layers.1.mlp.down_proj.bias": torch.zeros(64)}, path)
    with cpu_engine(case.folder) as engine:
        assert_matches(case, engine, TOLERANCE)


@pytest.mark.parametrize(
    ("written", "claimed", "cause"),
    [
        ("awq", {"version": "GEMV"}, "version 'gemv' is not supported"),
        ("awq", {"quant_method": "gptq"}, "don't fit together"),
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ("gptq", {"bits": 3}, "bits 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq", {"group_size": "big"}, "group_size"),
        ("fp8", {"weight_block_size": [16, 16]}, "does not fit weight_block_size"),
        ("fp8", {"quant_method": "awq"}, "F8_E4M3, and no quantization explains"),
    ],
)
def test_what_is_not_as_claimed_is_refused(written, claimed, cause, tmp_path):
    folder, _ = quantize(tiny.save_random(tmp_path / "source"), tmp_path, FORMATS[written])
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= claimed
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=cause):
        cpu_engine(folder).__enter__()
