"""Replicas that die, freeze, or are killed by a request."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from clusters import (
    LONG,
    SAMPLED,
    Cluster,
    ask,
    bits,
    cold_bits,
    fresh_prompt,
    interrupted,
    reuse,
)
from servers import is_gone, wait_until


@pytest.fixture(scope="module")
def server(random_model):
    with Cluster(random_model, "--replicas", 2, "--routing", "round-robin") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def pair(server):
    with server.fault("slow-steps"):
        yield server
    server.wait_until_ready()
    server.wait_until_idle()


@pytest.mark.parametrize(
    "fields", [{}, {"n": 3}, {"echo": True, "min_tokens": 150, "repetition_penalty": 1.2}], ids=str
)
def test_a_resumed_answer_is_the_same_bits(pair, cold, fields):
    prompt, before = fresh_prompt(256), pair.metric("migrations_total")
    assert interrupted(pair, prompt, pair.kill, **fields) == cold_bits(
        cold, prompt, **LONG | fields
    )
    assert pair.metric("migrations_total") > before


def test_a_frozen_replica_is_replaced(pair, cold):
    prompt = fresh_prompt(100)
    answer = interrupted(pair, prompt, lambda name: pair.kill(name, signal.SIGSTOP))
    assert answer == cold_bits(cold, prompt, **LONG)
    assert "heartbeat of the process stopped" in pair.log


def test_neither_a_long_step_nor_a_stalled_gateway_is_taken_for_a_death(pair):
    before = pair.metric("replica_restarts_total")
    with ThreadPoolExecutor(1) as pool:
        with pair.fault("stuck-step") as reached:
            answer = pool.submit(ask, pair, fresh_prompt(10))
            reached()
            time.sleep(8)
            pair.process.send_signal(signal.SIGSTOP)
            time.sleep(8)
            pair.process.send_signal(signal.SIGCONT)
        assert answer.result()["usage"]["completion_tokens"] == 12
    assert pair.metric("replica_restarts_total") == before


def test_a_restarted_replica_is_forgotten_and_met_again(pair):
    prompt, fallbacks = fresh_prompt(200), pair.metric("kv_pull_fallbacks_total")
    for shared in (fresh_prompt(100), fresh_prompt(100)):  # so that each has mapped the other
        assert [reuse(ask(pair, shared))[1] for _ in range(3)] == [0, 96, 0]
    holder = pair.http.post("/v1/completions", json=SAMPLED | {"prompt": prompt})
    pair.kill(holder.headers["x-paceline-replica"])
    pair.wait_until_ready()
    for replica in pair.replicas():
        maps = psutil.Process(replica["pids"][0]).memory_maps(grouped=False)
        assert sum("paceline-kv" in it.path for it in maps) == 1  # its own, and no dead one's
    assert [reuse(ask(pair, prompt)) for _ in range(2)] == [(0, 0), (192, 192)]
    assert pair.metric("kv_pull_fallbacks_total") == fallbacks


def test_both_die_and_one_again_while_restarting(pair, cold):
    def disaster(_):
        pids = [replica["pids"][0] for replica in pair.replicas()]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: pair.replica("replica-0")["pids"] not in ([], pids[:1]))
        pair.kill("replica-0")
        assert pair.http.get("/health").status_code == 503

    prompt = fresh_prompt(100)
    assert interrupted(pair, prompt, disaster) == cold_bits(cold, prompt, **LONG)


def test_with_one_replica_requests_wait_and_a_killer_fails_alone(random_model, cold):
    prompts = [fresh_prompt(100) for _ in range(3)]
    with Cluster(random_model) as one, one.fault("poison"), one.fault("slow-steps"):
        with ThreadPoolExecutor(3) as pool:
            mates = [pool.submit(ask, one, prompt, **LONG) for prompt in prompts]
            wait_until(lambda: one.replicas()[0]["running"] == 3)
            killer = one.http.post("/v1/completions", json={"prompt": [99] * 50})
        assert (killer.status_code, killer.json()["error"]["code"]) == (500, "replica_killed")
        for prompt, mate in zip(prompts, mates, strict=True):
            assert bits(mate.result()["choices"]) == cold_bits(cold, prompt, **LONG)
        assert one.metric("replica_restarts_total") == 4


def test_sigterm_drains_through_a_death(random_model, cold):
    with Cluster(random_model, "--replicas", 2) as pair, pair.fault("slow-steps"):
        prompt, pids = fresh_prompt(100), {it["id"]: it["pids"][0] for it in pair.replicas()}

        def stop(name):
            pair.process.terminate()
            wait_until(lambda: "Finishing" in pair.log)
            os.kill(pids[name], signal.SIGKILL)

        assert interrupted(pair, prompt, stop) == cold_bits(cold, prompt, **LONG)
        children = (
            psutil.Process(pair.process.pid).children() if pair.process.poll() is None else []
        )
        assert pair.process.wait(30) == 0
        assert all(is_gone(pid) for pid in [*pids.values(), *(child.pid for child in children)])
