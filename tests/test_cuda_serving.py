"""Servers with --device cuda, and the transport and the tier that are meant for GPUs."""

import os
import subprocess

import psutil
import pytest
import tiny
import torch
from gpus import HAS_GPU

pytest.importorskip("openai", reason="this host has no web libraries")
pytest.importorskip("fastapi", reason="this host has no web libraries")

from clusters import Cluster, ask, bits, cold_bits, fresh_prompt, interrupted, reuse
from servers import Server, command

CUDA = "--device", "cuda", "--kv-cache-size", "16MiB", "--max-num-seqs", 4
PAIR = "--replicas", 2, "--routing", "round-robin"
GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_random(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def on_cpu(model):
    with Server(model, "--kv-cache-size", "16MiB") as server:
        yield server


def text(answer):
    return answer["choices"][0]["text"]


def test_replicas_share_a_gpu_and_their_blocks_and_outlive_a_kill(model, on_cpu):
    prompt, short, length = (
        fresh_prompt(70),
        fresh_prompt(4),
        {"max_tokens": 400 if HAS_GPU else 16},
    )
    with Cluster(model, *CUDA, *PAIR) as cluster:
        first, second = (cluster.complete(prompt, **GREEDY) for _ in range(2))
        assert text(first) == text(second) == text(on_cpu.complete(prompt, **GREEDY))
        assert reuse(second) == (64, 64)
        choice = cluster.complete(short, structured_outputs={"choice": ["yes", "no"]})
        assert text(choice) in ("yes", "no")
        resumed = interrupted(cluster, short, cluster.kill, temperature=0, **length)
    assert resumed[0][0] == cold_bits(on_cpu, short, temperature=0, **length)[0][0]


@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 4, reason="it takes 4 GPUs")
@pytest.mark.parametrize("layout", ["-tp 2", "-tp 2 -pp 2"])
def test_several_ranks(model, on_cpu, layout):
    prompt = fresh_prompt(20)
    with Server(model, *CUDA, *layout.split()) as server:
        assert text(server.complete(prompt, **GREEDY)) == text(on_cpu.complete(prompt, **GREEDY))


@pytest.mark.parametrize(
    ("device", "cause"), [("cuda", "finds no cuda device"), ("npu", "has no device 'npu'")]
)
def test_a_device_that_is_not_there(model, device, cause):
    hidden = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    serve = command(model, "--port", 0, "--device", device)
    done = subprocess.run(serve, env=hidden, capture_output=True, text=True)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_evicted_blocks_come_back_from_the_hosts_memory(random_model):
    flags = "--kv-cache-size", "1MiB", "--max-model-len", 400, "--kv-offloading-size", 0.01
    with Server(random_model, *flags) as server:
        prompt, blocks = fresh_prompt(100), server.replicas()[0]["blocks_total"]
        first = ask(server, prompt)
        for _ in range(blocks):
            ask(server, fresh_prompt(70))
        again = ask(server, prompt)
    assert (reuse(again), bits(again["choices"])) == ((96, 96), bits(first["choices"]))


def test_nixl_moves_blocks_between_layouts_on_loopback_and_outlives_a_kill(random_model, cold):
    flags = "--prefill", 1, "--decode", 1, "--prefill-pp", 2, "--kv-cache-size", "64MiB"
    with Cluster(random_model, *flags, "--kv-transport", "nixl") as cluster:
        for _ in range(2):
            cluster.wait_until_ready()
            answer = ask(cluster, prompt := fresh_prompt(200))
            assert (reuse(answer), bits(answer["choices"])) == ((0, 192), cold_bits(cold, prompt))
            (decoder,) = map(psutil.Process, cluster.replica("replica-1")["pids"])
            links = decoder.net_connections("inet")
            assert {it.laddr.ip for it in links} == {"127.0.0.1"}
            assert any(it.status == psutil.CONN_ESTABLISHED for it in links)
            cluster.kill("replica-0")
