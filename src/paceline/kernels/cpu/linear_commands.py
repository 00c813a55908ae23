"""Records the commands that multiply by weights."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from paceline.kernels.cpu import experts, interpreter, linear, rowwise
from paceline.kernels.cpu.buffers import Buffer
from paceline.kernels.cpu.packing import PackedMatrix
from paceline.kernels.cpu.pointer import F32, Floats, operand_of
from paceline.kernels.cpu.record import lay_out
from paceline.kernels.cpu.threads import Program
from paceline.kernels.ops import Activation, Mixture

Take: TypeAlias = Callable[[type[Floats], int, int, int], Buffer]  # as `BufferPool.take`
_ACTIVATIONS = {
    "silu": linear.SILU,
    "gelu_tanh": linear.GELU_TANH,
    "gelu": linear.GELU,
    "quick_gelu": linear.QUICK_GELU,
}


class Ending(NamedTuple):
    """What becomes of a linear layer's sums."""

    code: int
    activation: Activation = "silu"
    cap: float = 0


WRITE, ADD = Ending(linear.WRITE), Ending(linear.ADD)


def record_linear(
    program: Program, x: Buffer, matrix: PackedMatrix, ending: Ending, y: Buffer
) -> Buffer:
    arguments = _linear_arguments(program, x, matrix, ending, y)
    program.add(interpreter.LINEAR, arguments, x.rows, linear.ROWS_PER_TASK, matrix.panels)
    return y


def record_mixture(
    program: Program,
    take: Take,
    stored: type[Floats],
    x: Buffer,
    mixture: Mixture,
    y: Buffer,
    adds: bool,
) -> None:
    count, routing, operand = len(mixture.downs), mixture.routing, operand_of(stored)
    chosen, likings = routing.chosen, take(F32, count + routing.groups, x.rows, 1)
    scores = record_linear(program, x, mixture.router, WRITE, take(F32, count, x.rows, 1))
    sorted_x, sorted_y = take(operand, x.width, x.rows, chosen), take(F32, y.width, x.rows, chosen)
    hidden = take(operand, mixture.gate_ups[0].outputs, x.rows, chosen)
    visits = len(sorted_y.as_tensor())

    def scratch(length: int) -> int:
        return program.keep(np.zeros(length, np.int32))

    pieces, piece_count = scratch(visits * experts.PIECE), program.keep(np.zeros(1, np.int64))
    mix = lay_out(
        experts.Mix,
        rows=x.rows,
        experts=count,
        **asdict(routing),
        preferences=program.keep(mixture.preferences.numpy()),
        likings=likings.address,
        likings_stride=likings.stride,
        scores=scores.address,
        scores_stride=scores.stride,
        picks=scratch(visits),
        weights=scratch(visits),
        places=scratch(visits),
        starts=scratch(count + 1),
        pieces=pieces,
        piece_count=piece_count,
        x=x.address,
        sorted_x=sorted_x.address,
        x_stride=x.stride,
        sorted_y=sorted_y.address,
        y=y.address,
        y_stride=y.stride,
        width=y.width,
        adds=adds,
    )

    def through(
        inputs: Buffer, matrices: Sequence[PackedMatrix], ending: Ending, to: Buffer
    ) -> None:
        (stride,) = {b.address - a.address for a, b in pairwise(matrices)} or {0}
        first = program.keep(_linear_arguments(program, inputs, matrices[0], ending, to))
        arguments = lay_out(
            experts.ExpertLinear, linear=first, stride=stride // stored.size, pieces=pieces
        )
        program.add(interpreter.EXPERT_LINEAR, arguments, piece_count, 1, matrices[0].panels)

    program.add(interpreter.ROUTE, mix, x.rows, rowwise.ROWS_PER_TASK)
    program.add_once(interpreter.SORT_VISITS, mix)
    program.add(interpreter.SPREAD, mix, x.rows, rowwise.ROWS_PER_TASK)
    through(sorted_x, mixture.gate_ups, Ending(linear.GATE, mixture.activation), hidden)
    through(hidden, mixture.downs, WRITE, sorted_y)
    program.add(interpreter.COMBINE, mix, x.rows, rowwise.ROWS_PER_TASK)


def _linear_arguments(
    program: Program, x: Buffer, matrix: PackedMatrix, ending: Ending, y: Buffer
) -> NDArray[np.int64]:
    assert x.width == matrix.heads * matrix.inputs
    return lay_out(
        linear.Linear,
        x=x.address,
        x_stride=x.stride,
        weights=matrix.address,
        steps=matrix.steps,
        head_panels=matrix.panels // matrix.heads,
        head_inputs=matrix.inputs,
        bias=program.keep(matrix.bias),
        ending=ending.code,
        activation=_ACTIVATIONS[ending.activation],
        cap=ending.cap,
        y=y.address,
        activated=y.address,
        y_stride=y.stride,
    )
