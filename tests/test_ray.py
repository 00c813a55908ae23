"""Replicas and stages on several hosts, placed by a real Ray cluster."""

import contextlib
import os
import re
import subprocess

import psutil
import pytest
from clusters import Cluster, ask, bits, cold_bits, fresh_prompt, interrupted, reuse
from hosts import RayCluster, lack_of_rights
from servers import command, is_gone, wait_until


@pytest.fixture(scope="module")
def ray():
    if reason := lack_of_rights():
        pytest.skip(reason)
    with RayCluster() as cluster:
        cluster.start(workers=3, cpus=2)
        yield cluster


@contextlib.contextmanager
def serving(ray, model, *flags):
    flags = "--ray-address", "auto", "--threads", 1, *flags
    with (
        ray.head.entered(),
        Cluster(model, *flags, prefix=ray.head.prefix, env=ray.env) as server,
    ):
        yield server
        assert "Traceback" not in server.log
        pids = [pid for replica in server.replicas() for pid in replica["pids"]]
    wait_until(lambda: all(map(is_gone, pids)), 10)


def refusal(ray, model, *flags, **env):
    serve = command(model, "--port", 0, "--ray-address", "auto", *flags)
    result = subprocess.run(
        [*ray.head.prefix, *serve], env=os.environ | ray.env | env, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_a_layout_that_cannot_fit_says_what_is_missing(ray, random_model):
    message = refusal(ray, random_model, "-tp", 4)
    assert "no room for 1 stage of 4 CPUs" in message
    assert "10.77.0.2 has 2 of 2" in message


@pytest.mark.slow
def test_each_rank_takes_a_gpu(ray, random_model):
    """Ray believes in one a host, and Triton's interpreter stands in for it."""
    cuda = "--device", "cuda", "--dtype", "float16", "--kv-cache-size", "16MiB"
    assert "Free CPUs with a GPU" in refusal(ray, random_model, *cuda, "-tp", 2)
    with serving(ray, random_model, *cuda, "-pp", 2) as server:
        (replica,) = server.replicas()
        assert len(set(replica["hosts"])) == 2
        assert psutil.Process(replica["pids"][0]).environ()["CUDA_VISIBLE_DEVICES"] == "0"
        assert server.complete([5, 6], max_tokens=2, ignore_eos=True)["usage"]["total_tokens"] == 4


def test_models_are_launched_scaled_and_stopped_on_the_cluster(ray, random_model):
    flags = "--ray-address", "auto"
    with ray.head.entered(), Cluster(None, *flags, prefix=ray.head.prefix, env=ray.env) as server:
        assert server.launch(random_model, "m", threads=2).status_code == 200
        assert server.http.post("/v1/models/m/scale", json={"replicas": 2}).status_code == 200
        assert len({it["hosts"][0] for it in server.replicas()}) == 2
        assert server.complete([5, 6], max_tokens=2, ignore_eos=True)["usage"]["total_tokens"] == 4
        pids = [it["pids"][0] for it in server.replicas()]
        assert server.http.delete("/v1/models/m").status_code == 200
        assert all(map(is_gone, pids))


def test_the_wrong_token_is_refused(ray, random_model):
    assert "token" in refusal(ray, random_model, RAY_AUTH_TOKEN="0" * 64).lower()


def test_hosts_that_cannot_reach_each_other_are_named(ray, random_model):
    one, other, _ = ray.workers
    one.run("ip", "route", "add", "blackhole", other.address)
    try:
        assert f"{one.address} can't reach {other.address}" in refusal(ray, random_model, "-pp", 2)
    finally:
        one.run("ip", "route", "del", "blackhole", other.address)


def test_a_path_that_is_of_no_use_on_a_worker_is_named(ray, random_model):
    assert "for --kv-disk" in refusal(ray, random_model, "--kv-disk", "/proc/nope")
    private = f"{ray.env['RAY_TMPDIR']}/model"
    ray.head.run("cp", "-r", random_model, private)
    assert "at that path on every host" in refusal(ray, private)


@pytest.mark.slow
def test_a_host_that_was_cut_off_gets_its_stage_back(ray, random_model):
    prompt = fresh_prompt(100)
    # They take all the CPUs, and fit only if the decoder's stages are placed first.
    flags = "--prefill", 2, "--decode", 1, "--decode-tp", 2, "--decode-pp", 2
    with serving(ray, random_model, *flags) as server:
        hosts = server.replicas()[2]["hosts"]

        def cut(name):
            with ray.host(hosts[-1]).cut_off():
                wait_until(lambda: server.replica(name)["last_error"])

        assert len(interrupted(server, prompt, cut, max_tokens=2000)[0][1]) == 2000
        server.wait_until_ready()
        assert sorted(server.replicas()[2]["hosts"]) == sorted(hosts)


def test_replicas_share_across_hosts_and_outlive_them(ray, random_model, cold):
    prompts = [fresh_prompt(200) for _ in range(3)]
    shared, *answers = (cold_bits(cold, prompt, max_tokens=2000) for prompt in prompts)
    with serving(ray, random_model, "--replicas", 2, "--routing", "round-robin") as server:
        assert len({replica["hosts"][0] for replica in server.replicas()}) == 2
        first, second = (ask(server, prompts[0], max_tokens=2000) for _ in range(2))
        assert (reuse(first), reuse(second)) == ((0, 0), (192, 192))
        assert bits(second["choices"]) == shared

        def cut(name):
            host = ray.host(server.replica(name)["hosts"][0])
            with host.cut_off():
                wait_until(lambda: server.replica(name)["state"] != "ready")

        def kill(name):
            host = ray.host(server.replica(name)["hosts"][0])
            host.kill_all()
            wait_until(lambda: server.replica(name)["state"] != "ready")
            server.wait_until_ready()
            assert server.replica(name)["hosts"] != [host.address]
            ray.boot(host)

        for harm, prompt, answer in zip([cut, kill], prompts[1:], answers, strict=True):
            before = server.metric("migrations_total")
            assert interrupted(server, prompt, harm, max_tokens=2000) == answer
            assert server.metric("migrations_total") > before
            server.wait_until_ready()
        prompt = fresh_prompt(100)
        assert [reuse(ask(server, prompt))[1] for _ in range(2)] == [0, 96]


@pytest.mark.slow
def test_prefill_on_one_host_and_a_pipeline_over_two_more(ray, random_model, cold):
    prompt = fresh_prompt(300)
    expected = cold_bits(cold, prompt, max_tokens=2000)
    with serving(ray, random_model, "--prefill", 1, "--decode", 1, "--decode-pp", 2) as server:
        ranks = [
            (pid, host)
            for it in server.replicas()
            for pid, host in zip(it["pids"], it["hosts"], strict=True)
        ]
        assert len({host for _, host in ranks}) == 3
        for pid, host in ranks:
            sockets = ray.host(host).run("ss", "-ltnp").splitlines()
            bound = [line.split()[3] for line in sockets if f"pid={pid}," in line]
            assert bound
            assert all(re.fullmatch(rf"{host}:\d+", it) for it in bound)

        answer = ask(server, prompt, max_tokens=2000)
        assert reuse(answer) == (0, 288)
        assert bits(answer["choices"]) == expected

        def kill_the_first_stage(name):
            ray.host(server.replica(name)["hosts"][1]).kill_all()

        assert interrupted(server, prompt, kill_the_first_stage, max_tokens=2000) == expected
        assert server.metric("migrations_total") == 1
        server.wait_until_ready()
        assert reuse(ask(server, fresh_prompt(300))) == (0, 288)
