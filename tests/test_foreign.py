"""Models that run their `transformers` definitions: what is refused, and real servers."""

import json
import subprocess

import pytest
import tiny
import torch
import transformers
from checker import PROMPT, assert_matches, text_case
from engines import cpu_engine
from servers import Server, command

from paceline.errors import StartupError
from paceline.models.hub import locate

OWN_CODE = """
import pathlib
import torch
import transformers

pathlib.Path({witness!r}).touch()

class OwnConfig(transformers.GraniteConfig):
    model_type = "own"

class OwnForCausalLM(transformers.GraniteForCausalLM):
    config_class = OwnConfig
"""
NEO = {"attention_types": [[["global", "local"], 1]]}
REFUSED = {
    "mamba": ({}, "layers of the type|don't each attend"),
    "bloom": ({}, "in its own way"),
    "gpt_neo": (NEO, "in its own way"),
    "gpt_oss": ({"num_local_experts": 4, "head_dim": 16}, "attention sinks"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "layers of the type conv"),
    "bert": ({}, "mask of its own"),
    "roberta": ({"is_decoder": True}, "count positions from 0"),
    "pegasus": ({"dtype": torch.bfloat16, "decoder_layers": 2}, "place in the batch"),
}


@pytest.mark.parametrize("family", REFUSED)
def test_one_that_would_be_wrong_is_refused_with_the_reason(family, tmp_path):
    settings, reason = REFUSED[family]
    tiny.save_random(tmp_path, family, **settings)
    with pytest.raises(StartupError, match=f"{family} model can't be served.*({reason})"):
        cpu_engine(tmp_path).__enter__()


def test_a_folders_own_code_runs_only_with_consent(tmp_path):
    folder, witness = tiny.save_random(tmp_path / "model", "granite"), tmp_path / "ran"
    case = text_case(tiny.save_random(tmp_path / "twin", "granite"))
    (folder / "own.py").write_text(OWN_CODE.format(witness=str(witness)))
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {
        "AutoConfig": "own.OwnConfig",
        "AutoModelForCausalLM": "own.OwnForCausalLM",
    }
    (folder / "config.json").write_text(json.dumps(config))
    with cpu_engine(folder, trust_remote_code=True) as engine:  # transformers has this family
        assert_matches(case, engine)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    refused = subprocess.run(command(folder, "--port", 0), capture_output=True, text=True)
    assert "--trust-remote-code" in refused.stderr
    assert not witness.exists()

    modules = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    with Server(folder, "--trust-remote-code", "-pp", 2, env=modules) as server:
        answer = server.complete(PROMPT, max_tokens=0, echo=True, logprobs=0)
    scores = torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"][1:])
    torch.testing.assert_close(scores, case.reference(tuple(PROMPT)), atol=2e-4, rtol=0)
    assert witness.exists()


def test_the_message_names_a_port(tmp_path):
    (folder := tmp_path / "InternVL3-1B").mkdir()
    (folder / "config.json").write_text('{"model_type": "internvl_chat"}')
    with pytest.raises(StartupError, match="InternVL3-1B-hf"):
        locate(str(folder), None, 1)


@pytest.mark.slow
def test_real_gpt2_through_a_server():
    name, text = "openai-community/gpt2", "The capital of France is"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    expected = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, -12:].tolist()
    with Server(name) as server:
        answer = server.complete(
            text, max_tokens=12, temperature=0, logprobs=0, return_tokens_as_token_ids=True
        )
    assert answer["choices"][0]["logprobs"]["tokens"] == [f"token_id:{it}" for it in expected]
