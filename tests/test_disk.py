"""The disk tier."""

import hashlib
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from clusters import Cluster, ask, bits, cold_bits, fresh_prompt, reuse
from servers import Server, wait_until

from paceline.kv.disk import Disk

SIZE = 8192
FILE = 3 * 4096


def name(number):
    return 0, hashlib.sha256(bytes([number])).digest()


def block(number):
    return np.random.default_rng(number).integers(0, 256, SIZE, np.uint8)


def block_files(folder):
    return sorted(folder.glob("paceline-kv/*-0"))


def read(disk, number):
    destination = np.zeros(SIZE, np.uint8)
    whole = disk.read(name(number), destination)
    assert not whole or (destination == block(number)).all()
    return whole


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: b"",
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[:8] + b"\2" + data[9:],
    ],
    ids=["torn", "longer", "empty", "one bit", "another version"],
)
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, damage):
    disk = Disk(tmp_path, 1 << 20)
    disk.write(name(1), block(1))
    (path,) = block_files(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert not read(disk, 1)
    disk.write(name(1), block(1))
    assert read(disk, 1)


def test_another_blocks_file_is_a_miss(tmp_path):
    disk = Disk(tmp_path, 1 << 20)
    for number in (1, 2):
        disk.write(name(number), block(number))
    first, second = block_files(tmp_path)
    shutil.copy(first, second)
    assert read(disk, 1) != read(disk, 2)


def test_writers_share_one_limit_and_the_least_used_go_first(tmp_path):
    disks = [Disk(tmp_path, 20 * FILE) for _ in range(3)]
    disks[0].require_usable()
    (tmp_path / "paceline-kv/notes.txt").write_text("not ours")

    def write(number):
        disks[number % 3].write(name(number), block(number))
        disks[0].refresh(name(0))

    write(0)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(1, 200)))
    assert 17 <= len(block_files(tmp_path)) <= 20
    assert [read(disks[1], number) for number in (0, 1, 199)] == [True, False, True]
    Disk(tmp_path, 5 * FILE).recount()
    assert len(block_files(tmp_path)) == 5
    assert (tmp_path / "paceline-kv/notes.txt").exists()


def test_blocks_outlast_eviction_for_every_replica(random_model, cold, tmp_path):
    flags = "--replicas", 2, "--routing", "round-robin", "--kv-cache-size", 40 * 12288
    with Server(random_model, *flags, "--kv-disk", tmp_path / "new") as pair:
        prompt = fresh_prompt(500)
        ask(pair, prompt)
        wait_until(lambda: len(block_files(tmp_path / "new")) >= 15)
        for _ in range(2):
            ask(pair, fresh_prompt(1260))
        answer = ask(pair, prompt, n=2)  # first on the replica that did not write them
        assert reuse(answer) == (480, 480)
        assert bits(answer["choices"]) == cold_bits(cold, prompt, n=2)
        assert pair.metric("kv_hit_tokens_total", source="disk") >= 480
    for path in [tmp_path / "new", *(tmp_path / "new").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_what_is_a_hit_after_a_restart(random_model, cold, tmp_path):
    model, prompt = shutil.copytree(random_model, tmp_path / "model"), fresh_prompt(200)
    flags = "--kv-disk", tmp_path, "--api-key", "one", "--api-key", "two"
    with Server(model, *flags, key="one") as server:
        ask(server, prompt)
    written = block_files(tmp_path)
    assert len(written) == 6

    with Server(model, *flags, key="one") as server:
        assert reuse(ask(server, prompt, headers={"Authorization": "Bearer two"})) == (0, 0)
        assert reuse(ask(server, prompt, cache_salt="s")) == (0, 0)
        answer = ask(server, prompt)
    assert reuse(answer) == (192, 192)
    assert bits(answer["choices"]) == cold_bits(cold, prompt)

    with Server(model, *flags, "--dtype", "float16", key="one") as server:
        assert [reuse(ask(server, prompt)) for _ in range(2)] == [(0, 0), (192, 0)]

    written[0].write_bytes(written[0].read_bytes()[:-9000] + bytes(9000))
    with Server(model, *flags, key="one") as server:
        answer = ask(server, prompt)
    assert reuse(answer)[0] < 192
    assert bits(answer["choices"]) == cold_bits(cold, prompt)

    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(-1000, 2)
        weights.write(b"\0\0")
    with Server(model, *flags, key="one") as server:
        assert [reuse(ask(server, prompt)) for _ in range(2)] == [(0, 0), (192, 0)]


def test_a_broken_folder_stops_no_restart_and_is_made_again(random_model, tmp_path):
    with Cluster(random_model, "--kv-disk", tmp_path / "kv") as server:
        shutil.rmtree(tmp_path / "kv")
        (tmp_path / "kv").touch()
        server.kill("replica-0")
        assert reuse(ask(server, fresh_prompt(100))) == (0, 0)
        (tmp_path / "kv").unlink()
        ask(server, fresh_prompt(100))
        wait_until(lambda: block_files(tmp_path / "kv"))


def test_a_full_disk_costs_no_answer(random_model, cold, tmp_path):
    mount = f'mount -t tmpfs -o size=64k none {tmp_path} && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("no right to mount a small file system")
    with Server(
        random_model, "--kv-disk", tmp_path, "--kv-cache-size", 40 * 12288, prefix=prefix
    ) as server:
        prompt = fresh_prompt(500)
        ask(server, prompt)
        wait_until(lambda: "No space left" in server.log)
        ask(server, fresh_prompt(1260))
        answer = ask(server, prompt)
    assert reuse(answer)[0] < 480
    assert bits(answer["choices"]) == cold_bits(cold, prompt)
