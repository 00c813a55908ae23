"""--quantization: weights that are rounded at load."""

from pydoc_data.topics import topics

import pytest
import tiny
import torch
import transformers
from checker import generate, text_case
from engines import cpu_engine, load_engine, parallel_engine, random_prompt, request, run
from quantizer import FORMATS, quantize
from servers import SMOL_135M, Server

from paceline.errors import StartupError
from paceline.kernels.reference import ReferenceOps
from paceline.models.hub import locate
from paceline.models.weights import Weights
from paceline.settings import EngineOptions

MODELS = {
    "tied": {"hidden_size": 192, "intermediate_size": 330, "tie_word_embeddings": True},
    "fused": {"family": "phi3", "pad_token_id": 0},
    "experts": {"family": "deepseek_v3", "q_lora_rank": 24, **tiny.DEEPSEEK, **tiny.SMALL_LATENT},
}


@pytest.mark.parametrize("rounding", ["int8", "int4"])
@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_follow_the_reference_and_give_the_same_bits(name, rounding, tmp_path):
    folder = tiny.save_random(tmp_path, dtype=torch.bfloat16, **MODELS[name])
    scoring = [request(0, random_prompt(200), 0, prompt_logprobs=0)]
    asked = [request(it, random_prompt(9 + 40 * it, it), logprobs=0) for it in range(8)]

    def scores(engine):
        return torch.tensor([it.chosen for it in run(engine, scoring)[0].prompt_logprobs])

    options = EngineOptions(rounding=rounding, dtype="float32")
    expected = scores(load_engine(folder, options, ReferenceOps(torch.float32)))
    with (
        cpu_engine(folder, rounding=rounding, threads=1) as one,
        cpu_engine(folder, rounding=rounding) as two,
        parallel_engine(folder, 2, rounding=rounding) as pair,
    ):
        assert (scores(one) - expected).abs().median() < 0.08
        assert (scores(pair) - expected).abs().median() < 0.08
        alone = [run(one, [it], 7)[0].logprobs for it in asked]
        assert alone == [it.logprobs for it in run(two, asked, 576)]


@pytest.mark.parametrize(("rounding", "error", "share"), [("int8", 0.13, 0.54), ("int4", 0.6, 0.4)])
def test_real_weights_stay_near_their_own_logprobs(rounding, error, share):
    folder = locate(SMOL_135M, None, 1)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(topics["types"][:600])
    case = text_case(folder, prompt)
    with cpu_engine(folder, rounding=rounding) as engine:
        (tokens, ours), held = generate(engine, case), engine.stage.ops._packer._used
    assert (ours - case.reference(tokens)).abs().mean() < error
    assert held < share * (folder / "model.safetensors").stat().st_size
    assert Weights(folder, print, rounding).size(torch.bfloat16) == pytest.approx(held, rel=0.01)


def test_replicas_share_rounded_weights_and_blocks(random_model):
    flags = "--quantization", "int4", "--replicas", 2, "--routing", "round-robin"
    with Server(random_model, *flags, "--kv-cache-size", "64MiB") as server:
        first, second = (server.complete(random_prompt(100), seed=1, logprobs=0) for _ in range(2))
        assert "(bfloat16 and int4 on cpu" in server.log
    assert first["choices"] == second["choices"]
    assert second["usage"]["prompt_tokens_details"]["pulled_tokens"] == 96


def test_what_cannot_be_rounded_is_refused(tmp_path):
    packed, _ = quantize(tiny.save_random(tmp_path / "source"), tmp_path, FORMATS["gptq"])
    with pytest.raises(StartupError, match="already quantized, by gptq"):
        cpu_engine(packed, rounding="int8").__enter__()
    with pytest.raises(StartupError, match="needs a native family, and granite is not"):
        cpu_engine(tiny.save_random(tmp_path / "other", "granite"), rounding="int8").__enter__()
