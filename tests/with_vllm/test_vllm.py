"""Real vLLM on the CPU, against transformers. `make test-vllm` runs these."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest
import tiny
import torch
import transformers
from adapters import save_adapter
from clusters import Cluster, fresh_prompt, reuse
from peft import PeftModel
from servers import SMOL_VLM, Server, events, is_gone, wait_until
from tiny_vision import data_url, noise, saved

VLLM = "--engine", "vllm", "--engine-arg", "enforce-eager=true", "--kv-cache-size", "256MiB"
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1}
GREEDY |= {"return_tokens_as_token_ids": True}
SCHEMA = {"type": "object", "properties": {"pet": {"enum": ["cat", 7]}}, "required": ["pet"]}
SCHEMA |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 128, "max_position_embeddings": 4096}
    return tiny.save_random(tmp_path_factory.mktemp("model"), **sizes)


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def adapter(folder, tmp_path_factory):
    return save_adapter(folder, tmp_path_factory.mktemp("adapter"), rank_pattern={"q_proj": 2})


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("disk")


@pytest.fixture(scope="module")
def cluster(folder, disk, adapter, tmp_path_factory):
    flags = "--prefill", 1, "--decode", 2, "--routing", "round-robin", "--kv-disk", disk
    flags += "--lora-modules", f"tuned={adapter}"
    with Cluster(folder, *VLLM, *flags, "--state-dir", tmp_path_factory.mktemp("state")) as server:
        yield server
        family = psutil.Process(server.process.pid).children(recursive=True)
    wait_until(lambda: all(is_gone(it.pid) for it in family), 20)


def scale(cluster, **counts):
    cluster.wait_until_ready()
    assert cluster.http.post("/v1/models/m/scale", json=counts).status_code == 200


def assert_is_greedy(model, prompt, choices, tolerance=2e-3):
    """Each token is the likeliest within rounding, and has the model's own logprob."""
    logprobs = [it["logprobs"] for it in choices]
    tokens = [int(it.removeprefix("token_id:")) for own in logprobs for it in own["tokens"]]
    with torch.inference_mode():
        rows = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    chosen = rows[range(len(tokens)), tokens]
    ours = torch.tensor([it for own in logprobs for it in own["token_logprobs"]])
    assert (chosen - ours).abs().max() < tolerance
    assert (rows.max(1).values - chosen).max() < tolerance
    return tokens


def ask(server, model, prompt, /, **fields):
    answer = server.complete(prompt, **GREEDY | fields)
    assert len(assert_is_greedy(model, prompt, answer["choices"])) == 8
    return reuse(answer)


def interrupted(cluster, prompt, interrupt, **fields):
    with cluster.stream(prompt=prompt, **GREEDY | {"max_tokens": 1500} | fields) as response:
        chunks = events(response)
        first = [next(chunks) for _ in range(40)]
        interrupt(response.headers["x-paceline-replica"])
        return [*first, *chunks]


