"""Faults for real replica processes. Each holds while a file of its name is in $FAULTS."""

import os
import sys
import time
from array import array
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


def note(name, text):
    with Path(os.environ["FAULTS"], f"{name}.notes").open("a") as file:
        file.write(text)


if "paceline.replica" in sys.orig_argv and "PAINTS" in os.environ:
    from diffusers.models.attention import FeedForward

    from paceline.diffusion.studio import Studio
    from paceline.replica.painter import Painter

    @wrap(Studio)
    def paint(original, studio, batch):
        rank, seeds = studio._lockstep.rank, [it.sampling.seed for it in batch]
        FeedForward.is_faulty = is_on(f"raising-rank-{rank}") and 666 in seeds
        if not rank:
            note("batches", " ".join(map(str, seeds)) + "\n")
        return original(studio, batch)

    @wrap(FeedForward)
    def forward(original, layer, x):
        if layer.is_faulty:
            raise RuntimeError("a fault in a block")
        return original(layer, x)

    @wrap(Painter)
    def _on_step(original, painter, done, total):
        original(painter, done, total)
        note("steps", ".")
        pause_while("stuck-step")

elif "paceline.replica" in sys.orig_argv:
    from paceline.engine.scheduler import Scheduler
    from paceline.engine.sequence import Sequence
    from paceline.engine.stage import Stage
    from paceline.kv.pool import BlockPool
    from paceline.kv.reader import Reader
    from paceline.replica.intake import Intake

    @wrap(Stage)
    def expect(original, stage, step):
        if is_on("poison") and array("i", [POISON] * 6).tobytes() in step.arrays["tokens"]:
            os._exit(9)
        return original(stage, step)

    @wrap(Stage)
    def run(original, stage):
        pause_while("stuck-step")
        pause_while(f"stuck-step-{os.getpid()}")
        time.sleep(0.005 * is_on("slow-steps"))
        return original(stage)

    @wrap(Sequence)
    def append(original, sequence, token):
        if is_on("held-answers") and sequence.generated == 9:
            note("held", f"{sequence.id}\n")
        return original(sequence, token)

    @wrap(Scheduler)
    def _choose(original, scheduler, budget):
        plan = original(scheduler, budget)
        if is_on("held-answers"):
            time.sleep(0.005)
            return {it: count for it, count in plan.items() if it.generated < 10}
        return plan

    @wrap(Reader)
    def copy(original, reader, moves, seconds):
        arrived = original(reader, moves, seconds)
        views = [reader._store.view(move.destination) for move in moves]
        copies = [view + 0 for view in views]  # of arrays or tensors
        pause_while("stuck-pull")
        for view, copy in zip(views, copies, strict=True):
            view[:] = copy
        return arrived

    @wrap(BlockPool)
    def take_changes(original, pool):
        stored, evicted = original(pool)
        return stored, [] if is_on("hidden-evictions") else evicted

    @wrap(BlockPool)
    def locate(original, pool, name):
        is_lost = is_on(f"lost-blocks-{os.getpid()}") and name[1][0] % 3 == 0
        return None if is_lost else original(pool, name)

    @wrap(Intake)
    def cancel(original, intake, attempt):
        if not is_on("lost-notices"):
            original(intake, attempt)
