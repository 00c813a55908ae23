"""Live scaling changes no answer."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import SAMPLED, Cluster, cold_bits, fresh_prompt, streamed_bits
from hypothesis import given
from hypothesis import strategies as st
from servers import events, is_gone, wait_until

from paceline.cluster.rota import least_change
from paceline.host import usable_cores
from paceline.kv.keys import BLOCK_TOKENS
from paceline.settings import Shape


@pytest.fixture(scope="module")
def cluster(random_model):
    with Cluster(random_model, "--kv-cache-size", "64MiB", "--speculate", "off") as server:
        yield server
        assert "Traceback" not in server.log
        assert "is lost" not in server.log


def scale(cluster, *flags):
    done = cluster.cli("scale", "m", *flags)
    assert done.returncode == 0, done.stderr
    return {it["pids"][0]: it["role"] for it in cluster.replicas()}


def test_scaling_and_swapping_roles_under_load_changes_no_answer(cluster, cold):
    done, shared = threading.Event(), fresh_prompt(100)

    def keep_asking():
        answers = []
        while not done.is_set():
            prompt = shared + fresh_prompt(150)
            chunks = cluster.chunks(prompt=prompt, **SAMPLED | {"max_tokens": 80})
            answers.append((prompt, streamed_bits(chunks)))
        return answers

    with cluster.fault("slow-steps"), ThreadPoolExecutor() as pool:
        users = [pool.submit(keep_asking) for _ in range(4)]
        try:
            first = scale(cluster, "--replicas", 3)
            assert list(first.values()) == ["both"] * 3
            for prefill, decode in [(1, 2), (2, 1)]:
                roles = scale(cluster, "--prefill", prefill, "--decode", decode)
                assert roles.keys() == first.keys()
                assert Counter(roles.values()) == {"prefill": prefill, "decode": decode}
                pulled = cluster.metric("kv_hit_tokens_total", source="peer")
                wait_until(
                    lambda it=pulled: (
                        cluster.metric("kv_hit_tokens_total", source="peer") > it + 1000
                    )
                )
            ((last, role),) = scale(cluster, "--replicas", 1).items()
        finally:
            done.set()
    assert role == "both"
    assert [pid for pid in first if not is_gone(pid)] == [last]
    assert cluster.replicas()[0]["threads"] == usable_cores()
    assert cluster.metric("migrations_total")
    for prompt, answer in (it for user in users for it in user.result()):
        assert answer == cold_bits(cold, prompt, max_tokens=80)


def test_a_leaving_replica_hands_over_its_streams_with_their_kv(cluster, cold):
    scale(cluster, "--replicas", 2)
    prompts, fields = [fresh_prompt(1000) for _ in range(4)], SAMPLED | {"max_tokens": 400}
    computed, moved = map(cluster.metric, ("computed_tokens_total", "migrations_total"))
    begun = threading.Barrier(len(prompts) + 1)

    def read(prompt):
        with cluster.stream(prompt=prompt, **fields) as response:
            chunks = events(response)
            first = next(chunks)
            begun.wait()
            return streamed_bits([first, *chunks])

    with cluster.fault("slow-steps"), ThreadPoolExecutor() as pool:
        answers = pool.map(read, prompts)
        begun.wait()
        assert cluster.http.post("/v1/models/m/scale", json={"replicas": 1}).status_code == 200
        answers = list(answers)
    assert answers == [cold_bits(cold, it, max_tokens=400) for it in prompts]
    moved = cluster.metric("migrations_total") - moved
    again = cluster.metric("computed_tokens_total") - computed - len(prompts) * (1000 + 399)
    assert moved >= 1
    assert 0 <= again <= moved * (BLOCK_TOKENS + 1)  # and the step that was under way
    recent = cluster.http.get("/v1/cluster/requests").json()["requests"][:4]
    assert sum(it["migrations"] == ["replica-1", "replica-0"] for it in recent) == moved


def test_a_refused_scaling_changes_nothing(cluster):
    before = [it["pids"] for it in cluster.replicas()]
    for body, cause in [
        ({"prefill": 256, "decode": 256}, "not enough memory"),
        ({"replicas": 0}, "replicas: "),
        ({"replicas": 2, "prefill": 1, "decode": 1}, "either"),
        ({}, "give --replicas"),
    ]:
        response = cluster.http.post("/v1/models/m/scale", json=body)
        assert (response.status_code, cause in response.text) == (400, True), response.text
    assert "not served here" in cluster.cli("scale", "other", "--replicas", 2).stderr
    assert [it["pids"] for it in cluster.replicas()] == before


duties = st.lists(
    st.tuples(st.sampled_from(["both", "prefill", "decode"]), st.builds(Shape, st.integers(1, 2)))
)


@given(duties, duties)
def test_the_least_change_reloads_only_what_it_must(present, wanted):
    added, recast, removed = least_change(dict(enumerate(present)), wanted)
    kept = [
        (recast.get(i, role), shape) for i, (role, shape) in enumerate(present) if i not in removed
    ]
    assert Counter(kept + added) == Counter(wanted)
    assert not {shape for _, shape in added} & {present[it][1] for it in removed}
    assert len(kept) - len(recast) == (Counter(present) & Counter(wanted)).total()
