"""Prefill apart from decode."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import SAMPLED, Cluster, ask, bits, cold_bits, fresh_prompt, reuse
from servers import events, wait_until

PREFILLER, DECODER = "replica-0", "replica-1"


@pytest.fixture(scope="module")
def split(random_model):
    with Cluster(
        random_model, "--prefill", 1, "--decode", 1, "--kv-cache-size", 200 * 12288
    ) as split:
        assert [replica["role"] for replica in split.replicas()] == ["prefill", "decode"]
        yield split
        assert "Traceback" not in split.log


def computed_during(split, work):
    def counts():
        return [split.metric("computed_tokens_total", replica=it) for it in (PREFILLER, DECODER)]

    before, result = counts(), work()
    return result, [after - was for after, was in zip(counts(), before, strict=True)]


@pytest.mark.parametrize("n", [1, 3])
def test_a_handed_over_answer_is_the_same_bits(split, cold, n):
    prompt = fresh_prompt(1500)
    answer, computed = computed_during(split, lambda: ask(split, prompt, n=n))
    assert reuse(answer) == (0, 1472)
    assert computed == [1472, n * (28 + 11)]
    assert bits(answer["choices"]) == cold_bits(cold, prompt, n=n)


def test_a_short_or_cached_prompt_is_computed_on_the_decoder(split):
    prompt = fresh_prompt(300)
    ask(split, prompt)
    for asked, expected in [(fresh_prompt(60), (0, 0)), (prompt + fresh_prompt(20), (288, 0))]:
        answer, computed = computed_during(split, lambda asked=asked: ask(split, asked))
        assert (reuse(answer), computed[0]) == (expected, 0)


def test_chunks_move_while_the_prefill_goes_on(split):
    ask(split, fresh_prompt(100))
    with split.fault("stuck-pull") as reached, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, split, fresh_prompt(3000))
        reached()
        # Its first pull, which is stuck, was of one chunk: the rest came as pulls of their own.
        before = split.metric("kv_pull_fallbacks_total")
        assert answer.result()["usage"]["completion_tokens"] == 12
    wait_until(lambda: split.metric("kv_pull_fallbacks_total") >= before + 3)
    split.wait_until_idle()


@pytest.mark.parametrize("notices", ["kept", "lost-notices"])
@pytest.mark.parametrize("moment", ["queued", "prefilling", "transferring", "decoding"])
def test_cancelling_empties_both_pools(split, moment, notices):
    fault = {"transferring": "stuck-pull", "decoding": "slow-steps"}.get(moment, "stuck-step")
    fields = SAMPLED | {"prompt": fresh_prompt(1000), "max_tokens": 300}
    aborted = split.metric("request_success_total", finished_reason="abort")
    with ThreadPoolExecutor(1) as pool, split.fault(notices):
        with split.fault(fault) as reached:
            if moment == "queued":
                pool.submit(ask, split, fresh_prompt(1000))
                reached()
            with split.stream(**fields) as response:
                next(events(response)) if moment == "decoding" else reached()
            wait_until(
                lambda: split.metric("request_success_total", finished_reason="abort") > aborted
            )
        time.sleep(0.3)  # for a replica to take the work that it was stuck before
        split.wait_until_idle()


def test_small_prompts_do_not_wait_for_a_huge_one_in_a_full_pool(split):
    with split.fault("slow-steps"), ThreadPoolExecutor(1) as pool:
        with split.stream(prompt=fresh_prompt(2000), max_tokens=4000, ignore_eos=True) as hog:
            next(chunks := events(hog))
            huge = pool.submit(ask, split, fresh_prompt(6000))
            wait_until(lambda: split.metric("num_requests_waiting"))
            for _ in range(10):
                assert ask(split, fresh_prompt(100))["usage"]["completion_tokens"] == 12
            assert not huge.done()
            next(chunks)
        assert huge.result()["usage"]["completion_tokens"] == 12
    split.wait_until_idle()


@pytest.mark.parametrize(("lost", "survivor"), [(PREFILLER, DECODER), (DECODER, PREFILLER)])
def test_when_a_role_is_gone_the_other_does_its_work(split, cold, lost, survivor):
    prompt = fresh_prompt(1000)
    with ThreadPoolExecutor(1) as pool:
        with split.fault("stuck-step") as reached:
            under_way = pool.submit(
                split.http.post, "/v1/completions", json=SAMPLED | {"prompt": prompt}
            )
            reached()
            split.kill(lost)
        response = under_way.result()
    assert response.headers["x-paceline-replica"] == survivor
    assert bits(response.json()["choices"]) == cold_bits(cold, prompt)
    split.wait_until_ready()
    assert reuse(ask(split, fresh_prompt(200))) == (0, 192)


@pytest.mark.parametrize("prefill", [1, 2])
def test_every_pairing_carries_blocks(random_model, prefill):
    with Cluster(random_model, "--prefill", prefill, "--decode", 2) as cluster:
        opening = fresh_prompt(40)  # as a chat template's
        for _ in range(50):
            assert reuse(ask(cluster, opening + fresh_prompt(200)))[1] >= 192
        names = [replica["id"] for replica in cluster.replicas()]
        for source in names[:prefill]:
            for decoder in names[prefill:]:
                assert cluster.metric("kv_pulled_bytes_total", source=source, replica=decoder) > 0
