"""The cores, memory and folders that this process may really use, containers included."""

import ctypes
import importlib.util
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
from tqdm import tqdm

from paceline.errors import StartupError

ROOT = Path("/")
PROCESS_BYTES = 600 << 20  # one process's libraries and tables
_PR_SET_PDEATHSIG = 1
_WORKING_MEMORY = 128 << 20  # activations, logits and the like


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores in the affinity mask, capped by every CPU quota above this process."""
    cpus = root / "sys/devices/system/cpu"
    siblings = {
        _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    cores = len(siblings)
    for group in _cgroups(root, "cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or version_1).partition(" ")
        if quota.isdigit():
            # Rounded down: threads that wait for each other suffer badly from throttling.
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can be taken without swapping or reaching a container's limit."""
    available = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit():
            stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            # Cached files count as used, but give way.
            cached = sum(
                int(stat.get(f"total_{name}", stat.get(name, 0)))
                for name in ("active_file", "inactive_file")
            )
            available = min(available, int(limit) - int(used) + cached)
    return available


def require_memory(size: int, purpose: str, available: int) -> None:
    if size + _WORKING_MEMORY > available:
        raise StartupError(
            f"not enough memory: {purpose} need {format_size(size + _WORKING_MEMORY)}, "
            f"and {format_size(available)} is available"
        )


def use_thread_lock_for_bars() -> None:
    """tqdm's own lock is for many processes, and starts one more that lives as long as we do."""
    tqdm.set_lock(threading.RLock())


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def require_extra(extra: str, module: str, need: str) -> None:
    if not importlib.util.find_spec(module):
        raise StartupError(f"{need}: install Paceline again, as with pip install '.[{extra}]'")


def cache_folder() -> Path:
    """Where things that can be made again are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paceline"


def state_folder(port: int) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "paceline" / str(port)


def format_size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, of either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
