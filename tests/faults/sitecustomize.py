"""Faults for real replica processes. Each holds while a file of its name is in $FAULTS."""

import os
import sys
import time
from pathlib import Path

POISON = 99


def is_on(fault):
    return Path(os.environ["FAULTS"], fault).exists()


def pause_while(fault):
    if is_on(fault):
        Path(os.environ["FAULTS"], f"{fault}.reached").touch()
    while is_on(fault):
        time.sleep(0.01)


def wrap(owner):
    def replace(wrapper):
        original = getattr(owner, wrapper.__name__)
        setattr(owner, wrapper.__name__, lambda *arguments: wrapper(original, *arguments))

    return replace


if "paceline.replica" in sys.orig_argv:
    from paceline.engine.runner import Runner
    from paceline.kv.peer import PeerSource
    from paceline.kv.pool import BlockPool
    from paceline.replica.intake import Intake

    @wrap(Runner)
    def run(original, runner, plan, touched):
        if is_on("poison") and any(
            sequence.tokens[:3].tolist() == [POISON] * 3 for sequence in plan
        ):
            os._exit(9)
        pause_while("stuck-step")
        time.sleep(0.005 * is_on("slow-steps"))
        return original(runner, plan, touched)

    @wrap(PeerSource)
    def read(original, source, names, destinations):
        copies = [destination.copy() for destination in destinations]
        arrived = list(original(source, names, copies))
        pause_while("stuck-pull")
        for copy, destination in zip(copies, destinations, strict=True):
            destination[:] = copy
        yield from arrived

    @wrap(BlockPool)
    def take_changes(original, pool):
        stored, evicted = original(pool)
        return stored, [] if is_on("hidden-evictions") else evicted

    @wrap(Intake)
    def cancel(original, intake, attempt):
        if not is_on("lost-notices"):
            original(intake, attempt)
