"""Adapters through real servers: loading, keys, the cache and failover."""

import shutil
from functools import partial

import pytest
import torch
from adapters import adapted_case, save_adapter
from clusters import Cluster, ask, bits, cold_bits, fresh_prompt, interrupted, reuse

ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def folders(random_model, tmp_path_factory):
    return [save_adapter(random_model, tmp_path_factory.mktemp("adapter"), it) for it in range(3)]


@pytest.fixture(scope="module")
def cluster(random_model, folders):
    flags = "--replicas", 2, "-pp", 2, "--routing", "round-robin", "--kv-cache-size", "64MiB"
    flags += "--api-key", "user", "--admin-key", "admin"
    adapters = "--lora-modules", f"x={folders[0]}", f"y={folders[1]}"
    with Cluster(random_model, *flags, *adapters, key="user") as server:
        yield server


def load(server, name, path, headers=ADMIN, **fields):
    body = {"lora_name": name, "lora_path": str(path), **fields}
    return server.http.post("/v1/load_lora_adapter", json=body, headers=headers)


def unload(server, name, headers=ADMIN):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name}, headers=headers)


def test_adapters_are_models_and_match_peft(cluster, random_model, folders):
    listed = [(it.id, it.parent) for it in cluster.openai.models.list()]
    assert listed == [("m", None), ("x", "m"), ("y", "m")]
    prompt = fresh_prompt(90)
    answer = cluster.complete(prompt, model="y", max_tokens=0, echo=True, logprobs=0)
    ours = torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"][1:])
    assert answer["model"] == "y"
    assert (
        ours - adapted_case(random_model, folders[1]).reference(tuple(prompt))
    ).abs().max() < 0.15


def test_the_cache_follows_an_adapters_content(cluster, cold, folders, tmp_path):
    prompt, folder = fresh_prompt(200), shutil.copytree(folders[0], tmp_path / "z")
    assert load(cluster, "z", folder).status_code == 200
    warm, again, other, base = (ask(cluster, prompt, model=it) for it in "zzym")
    shutil.copytree(folders[2], folder, dirs_exist_ok=True)
    assert "is taken" in load(cluster, "z", folder).text
    assert load(cluster, "z", folder, load_inplace=True).status_code == 200
    reloaded = ask(cluster, prompt, model="z")
    assert [reuse(it) for it in (again, other, base, reloaded)] == [(192, 192), *[(0, 0)] * 3]
    assert bits(again["choices"]) == bits(warm["choices"]) != bits(reloaded["choices"])
    assert bits(other["choices"]) == cold_bits(cluster, prompt, model="y")
    assert bits(reloaded["choices"]) == cold_bits(cluster, prompt, model="z")
    assert bits(base["choices"]) == cold_bits(cold, prompt)
    assert unload(cluster, "z").status_code == 200
    assert (
        cluster.http.post("/v1/completions", json={"model": "z", "prompt": "a"}).status_code == 404
    )


def test_only_the_admin_key_loads_and_bad_paths_are_400s(cluster, cold, folders, tmp_path):
    refused = load(cluster, "new", folders[0], headers={}), unload(cluster, "x", headers={})
    assert [it.status_code for it in refused] == [403, 403]
    assert unload(cluster, "m").status_code == 404
    for name, path, cause in [
        ("new", tmp_path, "adapter_config.json"),
        ("new", tmp_path / "none", "neither a folder"),
        ("new", "/" + "a" * 999, "too long"),
        ("new", "~nobody-here/x", "neither a folder"),
        ("m", folders[0], "is taken"),
        ("a\nb", folders[0], "printable"),
    ]:
        response = load(cluster, name, path)
        assert response.status_code == 400
        assert cause in response.text
    assert load(cold, "new", folders[0], headers={}).status_code == 200  # it has no keys
    assert unload(cold, "new", headers={}).status_code == 200


def test_a_request_keeps_its_version_through_a_reload_and_a_kill(cluster, folders):
    prompt, fields = fresh_prompt(50), {"max_tokens": 300}
    expected = cold_bits(cluster, prompt, model="x", **fields)
    assert load(cluster, "moving", folders[0]).status_code == 200

    def interrupt(replica):
        assert unload(cluster, "x").status_code == 200  # which has the same content
        assert load(cluster, "moving", folders[2], load_inplace=True).status_code == 200
        cluster.kill(replica)

    with cluster.fault("slow-steps"):
        assert interrupted(cluster, prompt, interrupt, model="moving", **fields) == expected
    assert cluster.metric("migrations_total") == 1
    cluster.wait_until_ready()
    on_each = partial(cold_bits, cluster, prompt, model="moving")
    assert on_each() == on_each()
