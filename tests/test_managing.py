"""Models that come and go, through the commands and the routes."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from adapters import save_adapter
from clusters import Cluster, ask, bits, cold_bits, fresh_prompt
from servers import Server, command, events, is_gone, wait_until

from paceline.api.hosting.spec import ModelSpec
from paceline.api.hosting.state import StateFolder, Stored
from paceline.errors import StartupError
from paceline.host import available_memory, usable_cores
from paceline.vllm_engine.support import require_supported_vllm

ADMIN = "--admin-key", "boss"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def as_(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server(random_model, tmp_path_factory):
    state, hub = tmp_path_factory.mktemp("state"), tmp_path_factory.mktemp("hub")
    flags = *ADMIN, "--api-key", "key-ann", "--api-key", "key-bob", "--state-dir", state
    with Cluster(None, *flags, key="boss", env={"HF_HUB_CACHE": str(hub)}) as server:
        assert server.http.get("/v1/models").json()["data"] == []
        assert "paceline launch" in server.http.post("/tokenize", json={"prompt": "a"}).text
        assert "No model is served" in server.cli("list", *ADMIN).stdout
        flags = "--served-model-name", "a/b", "--kv-cache-size", "32MiB", *ADMIN
        done = server.cli("launch", random_model.name, *flags, cwd=random_model.parent)
        assert (done.returncode, done.stdout) == (0, "a/b is ready.\n"), done.stderr
        server.record = state / "models.json"
        yield server
        assert "Traceback" not in server.log


def footprint(server):
    gateway = psutil.Process(server.process.pid)
    files = [it.readlink().name for it in Path(f"/proc/{gateway.pid}/fd").iterdir() if it.exists()]
    memory_files = sorted(it for it in files if "memfd" in it)
    return gateway.children(True), memory_files, server.states(), server.record.read_text()


def test_a_second_model_is_downloaded_served_beside_the_first_and_stopped(server, cold):
    before, prompt = footprint(server), fresh_prompt(50)
    with ThreadPoolExecutor() as pool:
        launching, seen = pool.submit(server.launch, EMBEDDER, "vectors"), []
        while not launching.done():
            seen.append(server.http.get("/v1/models/vectors/progress").json())
    assert launching.result().status_code == 200, launching.result().text
    assert any(it.get("state") == "downloading" and it["total_bytes"] > 8e7 for it in seen)
    assert any(it.get("state") == "loading" for it in seen)

    # With no name, a request goes to the only model of its kind.
    assert len(server.http.post("/v1/embeddings", json={"input": "a"}).json()["data"]) == 1
    assert bits(ask(server, prompt)["choices"]) == cold_bits(cold, prompt)
    assert "say which model" in server.http.post("/tokenize", json={"prompt": "a"}).text
    rows = [it.split() for it in server.cli("list", "--api-key", "key-ann").stdout.splitlines()]
    assert [it[:3] for it in rows[1:]] == [
        ["a/b", "LLM", "ready"],
        ["vectors", "embedding", "ready"],
    ]
    for name in ("a/b", "vectors"):
        assert server.metric("request_success_total", model_name=name)
    assert server.http.get("/metrics").text.count("# TYPE paceline:prompt_tokens_total") == 1

    def threads():
        return [it["threads"] for it in server.replicas()]

    wait_until(lambda: sum(threads()) == max(2, usable_cores()), 5)
    with server.stream(prompt=prompt, max_tokens=20_000, ignore_eos=True):
        assert threads()[0] == usable_cores()  # the idle model lends its share

    assert server.cli("stop", "vectors", *ADMIN).stdout == "vectors is stopped.\n"
    assert footprint(server) == before
    assert (
        server.http.post("/v1/embeddings", json={"model": "vectors", "input": "a"}).status_code
        == 404
    )


def test_a_failed_launch_leaves_nothing_behind(server, random_model, tmp_path):
    before, damaged = footprint(server), shutil.copytree(random_model, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"junk")
    for model, fields, status, cause in [
        (tmp_path / "absent", {}, 400, "absent"),
        (damaged, {}, 400, "model.safetensors is truncated"),
        (random_model, {"replicas": 256, "tensor_parallel_size": 4}, 400, "not enough memory"),
        (random_model, {"served_model_name": "a/b"}, 409, "is taken"),
        (random_model, {"served_model_name": "a\nb"}, 400, "printable"),
        (random_model, {"prefill": 1}, 400, "must both be"),
        (random_model, {"engine": "vllm"}, 400, "pip install '.[vllm]'"),
        (random_model, {"engine_arg": {"seed": 1}}, 400, "needs --engine vllm"),
        (random_model, {"engine_arg": ["trust-remote-code=true"]}, 400, "Paceline's to set"),
        (random_model, {"engine": "vllm", "engine_arg": ["worker_cls=a.B"]}, 403, "server's own"),
        (random_model, {"colour": "red"}, 400, "colour is not supported"),
        (random_model, {"trust_remote_code": True}, 403, "server's own"),
    ]:
        response = server.launch(model, "new", **fields)
        assert (response.status_code, cause in response.text) == (status, True), response.text
        assert footprint(server) == before
    done = server.cli("launch", tmp_path / "absent", *ADMIN)
    assert (done.returncode, done.stderr.startswith("paceline: error: ")) == (1, True)


def test_a_launch_can_be_stopped(server, random_model):
    before, body = footprint(server), {"model": str(random_model), "served_model_name": "new"}
    assert server.http.post("/v1/models?wait_ready=false", json=body).json()["state"] == "starting"
    wait_until(lambda: server.states()["new"] == "loading")
    assert (
        server.http.post("/v1/completions", json={"model": "new", "prompt": "a"}).status_code == 503
    )
    assert server.http.post("/v1/models/new/cancel").status_code == 200
    assert footprint(server) == before


def test_memory_that_one_model_was_promised_is_not_given_to_another(server, random_model):
    most = {"kv_cache_size": available_memory() * 6 // 10}
    assert server.launch(random_model, "large", **most).status_code == 200
    assert "not enough memory" in server.launch(random_model, "larger", **most).text
    with server.stream(model="large", prompt="a", max_tokens=2000, ignore_eos=True) as response:
        chunks = events(response)
        next(chunks)
        assert server.http.delete("/v1/models/large").status_code == 200
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"


def test_an_ordinary_key_changes_nothing_and_sees_only_its_own_requests(server, random_model):
    for method, path, body in [
        ("POST", "/v1/models", {"model": str(random_model)}),
        ("POST", "/v1/models/a/b/scale", {"replicas": 2}),
        ("POST", "/v1/models/a/b/cancel", None),
        ("DELETE", "/v1/models/a/b", None),
        ("POST", "/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "x"}),
        ("POST", "/v1/unload_lora_adapter", {"lora_name": "x"}),
    ]:
        for key, status in [("key-ann", 403), ("wrong", 401)]:
            assert (
                server.http.request(method, path, json=body, headers=as_(key)).status_code == status
            )

    for name in ("ann", "bob"):
        server.complete("a secret " * 9, as_(f"key-{name}") | {"x-request-id": name}, max_tokens=3)

    def seen(key):
        response = server.http.get("/v1/cluster/requests", headers=as_(key))
        assert "secret" not in response.text
        return [it["id"] for it in response.json()["requests"]][:2]

    assert (seen("key-ann"), seen("key-bob"), seen("boss")) == (["ann"], ["bob"], ["bob", "ann"])
    assert server.http.get("/v1/cluster/requests", headers=as_("wrong")).status_code == 401


def test_logs_have_ids_and_no_prompts_or_keys(server):
    body = {"prompt": "a secret", "max_tokens": 3, "ignore_eos": True}
    good = server.http.post("/v1/completions", json=body, headers={"x-request-id": "a b\t%s"})
    bad = server.http.post("/v1/completions", json=body | {"a secret": 1})
    lost = server.http.post("/a secret%0a")
    good, bad, lost = (it.headers["x-request-id"] for it in (good, bad, lost))
    wait_until(lambda: f"{lost} POST - 404" in server.log)
    assert (
        f"{good} POST /v1/completions 200 length model=a/b replica=replica-0 prompt=9 "
        in server.log
    )
    assert f"{bad} POST /v1/completions 400" in server.log
    assert not any(it in server.log for it in ("secret", "boss", "key-ann", "%s"))


def test_metrics_count_as_vllms_do(server):
    names = "prompt_tokens_total", "prefix_cache_queries_total", "prefix_cache_hits_total"
    names += "generation_tokens_total", "request_prompt_tokens_sum", "request_generation_tokens_sum"
    names += "time_to_first_token_seconds_count", "request_time_per_output_token_seconds_count"
    before, prompt = list(map(server.metric, names)), fresh_prompt(70)
    for _ in range(2):
        ask(server, prompt, max_tokens=5)
    rises = [server.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert rises == [140, 140, 64, 10, 140, 10, 2, 2]


def test_launched_models_come_back_after_a_kill(random_model, tmp_path):
    flags, prompt = ("--state-dir", tmp_path / "state"), fresh_prompt(40)
    adapter = save_adapter(random_model, tmp_path / "adapter")
    lost = shutil.copytree(random_model, tmp_path / "lost")
    with Server(None, *flags) as first:
        with ThreadPoolExecutor() as pool:
            launches = pool.map(
                lambda it: first.launch(*it),
                [(random_model, "kept"), (lost, "lost")],
            )
            assert [it.json().get("error") for it in launches] == [None, None]
        assert first.http.post("/v1/models/kept/scale", json={"replicas": 2}).status_code == 200
        tuned = {"model": "kept", "lora_name": "tuned", "lora_path": str(adapter)}
        assert first.http.post("/v1/load_lora_adapter", json=tuned).status_code == 200
        blocks = sum(it["blocks_total"] for it in first.replicas() if it["model"] == "kept")
        expected = cold_bits(first, prompt, model="tuned")
        second = subprocess.run(command(None, "--port", 0, *flags), capture_output=True, text=True)
        assert (second.returncode, "another server uses it" in second.stderr) == (1, True)
        pids = [pid for it in first.replicas() for pid in it["pids"]]
        os.kill(first.process.pid, signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, pids)), 10)

    shutil.rmtree(lost)
    with Server(None, *flags) as again:
        wait_until(lambda: again.states() == {"kept": "ready", "lost": "failed"})
        assert [it["blocks_total"] for it in again.replicas()] == [blocks // 2] * 2
        assert again.launch(lost, "lost").status_code == 400
        assert cold_bits(again, prompt, model="tuned") == expected
        assert "lost failed: " in again.cli("list").stdout
        assert len(StateFolder(flags[1]).read_models()) == 2
        assert again.cli("stop", "lost").returncode == 0
    assert [it.launch.name for it in StateFolder(flags[1]).read_models()] == ["kept"]


def test_the_record_of_version_1_opens(tmp_path):
    state, model = StateFolder(tmp_path), {"model": "a/b", "prefill": 1, "decode": 2}
    model |= {"kv_cache_size": 1024, "lora_modules": {"x": "/y"}, "served_model_name": "c"}
    text = json.dumps({"version": 1, "models": [{"launch": model, "cache_bytes": 7}]}, indent=1)
    (tmp_path / "models.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert state.read_models() == [Stored(launch=ModelSpec(**model), cache_bytes=7)]
    state.write_models(state.read_models())
    assert json.loads((tmp_path / "models.json").read_text()) == json.loads(text)
    for text, cause in [
        ('{"version": 2}', "version 2"),
        ("{", "not valid JSON"),
        ('{"version": 1, "models": [{"launch": {"model": 3}}]}', "remove model 1 in"),
    ]:
        (tmp_path / "models.json").write_text(text)
        with pytest.raises(StartupError, match=cause):
            state.read_models()


def test_other_releases_of_vllm_are_refused(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").touch()
    (tmp_path / "vllm-0.31.2.dist-info").mkdir()
    (tmp_path / "vllm-0.31.2.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.31.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StartupError, match=r"needs vLLM 0\.32, and 0\.31\.2 is installed"):
        require_supported_vllm()


def test_a_models_option_needs_a_model():
    done = subprocess.run(command(None, "--replicas", 2), capture_output=True, text=True)
    assert (done.returncode, "--replicas needs a MODEL" in done.stderr) == (2, True)
