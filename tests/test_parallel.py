"""One model over several ranks on this host."""

import os
import pickle
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import psutil
import pytest
import tiny
import torch
from clusters import (
    LONG,
    SAMPLED,
    Cluster,
    ask,
    assert_close,
    bits,
    cold_bits,
    fresh_prompt,
    interrupted,
    reuse,
)
from servers import SMOL_135M, Server, command, is_gone, wait_until

from paceline.models.hub import locate

TEXT = " ".join(topics["assignment"].split())
PROMPTS = [TEXT[start : start + size] for start, size in [(0, 3000), (3000, 30), (4000, 400)]]
SHORT = {"max_tokens": 24}
SLIM = 0.76  # of bf16 weights, in memory


def score(server, prompt):
    return server.complete(prompt, max_tokens=0, echo=True, logprobs=0)["choices"][0]


def assert_continues_alike(ours, theirs):
    """Two greedy answers: the same tokens, and scores that differ by no more than rounding."""
    assert ours["choices"][0]["text"] == theirs["choices"][0]["text"]
    assert_close(ours["choices"][0], theirs["choices"][0], 1e-4)


def held_weights(pid):
    maps = psutil.Process(pid).memory_maps()
    return sum(it.rss for it in maps if "paceline-weights" in it.path)


@pytest.fixture(scope="module")
def one_rank():
    with Server(SMOL_135M) as server:
        return score(server, PROMPTS[0]), [cold_bits(server, it, **SHORT) for it in PROMPTS]


@pytest.mark.parametrize(
    ("tp", "pp", "largest_share"), [pytest.param(1, 2, 0.7, marks=pytest.mark.slow), (2, 2, 0.4)]
)
def test_a_real_model_matches_one_rank_and_itself(one_rank, tp, pp, largest_share):
    with Cluster(SMOL_135M, "-tp", tp, "-pp", pp) as server:
        assert_close(score(server, PROMPTS[0]), one_rank[0], 0.02)
        alone = [cold_bits(server, prompt, **SHORT) for prompt in PROMPTS]
        assert tp > 1 or alone == one_rank[1]

        for is_cached in (False, True):
            with ThreadPoolExecutor() as pool:
                answers = list(
                    pool.map(lambda it: ask(server, it, cache_salt="s", **SHORT), PROMPTS)
                )
            assert [bits(answer["choices"]) for answer in answers] == alone
            assert bool(reuse(answers[0])[0]) == is_cached

        (replica,) = server.replicas()
        size = SLIM * (locate(SMOL_135M, None, 1) / "model.safetensors").stat().st_size
        assert size / tp / pp < max(map(held_weights, replica["pids"])) < largest_share * size

        with server.fault("slow-steps"):
            resumed = interrupted(server, PROMPTS[2], lambda it: server.kill(it, rank=-1), **SHORT)
        assert resumed == alone[2]
        assert server.metric("migrations_total") == 1
        assert all(map(is_gone, replica["pids"]))
        assert f"rank {tp * pp - 1} ended (Killed)" in server.log
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def pair(random_model):
    with Cluster(random_model, "-tp", 2, "-pp", 2, "--max-num-seqs", 4) as server:
        yield server
        assert "Traceback" not in server.log


def test_nothing_listens_beyond_loopback_and_junk_does_no_harm(pair):
    prompt, pids = fresh_prompt(50), pair.replicas()[0]["pids"]
    expected = cold_bits(pair, prompt)
    sockets = [it for pid in pids for it in psutil.Process(pid).net_connections("inet")]
    assert {it.laddr.ip for it in sockets} == {"127.0.0.1"}
    for port in {it.laddr.port for it in sockets if it.status == psutil.CONN_LISTEN}:
        for junk in (b"", bytes(3), bytes(64), os.urandom(5000), pickle.dumps(1)):
            with socket.create_connection(("127.0.0.1", port)) as link:
                link.sendall(junk)
    assert cold_bits(pair, prompt) == expected
    assert pair.replicas()[0]["pids"] == pids


