"""Records the commands that only move or add a row's numbers."""

from typing import NamedTuple

from paceline.kernels.cpu import interpreter, rowwise
from paceline.kernels.cpu.buffers import Buffer
from paceline.kernels.cpu.record import lay_out
from paceline.kernels.cpu.threads import Program


class Runs(NamedTuple):
    """Places in each row of a buffer."""

    buffer: Buffer
    start: int = 0
    step: int = 0


def record_copy(program: Program, runs: int, length: int, x: Runs, y: Runs) -> None:
    """From fp32, to fp32 or to a linear layer's operand."""
    destination = y.buffer.address + y.start * y.buffer.element.size
    arguments = lay_out(
        rowwise.CopyRuns,
        runs=runs,
        length=length,
        x=x.buffer.address + x.start * x.buffer.element.size,
        x_stride=x.buffer.stride,
        x_step=x.step,
        narrows=y.buffer.element is not x.buffer.element,
        y=destination,
        narrowed=destination,
        y_stride=y.buffer.stride,
        y_step=y.step,
    )
    program.add(interpreter.COPY_RUNS, arguments, x.buffer.rows, rowwise.ROWS_PER_TASK)


def record_sum(program: Program, parts: int, count: int, total: Buffer, adds: bool) -> None:
    """`parts` is the address of `count` buffers like `total`, end to end."""
    arguments = lay_out(
        rowwise.Sum,
        parts=parts,
        ranks=count,
        rank_stride=len(total.memory) // 4,
        adds=adds,
        y=total.address,
        stride=total.stride,
    )
    program.add(interpreter.SUM, arguments, total.rows, rowwise.ROWS_PER_TASK)
