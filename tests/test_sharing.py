"""Replicas that pull each other's blocks."""

import contextlib
import os
import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tiny
from clusters import SAMPLED, Cluster, ask, bits, cold_bits, fresh_prompt, reuse
from servers import wait_until

BLOCKS = 64


@pytest.fixture(scope="module", params=["auto", "tcp"])
def pair(request, random_model):
    flags = "--replicas", 2, "--routing", "round-robin", "--kv-transport", request.param
    size = "--kv-cache-size", BLOCKS * 12288
    keys = "--api-key", "one", "--api-key", "two"
    with Cluster(
        random_model, *flags, *size, *keys, key="one", env={"PYTHONHASHSEED": "random"}
    ) as pair:
        assert [replica["blocks_total"] for replica in pair.replicas()] == [BLOCKS] * 2
        yield pair
        pair.wait_until_idle()
        assert "Traceback" not in pair.log


@pytest.mark.parametrize("n", [1, 3])
def test_a_pulled_answer_is_the_same_bits(pair, cold, n):
    prompt, before = fresh_prompt(300), pair.metric("kv_hit_tokens_total", source="peer")
    assert reuse(ask(pair, prompt)) == (0, 0)
    pulled = ask(pair, prompt, n=n)
    assert reuse(pulled) == (288, 288)
    assert bits(pulled["choices"]) == cold_bits(cold, prompt, n=n)
    assert pair.metric("kv_hit_tokens_total", source="peer") >= before + 288
    assert reuse(ask(pair, prompt)) == reuse(ask(pair, prompt)) == (288, 0)


def test_an_answers_blocks_are_pulled_for_the_next_turn(pair, cold):
    prompt = fresh_prompt(40)
    tokens = ask(pair, prompt, max_tokens=100)["choices"][0]["logprobs"]["tokens"]
    prompt += [int(token.removeprefix("token_id:")) for token in tokens] + [5]
    answer = ask(pair, prompt)
    assert reuse(answer) == (128, 128)
    assert bits(answer["choices"]) == cold_bits(cold, prompt)


def test_keys_and_salts_share_nothing(pair):
    prompt, other = fresh_prompt(100), {"Authorization": "Bearer two"}
    answers = [
        ask(pair, prompt),
        ask(pair, prompt, headers=other),
        ask(pair, prompt, cache_salt="s"),
    ]
    assert list(map(reuse, answers)) == [(0, 0)] * 3
    assert reuse(ask(pair, prompt)) == (96, 96)


def test_a_burst_on_a_cold_prefix_is_computed_once(pair):
    prefix, before = fresh_prompt(640), pair.metric("computed_tokens_total")
    with pair.fault("slow-steps"), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda last: ask(pair, [*prefix, last], max_tokens=1), range(2, 10)))
    assert pair.metric("computed_tokens_total") - before == 640 + 8


def test_a_block_that_its_holder_has_evicted_is_computed(pair, cold):
    prompt, before = fresh_prompt(200), pair.metric("kv_pull_fallbacks_total")
    with pair.fault("hidden-evictions"):
        ask(pair, prompt)
        for _ in range(2):
            ask(pair, fresh_prompt(BLOCKS * 32 - 12))
        answer = ask(pair, prompt)
    assert reuse(answer) == (0, 0)
    assert bits(answer["choices"]) == cold_bits(cold, prompt)
    assert pair.metric("kv_pull_fallbacks_total") == before + 1


def test_a_stuck_pull_delays_nobody_else_and_its_late_writes_harm_nobody(pair, cold):
    stuck, other = fresh_prompt(700), fresh_prompt(900)
    ask(pair, stuck)
    with pair.fault("slow-steps"), ThreadPoolExecutor(2) as pool:
        with pair.fault("stuck-pull") as reached:
            with pair.stream(prompt=stuck, **SAMPLED):
                reached()
            # Under two salts, so that each replica computes one in the blocks that it has left.
            later = [
                pool.submit(ask, pair, other, max_tokens=300, cache_salt=salt) for salt in "ab"
            ]
            wait_until(lambda: all(replica["running"] for replica in pair.replicas()))
        for answer in later:
            assert bits(answer.result()["choices"]) == cold_bits(cold, other, max_tokens=300)
    pair.wait_until_idle()


def test_a_late_pull_is_a_miss(pair, cold):
    prompt = fresh_prompt(200)
    ask(pair, prompt)
    with pair.fault("stuck-pull"):
        answer = ask(pair, prompt)
    assert reuse(answer) == (0, 0)
    assert bits(answer["choices"]) == cold_bits(cold, prompt)
    pair.wait_until_idle()


def test_internal_sockets_are_local_and_refuse_junk(pair):
    addresses = set()
    for replica in pair.replicas():
        for connection in psutil.Process(replica["pids"][0]).net_connections("all"):
            if connection.status == psutil.CONN_LISTEN:
                assert connection.laddr.ip == "127.0.0.1"
                addresses.add((socket.AF_INET, tuple(connection.laddr)))
            elif connection.family == socket.AF_UNIX and connection.laddr:
                addresses.add((socket.AF_UNIX, connection.laddr.replace("@", "\0")))
    assert len(addresses) == 2
    for family, address in addresses:
        for junk in (b"", pickle.dumps(7), os.urandom(5000), b"\xff" * 48):
            with socket.socket(family) as stranger, contextlib.suppress(ConnectionError):
                stranger.settimeout(30)
                stranger.connect(address)
                stranger.sendall(junk)
                assert len(stranger.makefile("rb").read()) <= 16  # a nonce, and then the end
    prompt = fresh_prompt(100)
    assert [reuse(ask(pair, prompt)) for _ in range(2)] == [(0, 0), (96, 96)]


def test_links_and_replicas_outlast_idleness(pair):
    time.sleep(10)  # five times a link's patience, and past a heartbeat's
    prompt = fresh_prompt(100)
    assert [reuse(ask(pair, prompt)) for _ in range(2)] == [(0, 0), (96, 96)]
    assert pair.metric("replica_restarts_total") == 0


def test_replicas_share_the_weights_and_the_cores(pair):
    files = [
        {line.split()[4] for line in open(f"/proc/{pid}/maps") if "paceline-weights" in line}  # noqa: PTH123, SIM115
        for replica in pair.replicas()
        for pid in replica["pids"]
    ]
    assert files[0] == files[1] != set()
    assert sum(replica["threads"] for replica in pair.replicas()) <= max(2, os.cpu_count())


def test_windows_pull_only_what_they_need(tmp_path):
    folder = tiny.save_random(tmp_path, "mistral", sliding_window=32)
    with Cluster(folder, "--replicas", 2, "--routing", "round-robin") as pair:
        for shared, expected in [(20, (0, 0)), (70, (64, 32)), (95, (64, 32)), (100, (96, 32))]:
            warm = fresh_prompt(100)
            prompt = warm[:shared] + fresh_prompt(30)
            ask(pair, warm)
            answer = ask(pair, prompt)
            assert reuse(answer) == expected
            assert bits(answer["choices"]) == cold_bits(pair, prompt)
