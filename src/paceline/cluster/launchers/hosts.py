"""Chooses hosts for stages, by their free CPUs. It knows nothing of Ray."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.settings import Shape


@dataclass(frozen=True)
class Host:
    id: str
    address: str
    cpus: int
    free: int
    memory: int = 0


def choose(hosts: Sequence[Host], needs: Sequence[int], avoided: Counter[str]) -> list[Host] | None:
    """A host for each number of CPUs, or None. Stages go apart, so that a loss costs least."""
    free, crowding, chosen = {it: it.free for it in hosts}, avoided.copy(), []
    for cpus in needs:
        if not (roomy := [it for it in hosts if free[it] >= cpus]):
            return None
        chosen.append(host := min(roomy, key=lambda it: (crowding[it.id], -free[it])))
        free[host] -= cpus
        crowding[host.id] += 1
    return chosen


def stage_needs(shapes: Sequence[Shape], threads: int) -> list[int]:
    return sorted((it.tp * threads for it in shapes for _ in range(it.pp)), reverse=True)


def most_threads(hosts: Sequence[Host], shapes: Sequence[Shape]) -> int:
    """For each rank, such that all stages fit and lie as far apart as they would with one."""

    def spread(threads: int) -> int:
        return len(set(choose(hosts, stage_needs(shapes, threads), Counter()) or ()))

    widest, most = spread(1), max((it.free for it in hosts), default=1)
    return next((it for it in range(most, 1, -1) if widest and spread(it) == widest), 1)


def describe_lack(hosts: Sequence[Host], needs: Sequence[int], gpu_cpus: int = 0) -> str:
    wanted = " and ".join(
        f"{count} {'stage' if count == 1 else 'stages'} of {cpus} {'CPU' if cpus == 1 else 'CPUs'}"
        for cpus, count in Counter(needs).items()
    )
    offered = ", ".join(f"{it.address} has {it.free} of {it.cpus}" for it in hosts)
    return (
        f"the Ray cluster has no room for {wanted} (a stage's tensor-parallel ranks share a host, "
        f"and each takes --threads CPUs{' and a GPU' * bool(gpu_cpus)}). "
        f"Free CPUs{' with a GPU' * bool(gpu_cpus)}: {offered}"
    )