def test_one_prefill_and_two_decoders_answer_twenty_requests(cluster, reference):
    prompts = [fresh_prompt(length) for length in range(200, 400, 10)]
    with ThreadPoolExecutor(5) as pool:
        found = list(pool.map(lambda it: ask(cluster, reference, it), prompts))
    assert found == [(0, (len(it) - 1) // 32 * 32) for it in prompts]
    for decoder in ("replica-1", "replica-2"):
        assert cluster.metric("kv_pulled_bytes_total", replica=decoder, source="replica-0")
    cluster.wait_until_idle()


def test_an_adapter_has_its_own_answers_and_blocks(cluster, folder, adapter, reference):
    base, prompt = transformers.AutoModelForCausalLM.from_pretrained(folder), fresh_prompt(300)
    assert ask(cluster, reference, prompt) == (0, 288)
    assert ask(cluster, PeftModel.from_pretrained(base, adapter), prompt, model="tuned") == (0, 288)


def test_a_prefix_is_pulled_by_a_second_replica(cluster, reference):
    scale(cluster, replicas=3)
    prompt = fresh_prompt(2100)
    assert [ask(cluster, reference, prompt) for _ in range(4)] == [
        (0, 0),
        *[(2080, 2080)] * 2,
        (2080, 0),
    ]
    assert ask(cluster, reference, prompt, cache_salt="other") == (0, 0)


def test_a_failed_load_is_computed_and_poisons_no_cache(cluster, reference):
    prompt = fresh_prompt(1000)
    first = cluster.http.post("/v1/completions", json={"prompt": prompt} | GREEDY)
    others = [
        it["pids"][0]
        for it in cluster.replicas()
        if it["id"] != first.headers["x-paceline-replica"]
    ]
    longer = prompt + fresh_prompt(200)
    with cluster.fault(f"lost-blocks-{others[0]}"), cluster.fault(f"lost-blocks-{others[1]}"):
        assert ask(cluster, reference, longer)[0] < 992
        for delay in range(30):  # a hang-up leaves nobody to compute what failed to load
            with cluster.stream(prompt=prompt + fresh_prompt(1500), **GREEDY):
                time.sleep(delay / 500)
    assert [ask(cluster, reference, longer)[0] >= 992 for _ in range(3)] == [True] * 3


def test_sampling_fields_and_schemas(cluster, reference):
    prompt, seeded = fresh_prompt(20), {"seed": 3, "n": 2, "max_tokens": 20, "ignore_eos": True}
    one, other = (
        [it["text"] for it in cluster.complete(prompt, **seeded)["choices"]] for _ in range(2)
    )
    assert one == other != one[::-1]
    scored = cluster.complete(prompt, **GREEDY | {"echo": True, "max_tokens": 0})["choices"][0]
    rows = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    expected = rows[range(19), prompt[1:]].tolist()
    assert scored["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=2e-3)
    ended = cluster.complete(prompt, logit_bias={tiny.EOS: 100}, min_tokens=3)
    assert (ended["choices"][0]["finish_reason"], ended["usage"]["completion_tokens"]) == (
        "stop",
        4,
    )
    answer = cluster.complete(prompt, structured_outputs={"json": SCHEMA}, ignore_eos=True)[
        "choices"
    ][0]
    jsonschema.validate(json.loads(answer["text"]), SCHEMA)
    assert (
        cluster.complete(prompt, structured_outputs={"choice": ["@content)"]})["choices"][0]["text"]
        == "@content)"
    )


def test_a_leaving_replica_keeps_what_vllm_could_not_resume(cluster):
    prompt, fields = fresh_prompt(50), GREEDY | {"max_tokens": 600, "frequency_penalty": 0.5}
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(cluster.complete, prompt, **fields) for _ in range(3)]
        wait_until(lambda: all(it["running"] for it in cluster.replicas()))
        scale(cluster, replicas=2)
    assert [it.result()["usage"]["completion_tokens"] for it in answers] == [600] * 3


def test_a_kill_mid_stream_loses_and_repeats_no_token(cluster, reference):
    prompt = fresh_prompt(100)
    *chunks, last = interrupted(
        cluster, prompt, cluster.kill, stream_options={"include_usage": True}
    )
    choices = [it["choices"][0] for it in chunks]
    assert len(assert_is_greedy(reference, prompt, choices)) == 1500
    assert (choices[-1]["finish_reason"], last["usage"]["total_tokens"]) == ("length", 1600)
    assert cluster.metric("migrations_total") >= 1


def test_a_frozen_engine_is_a_dead_replica_and_penalties_end_in_a_clear_error(cluster):
    cluster.wait_until_ready()
    family = []

    def freeze(name):
        family.extend(psutil.Process(cluster.replica(name)["pids"][0]).children(recursive=True))
        os.kill(family[-1].pid, signal.SIGSTOP)

    last = interrupted(cluster, fresh_prompt(100), freeze, presence_penalty=0.5)[-1]
    assert "send the request again" in last["error"]["message"]
    wait_until(lambda: all(is_gone(it.pid) for it in family), 20)


def test_the_disk_outlasts_every_replica_and_is_not_the_native_engines(
    cluster, folder, disk, reference
):
    prompt, files = fresh_prompt(330), len(list(disk.rglob("*-0")))
    ask(cluster, reference, prompt)
    wait_until(lambda: len(list(disk.rglob("*-0"))) >= files + 10)
    for replica in cluster.replicas():
        if replica["state"] == "ready":  # its engine dies, and our own process does not
            psutil.Process(replica["pids"][0]).children(recursive=True)[-1].kill()
            wait_until(lambda it=replica: cluster.replica(it["id"])["pids"] != it["pids"])
    before = cluster.metric("kv_hit_tokens_total", source="disk")
    assert ask(cluster, reference, prompt) == (320, 320)
    assert cluster.metric("kv_hit_tokens_total", source="disk") == before + 320
    assert cluster.http.delete("/v1/models/m").status_code == 200
    with Server(folder, "--kv-disk", disk) as native:
        assert [ask(native, reference, prompt) for _ in range(2)] == [(0, 0), (320, 0)]


def test_tensor_parallel_prefill_feeds_a_pipeline(folder, reference):
    layout = "--prefill", 1, "--decode", 1, "--prefill-tp", 2, "--decode-pp", 2
    # On a CPU, vLLM's pipelines fail unless the model is traced.
    traced = "--engine-arg", 'compilation_config={"mode": 2, "backend": "eager"}'
    with Server(
        folder, "--engine", "vllm", "--kv-cache-size", "256MiB", *traced, *layout
    ) as server:
        prompt = fresh_prompt(300)
        assert ask(server, reference, prompt) == (0, 288)


def test_images_are_seen_as_the_native_engine_sees_them():
    flags = "--dtype", "float32", "--mm-processor-kwargs", '{"do_image_splitting": false}'
    flags += "--max-model-len", 1024

    def described(server, seed):
        image = {"type": "image_url", "image_url": {"url": data_url(saved(noise(60, 40, seed)))}}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]
        body = {"messages": messages, "temperature": 0, "max_tokens": 3, "logprobs": True}
        answer = server.http.post("/v1/chat/completions", json=body).json()
        assert "error" not in answer
        return [it["logprob"] for it in answer["choices"][0]["logprobs"]["content"]], reuse(answer)[
            0
        ]

    with Server(SMOL_VLM, *flags) as native:
        expected = [described(native, seed)[0] for seed in (1, 2)]
    with Server(SMOL_VLM, *flags, *VLLM) as server:
        scores, cached = zip(*(described(server, seed) for seed in (1, 2, 1)), strict=True)
    assert cached == (0, 0, 64)
    for ours, theirs in zip(scores, [*expected, expected[0]], strict=True):
        assert ours == pytest.approx(theirs, abs=0.02)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [("trust_remote=true", "no argument 'trust_remote'"), ("seed=1.5", "invalid int value")],
)
def test_an_argument_that_vllm_refuses_is_named(folder, argument, cause):
    with Server(None) as server:
        assert cause in server.launch(folder, "m", engine="vllm", engine_arg=[argument]).text