def test_hang_ups_with_steps_in_flight_leave_nothing_behind(pair):
    prompt = fresh_prompt(100)
    expected = cold_bits(pair, prompt, **LONG)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(cold_bits, pair, prompt, **LONG)
        for length in (5, 3000, 50, 3000):
            with pair.stream(prompt=fresh_prompt(length), **SAMPLED | LONG | {"n": 5}):
                time.sleep(0.05)
    assert answer.result() == expected
    pair.wait_until_idle()


@pytest.mark.slow
def test_it_idles_past_every_time_limit_without_spinning(pair):
    processes = [psutil.Process(pid) for pid in pair.replicas()[0]["pids"]]
    time.sleep(3)
    before = sum(sum(it.cpu_times()[:2]) for it in processes)
    time.sleep(30)
    assert sum(sum(it.cpu_times()[:2]) for it in processes) - before < 3
    assert ask(pair, fresh_prompt(10))["usage"]["completion_tokens"] == 12
    assert pair.metric("replica_restarts_total") == 0


def test_a_frozen_rank_takes_its_replica_down(pair):
    prompt = fresh_prompt(100)
    expected = cold_bits(pair, prompt, **LONG)
    with pair.fault("slow-steps"):
        assert interrupted(pair, prompt, lambda it: pair.kill(it, signal.SIGSTOP, 2)) == expected
    assert "heartbeat of rank 2 stopped" in pair.replicas()[0]["last_error"]


def test_a_rank_that_hangs_with_its_heart_beating_does_too(pair):
    prompt, pids = fresh_prompt(100), pair.replicas()[0]["pids"]
    expected = cold_bits(pair, prompt)
    with pair.fault(f"stuck-step-{pids[1]}"):
        assert cold_bits(pair, prompt) == expected
    assert "no progress" in pair.replicas()[0]["last_error"]
    assert all(map(is_gone, pids))


def test_no_rank_outlives_the_gateway(random_model):
    with Server(random_model, "-tp", 2) as server:
        pids = server.replicas()[0]["pids"]
        os.kill(pids[1], signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: all(map(is_gone, pids)), 10)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """In fp32, so that rounding can't hide a misplaced head. Its layers are in two groups."""
    windows = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 2}
    folder = tmp_path_factory.mktemp("exact")
    tiny.save_random(folder, "qwen2", torch.float32, num_hidden_layers=5, **windows)
    with Server(folder) as server:
        yield folder, server


@pytest.mark.parametrize(
    "flags",
    [["--decode-tp", 4], ["--prefill-tp", 2, "--decode-pp", 2, "--kv-transport", "tcp"]],
    ids=["tp1 to tp4", "tp2 to pp2"],
)
def test_prefill_and_decode_in_different_layouts(exact, flags):
    folder, reference = exact
    with Server(folder, "--prefill", 1, "--decode", 1, *flags) as server:
        for prompt in (fresh_prompt(100), fresh_prompt(900)):
            answer = ask(server, prompt, temperature=0)
            assert reuse(answer) == (0, (len(prompt) - 1) // 32 * 32)
            assert_continues_alike(answer, ask(reference, prompt, temperature=0))
        assert server.metric("kv_pull_fallbacks_total") == 0
        server.wait_until_idle()


@pytest.mark.slow
def test_one_layout_reads_what_another_left_on_disk(exact, tmp_path):
    (folder, reference), earlier = exact, None
    for flags in (["-tp", 3], ["-pp", 3], []):
        with Server(folder, "--kv-disk", tmp_path, *flags) as server:
            if earlier:
                answer = ask(server, earlier, temperature=0)
                assert reuse(answer) == (288, 288)
                assert_continues_alike(answer, ask(reference, earlier, temperature=0))
            ask(server, earlier := fresh_prompt(300))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-pp", 3], "the model has 2 layers"),
        (["--decode-tp", 2], "needs --prefill"),
        (["--ray-address", "local"], "HOST:PORT"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(random_model, flags, cause):
    serve = command(random_model, "--port", 0, *flags)
    result = subprocess.run(
        serve, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"}
    )
    assert result.returncode
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
