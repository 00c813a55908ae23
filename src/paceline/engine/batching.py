"""Turns a plan into the flat batch that every rank runs."""

from array import array
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from paceline.engine.scheduler import Plan
from paceline.engine.sequence import Sequence
from paceline.engine.sights import overlaps, turn_by_grids
from paceline.protocol import Step


def flatten(
    plan: Plan, touched_blocks: int, draws: dict[Sequence, int] | None = None
) -> tuple[Step, dict[Sequence, range]]:
    """For the plan just scheduled: its step, and each sequence's rows of that step's logits.

    A plan that is ahead has no tokens yet, but the numbers of the `draws` that will give them.
    """
    tokens, positions, output_rows = array("i"), array("i"), array("i")
    span_starts, table_starts, owned = array("i", [0]), array("i", [0]), {}
    # Side by side, streams with a common adapter or prefix can have it read once.
    ordered = sorted(plan, key=lambda it: (plan[it] > 1, it.adapter, it.tables[0].tobytes()))
    for sequence in ordered:
        stop = sequence.planned
        start = stop - plan[sequence]
        tokens += array("i", [0]) if draws else sequence.tokens[start:stop]
        tokens.extend(sequence.guesses)
        stop += len(sequence.guesses)
        positions.extend(range(start, stop))
        if (wanted := stop - max(start, sequence.first_output_position)) > 0:
            owned[sequence] = range(len(output_rows), len(output_rows) + wanted)
            output_rows.extend(range(len(tokens) - wanted, len(tokens)))
        span_starts.append(len(tokens))
        table_starts.append(table_starts[-1] + len(sequence.tables[0]))
    groups = zip(*(sequence.tables for sequence in ordered), strict=True)
    arrays = {
        "tokens": tokens.tobytes(),
        "positions": positions.tobytes(),
        "span_starts": span_starts.tobytes(),
        "block_tables": b"".join(table for group in groups for table in group),
        "table_starts": table_starts[:-1].tobytes(),
        "output_rows": output_rows.tobytes(),
    }
    step, counts = Step(arrays, touched_blocks), [plan[it] + len(it.guesses) for it in ordered]
    if draws:
        arrays["fed"] = array("i", [draws[it] for it in ordered]).tobytes()
    if any(sequence.adapter for sequence in ordered):
        arrays["adapters"] = _by_row([it.adapter for it in ordered], counts).tobytes()
    if ordered[0].is_mutual:
        arrays["ends"] = _by_row(counts, counts).tobytes()
        readings = [it.sampling.reading for it in ordered]
        if any(seconds := [(it and it.second_text) or 0 for it in readings]):
            seconds = [it or count for it, count in zip(seconds, counts, strict=True)]
            arrays["types"] = (
                (_by_row(seconds, counts) <= np.asarray(positions)).astype(np.int32).tobytes()
            )
    if any(sequence.image_runs for sequence in ordered):
        _add_images(step, ordered, span_starts)
    return step, owned


def _by_row(values: list[int], counts: list[int]) -> NDArray[np.int32]:
    return np.array(values, np.int32).repeat(counts)


def _add_images(step: Step, ordered: list[Sequence], span_starts: array[int]) -> None:
    tokens, positions = (np.frombuffer(step.arrays[it], np.int32) for it in ("tokens", "positions"))
    tokens, ends, turns = tokens.copy(), positions + 1, positions[:, None].repeat(3, axis=1)
    embeddings, given = [], 0
    for sequence, (first, last) in zip(ordered, pairwise(span_starts), strict=True):
        start = int(positions[first])
        turn_by_grids(sequence.image_runs, start, turns[first:last])
        for run, rows, data in overlaps(sequence.image_runs, start, sequence.planned):
            tokens[first:last][rows] = ~np.arange(given, given := given + rows.stop - rows.start)
            embeddings.append(data)
            if run.image.is_mutual:
                ends[first:last][rows] = run.stop
    step.arrays.update(tokens=tokens.tobytes(), ends=ends.tobytes(), turns=turns.tobytes())
    step.embeddings = b"".join(embeddings)
