"""Whole tiny models through the GPU's back end, with no server."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from checker import assert_matches, text_case
from engines import copy_blocks, load_engine, pull_everything, random_prompt, request, run
from gpus import DEVICE, gpu_engine, needs_gpu

import paceline
from paceline.engine.room import device_bytes
from paceline.engine.sequence import Sequence
from paceline.errors import StartupError
from paceline.kernels.device import Device
from paceline.kernels.reference import ReferenceOps
from paceline.kv.device_store import DeviceStore
from paceline.kv.groups import LayerGroups
from paceline.kv.store import BlockStore
from paceline.memory import anonymous_file
from paceline.protocol import Move
from paceline.settings import Budget, EngineOptions, Network

ONE_LAYER = {"num_hidden_layers": 1}
FAMILIES = {
    "qwen3": {
        "head_dim": 24,
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "gemma2": {"head_dim": 16, "sliding_window": 20, **ONE_LAYER},
    "deepseek_v3": {"q_lora_rank": 24, **tiny.DEEPSEEK, **tiny.SMALL_LATENT},
    "granite": ONE_LAYER,  # through its `transformers` definition
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_random(tmp_path_factory.mktemp("model"), **ONE_LAYER)


def reference_engine(folder, **options):
    return load_engine(folder, EngineOptions(**options), ReferenceOps(torch.float32))


def answers(results):
    return [(it.tokens, it.finish) for it in results]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(family, tmp_path):
    folder = tiny.save_random(tmp_path, family, **FAMILIES[family])
    assert_matches(text_case(folder, random_prompt(35)), engine := gpu_engine(folder), 5e-4)
    asked = [request(0, random_prompt(3), 5, temperature=0)]  # with no logprobs, it may go ahead
    assert answers(run(engine, asked)) == answers(run(reference_engine(folder), asked))


@needs_gpu
def test_bf16_and_a_long_prompt(tmp_path):
    folder = tiny.save_random(tmp_path, dtype=torch.bfloat16, head_dim=128)
    assert_matches(text_case(folder), gpu_engine(folder), 0.3)


def test_rounded_weights(model):
    scoring = [request(0, random_prompt(20), 0, prompt_logprobs=0)]
    engines = gpu_engine(model, rounding="int4"), reference_engine(model, rounding="int4")
    ours, theirs = ([it.chosen for it in run(it, scoring)[0].prompt_logprobs] for it in engines)
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_steps_that_are_queued_ahead_give_the_same_tokens(model):
    asked = [
        request(it, random_prompt(27 + it, it), 5 + 2 * it, seed=it, top_k=9) for it in range(3)
    ]
    stop = run(reference_engine(model), asked)[2].tokens[5]
    asked[2] = request(2, random_prompt(29, 2), 9, seed=2, top_k=9, stop_tokens=frozenset([stop]))
    engine, steps = gpu_engine(model, speculate=False), []
    engine.on_step = steps.append
    assert answers(run(engine, asked)) == answers(run(reference_engine(model), asked))
    assert sum("fed" in it.arrays for it in steps) >= 4
    assert engine.scheduler.pool.in_use == 0


def test_a_newcomer_and_a_cancellation_while_a_step_is_ahead(model):
    first, second = (request(it, random_prompt(5, it), 6, temperature=0) for it in range(2))
    engine = gpu_engine(model, speculate=False)
    engine.scheduler.add(Sequence(first))
    engine.step()
    engine.step()
    assert engine.scheduler.in_flight
    engine.scheduler.remove(first.id)
    assert answers(run(engine, [second])) == answers(run(reference_engine(model), [second]))
    assert engine.scheduler.pool.in_use == 0


def test_penalties_a_bias_and_guesses(model):
    fields = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "min_tokens": 2}
    asked = [
        request(0, random_prompt(6), 4, logit_bias={7: 2.0}, stop_tokens=frozenset([7]), **fields),
        request(1, [9] * 15, 12, logit_bias={9: 100.0}),
    ]
    engine = gpu_engine(model)
    engine.pacer.least_chance = lambda streams: 0.1
    assert answers(run(engine, asked)) == answers(run(reference_engine(model), asked))


def test_blocks_that_are_pulled_give_the_cold_answer(model):
    asked, source, engine = [request(0, random_prompt(40), 3)], gpu_engine(model), gpu_engine(model)
    cold, engine.stages = run(source, asked), [engine.stage]
    pull_everything(source, engine)
    pulled = run(engine, asked)
    assert (answers(pulled), pulled[0].cached_tokens) == (answers(cold), 32)


@pytest.mark.parametrize("unix", [True, False])
@pytest.mark.parametrize("route", ["gpu gpu", "gpu host", "host gpu"])
def test_a_part_of_each_block_moves_between_any_memories(route, unix):
    groups, network = (
        LayerGroups([8, 8, None, 8, 8, None, 8]),
        Network(b"", unix=unix, tcp=not unix),
    )
    parts = groups.part(range(7), range(3), 4), groups.part(range(1, 5), range(1, 3), 4)
    theirs, ours = (
        DeviceStore(DEVICE, 4, part) if kind == "gpu" else BlockStore(anonymous_file("t"), 4, part)
        for kind, part in zip(route.split(), parts, strict=True)
    )
    torch.as_tensor(theirs.bytes).random_(256)
    DEVICE.wait()
    moves = [Move(group, group, 3 - group) for group in range(len(groups.windows))]
    copy_blocks([theirs], ours, moves, network)
    for it in moves:
        arrived = ours.read(it.destination, it.group, ours.part)
        assert np.array_equal(arrived, theirs.read(it.source, it.group, ours.part))


def test_a_device_with_no_back_end_runs_the_reference(model):
    engine = load_engine(model, EngineOptions(kv_cache_bytes=1 << 24), device=Device(DEVICE.place))
    assert type(engine.stage.ops) is ReferenceOps
    assert_matches(text_case(model), engine, 5e-4)


def test_ranks_on_one_gpu_divide_what_is_free():
    def pool(seat, free, asked=None):
        gpu = SimpleNamespace(name="GPU", count=2, memory=lambda: (free, 1000))
        return device_bytes(EngineOptions(budget=Budget(0, 3, seat=seat)), gpu, 100, asked)

    assert [pool(0, 1000), pool(1, 1000), pool(2, 300), pool(1, 1000, 7)] == [350, 800, 200, 7]
    with pytest.raises(StartupError, match="not enough memory on GPU"):
        pool(0, 1000, 400)


def test_every_kernel_compiles_for_sm_90():
    script = Path(__file__).with_name("compile_for_gpu.py")
    output = subprocess.check_output(
        [sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "0"}
    )
    kernels = json.loads(output)
    sources = "".join(map(Path.read_text, Path(paceline.__file__).parent.glob("kernels/cuda/*.py")))
    assert {it["name"] for it in kernels} == set(re.findall(r"^ +(_\w+)\[.*\]\(", sources, re.M))
    for it in kernels:
        assert it["shared"] <= 99 << 10, it  # all that a block may have on a desktop GPU
        assert it["multiplies_tiles"] == (it["name"] in ("_attend", "_multiply")), it
        assert it["loads_vectors"], it


def test_the_gpu_benchmark_runs_with_no_web_library():
    script = Path(__file__).parents[1] / "benchmarks/gpu.py"
    absent = [
        "fastapi",
        "uvicorn",
        "uvloop",
        "pydantic",
        "openai",
        "aiohttp",
        "llguidance",
        "numba",
    ]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        f"sys.path.insert(0, {str(script.parent)!r}); sys.argv[1:] = ['tiny']\n"
        "import gpu; gpu.main()"
    )
    table = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert table.count("| tiny |") == 4
