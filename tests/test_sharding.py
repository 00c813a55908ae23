"""How a model is divided, and that its shards compute the whole."""

from pathlib import Path

import pytest
import tiny
from engines import cpu_engine, parallel_engine, random_prompt, request, run
from hypothesis import given
from hypothesis import strategies as st

from paceline.engine.loader import Ties, load_stage
from paceline.errors import StartupError
from paceline.models.architecture import Architecture
from paceline.models.sharding import shards
from paceline.settings import EngineOptions, Shape

sizes = st.integers(1, 9)


@given(sizes, sizes, sizes, sizes, sizes, st.integers(81, 9000), st.integers(600, 90000))
def test_shards_cover_the_model_once(kv_heads, group, layers, tp, pp, intermediate, vocabulary):
    heads = kv_heads * group
    model = Architecture(
        vocabulary, 64, intermediate, heads, kv_heads, 8, 0, True, (None,) * layers
    )
    if tp > heads or pp > layers:
        with pytest.raises(StartupError, match="too large"):
            shards(model, Shape(tp, pp))
        return
    every = shards(model, Shape(tp, pp))
    assert [i for it in reversed(every[::tp]) for i in it.layers] == list(range(layers))
    for name, size in [
        ("heads", heads),
        ("intermediate", intermediate),
        ("vocabulary", vocabulary),
    ]:
        assert [i for it in every[:tp] for i in getattr(it, name)] == list(range(size))
    for it in every:
        assert min(map(len, (it.layers, it.heads, it.intermediate, it.vocabulary))) > 0
        assert {head // group for head in it.heads} == set(it.kv_heads)
        assert it.vocabulary.start % 64 == 0


@pytest.mark.parametrize("back_end", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("tp", "settings"),
    [
        (2, {"attention_bias": True, "mlp_bias": True, "intermediate_size": 75}),
        (3, {"family": "qwen3", "head_dim": 24, "tie_word_embeddings": True}),
        (5, {"family": "qwen2", "hidden_size": 96, "num_attention_heads": 6}),
    ],
)
def test_ranks_together_compute_what_one_does(tmp_path, back_end, tp, settings):
    folder = tiny.save_random(tmp_path, **settings)
    asked = request(0, random_prompt(70), 3, temperature=0, prompt_logprobs=0)
    with parallel_engine(folder, tp, back_end) as engine:
        (ours,) = run(engine, [asked], 48)
    with cpu_engine(folder) as whole:
        (theirs,) = run(whole, [asked])
    assert ours.tokens == theirs.tokens
    scores = [[it.chosen for it in result.prompt_logprobs] for result in (ours, theirs)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_a_rank_reads_only_its_share(tmp_path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    folder = tiny.save_random(
        tmp_path, hidden_size=256, intermediate_size=4096, num_hidden_layers=4
    )
    for _ in range(2):  # the first time imports libraries
        before = bytes_read()
        load_stage(folder, EngineOptions(shape=Shape(2, 2), rank=1), Ties())
    assert bytes_read() - before < 0.3 * (folder / "model.safetensors").stat().st_size
