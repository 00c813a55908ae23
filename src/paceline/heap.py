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
