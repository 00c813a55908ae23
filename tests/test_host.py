import os
from collections import Counter

import pytest

from paceline import host
from paceline.cluster.cores import divide_cores
from paceline.cluster.launchers import hosts, local
from paceline.cluster.layout import Layout
from paceline.errors import StartupError
from paceline.settings import Shape

GIB = 2**30


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


V1, V2 = (
    {"proc/self/cgroup": "4:memory:/pod/app\n1:cpu,cpuacct:/pod/app"},
    {"proc/self/cgroup": "0::/pod/app"},
)
CPU_V1 = "sys/fs/cgroup/cpu/cpu.cfs"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, 64),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "200000 100000"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (V1 | {f"{CPU_V1}_quota_us": 250000, f"{CPU_V1}_period_us": 100000}, 2),
        (V1 | {f"{CPU_V1}_quota_us": -1, f"{CPU_V1}_period_us": 100000}, 64),
        (
            {
                f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": cpu % 32
                for cpu in range(64)
            },
            32,
        ),
    ],
)
def test_cores_follow_quotas_and_siblings(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert host.usable_cores(lay_out(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("version", "folder", "limit", "used", "prefix"),
    [
        (V2, "sys/fs/cgroup/pod", "max", "current", ""),
        (V1, "sys/fs/cgroup/memory/pod/app", "limit_in_bytes", "usage_in_bytes", "total_"),
    ],
)
def test_memory_follows_the_containers_limit(version, folder, limit, used, prefix, tmp_path):
    files = {
        f"{folder}/memory.{limit}": GIB,
        f"{folder}/memory.{used}": GIB * 3 // 4,
        f"{folder}/memory.stat": f"anon 5\n{prefix}inactive_file {GIB // 4}",
    }
    assert host.available_memory(lay_out(tmp_path, version | files)) == GIB // 2


@pytest.mark.parametrize(
    ("cores", "ranks", "threads"),
    [(2, [1, 1], [1, 1]), (7, [1, 1, 1], [3, 2, 2]), (1, [1, 1], [1, 1]), (7, [2, 1], [2, 3])],
)
def test_ranks_divide_the_cores(cores, ranks, threads):
    assert divide_cores(cores, [Shape(tp) for tp in ranks]) == threads


def test_too_many_ranks_are_refused_before_any_starts(monkeypatch):
    monkeypatch.setattr(local, "available_memory", lambda: 4 * GIB)
    with pytest.raises(StartupError, match="not enough memory"):
        local.LocalLauncher(Layout(), local.Machine()).add(dict.fromkeys(range(4), Shape(2, 2)))


@pytest.mark.parametrize(
    ("free", "shapes", "threads", "places"),
    [
        ([0, 8, 8], [Shape(2, 2)], 4, [1, 2]),
        ([8, 8, 8], [Shape()] * 2, 8, [0, 1]),
        ([64, 8], [Shape()] * 2, 8, [0, 1]),
        ([8, 8], [Shape(2), Shape(), Shape()], 4, [0, 1, 1]),
        ([1, 1], [Shape(2)], 1, None),
    ],
)
def test_stages_go_to_different_hosts_with_the_most_threads(free, shapes, threads, places):
    cluster = [hosts.Host(str(i), "", cpus, cpus) for i, cpus in enumerate(free)]
    assert hosts.most_threads(cluster, shapes) == threads
    chosen = hosts.choose(cluster, hosts.stage_needs(shapes, threads), Counter())
    assert (chosen and [int(host.id) for host in chosen]) == places
