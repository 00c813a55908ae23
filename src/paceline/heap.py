"""Keeps the garbage collector off what a process makes while it starts, and keeps for good."""

import gc

_USUAL = gc.get_threshold()


def begin_start() -> None:
    """Collections would take a sixth of the time that imports do, and find almost nothing."""
    gc.set_threshold(200_000)


def end_start() -> None:
    gc.collect(1)
    gc.freeze()
    gc.set_threshold(*_USUAL)


def settle() -> None:
    """Free what stopped models have left, and keep later collections off what the others hold."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
