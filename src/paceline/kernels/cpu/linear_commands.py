"""Records the commands that multiply by weights."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.kernels.cpu import adapters, experts, interpreter, linear, quantize, rowwise
from paceline.kernels.cpu.buffers import BatchInputs, Buffer
from paceline.kernels.cpu.integer_tile import GROUP_TAIL
from paceline.kernels.cpu.packing import PackedMatrix
from paceline.kernels.cpu.pointer import F32, Floats, operand_of
from paceline.kernels.cpu.record import lay_out
from paceline.kernels.cpu.target import TILE_ROWS
from paceline.kernels.cpu.threads import Program
from paceline.kernels.ops import Activation, Mixture
from paceline.protocol import MAX_ADAPTER_RANK

type Take = Callable[[type[Floats], int, int, int], Buffer]  # as `BufferPool.take`
type Arguments = NDArray[np.int64]
_MAX_RANK = 3 * MAX_ADAPTER_RANK  # queries, keys and values are one matrix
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


@dataclass(frozen=True)
class LinearRecorder:
    program: Program
    inputs: BatchInputs
    take: Take
    stored: type[Floats]

    def linear(self, x: Buffer, matrix: PackedMatrix, ending: Ending, y: Buffer) -> Buffer:
        assert x.width == matrix.heads * matrix.inputs
        program, integers = self.program, x
        if width := _integers_width(matrix):
            integers = self.take(F32, width, x.rows, 1)
            arguments = self._quantize(x, matrix, integers)
            program.add(interpreter.QUANTIZE, arguments, x.rows, rowwise.ROWS_PER_TASK)
        arguments = self.arguments(x, integers, matrix, ending, y, self._narrow(x, matrix))
        program.add(interpreter.LINEAR, arguments, x.rows, linear.ROWS_PER_TASK, matrix.panels)
        return y

    def mixture(self, x: Buffer, mixture: Mixture, y: Buffer, adds: bool) -> None:
        program, take = self.program, self.take
        count, routing, operand = len(mixture.downs), mixture.routing, operand_of(self.stored)
        chosen, likings = routing.chosen, take(F32, count + routing.groups, x.rows, 1)
        scores = self.linear(x, mixture.router, WRITE, take(F32, count, x.rows, 1))
        sorted_x, sorted_y = (
            take(operand, x.width, x.rows, chosen),
            take(F32, y.width, x.rows, chosen),
        )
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

        def by_expert(code: int, each: list[Arguments], columns: int) -> None:
            table, fields = program.keep(np.array(each)), len(each[0])
            arguments = lay_out(
                experts.ByExpert, code=code, arguments=table, fields=fields, pieces=pieces
            )
            program.add(interpreter.BY_EXPERT, arguments, piece_count, 1, columns)

        def through(
            inputs: Buffer, matrices: Sequence[PackedMatrix], ending: Ending, to: Buffer
        ) -> None:
            integers = inputs
            if width := max(map(_integers_width, matrices)):
                integers = take(F32, width, x.rows, chosen)
                by_expert(
                    interpreter.QUANTIZE,
                    [self._quantize(inputs, it, integers) for it in matrices],
                    1,
                )
            each = [self.arguments(inputs, integers, it, ending, to, None) for it in matrices]
            by_expert(interpreter.LINEAR, each, matrices[0].panels)

        program.add(interpreter.ROUTE, mix, x.rows, rowwise.ROWS_PER_TASK)
        program.add_once(interpreter.SORT_VISITS, mix)
        program.add(interpreter.SPREAD, mix, x.rows, rowwise.ROWS_PER_TASK)
        through(sorted_x, mixture.gate_ups, Ending(linear.GATE, mixture.activation), hidden)
        through(hidden, mixture.downs, WRITE, sorted_y)
        program.add(interpreter.COMBINE, mix, x.rows, rowwise.ROWS_PER_TASK)

    def _narrow(self, x: Buffer, matrix: PackedMatrix) -> Arguments | None:
        if matrix.deltas is None:
            return None
        slots, rows = self.inputs.adapted[x.rows]
        # No later command takes this buffer before the linear layer has read it.
        low = self.take(operand_of(self.stored), _MAX_RANK, x.rows, 1)
        arguments = lay_out(
            adapters.Adapt,
            slots=slots,
            deltas=self.program.keep(matrix.deltas),
            origin=0,
            x=x.address,
            x_stride=x.stride,
            steps=-(-matrix.inputs // self.stored.pack),
            low=low.address,
            low_stride=low.stride,
        )
        self.program.add(interpreter.NARROW, arguments, rows, TILE_ROWS)
        return arguments

    def _quantize(self, x: Buffer, matrix: PackedMatrix, y: Buffer) -> Arguments:
        grouping = matrix.grouping if _integers_width(matrix) else None
        order = grouping.order if grouping else None
        return lay_out(
            quantize.Quantize,
            x=x.address,
            x_stride=x.stride,
            groups=len(grouping.sources) if grouping else 0,
            size=grouping.size if grouping else 0,
            bits=grouping.input_bits if grouping else 0,
            reorders=order is not None,
            order=0 if order is None else self.program.keep(order.int().numpy()),
            y=y.address,
            shorts=y.address,
            bytes=y.address,
            y_stride=y.stride,
        )

    def arguments(
        self,
        x: Buffer,
        integers: Buffer,
        matrix: PackedMatrix,
        ending: Ending,
        y: Buffer,
        adaptation: Arguments | None,
    ) -> Arguments:
        grouping, inputs = matrix.grouping, self.inputs
        return lay_out(
            linear.Linear,
            x=x.address,
            x_stride=x.stride,
            weights=matrix.address,
            words=matrix.address,
            **matrix.form._asdict(),
            bits=grouping.bits if grouping else 0,
            input_bits=grouping.input_bits if grouping else 0,
            integers=integers.address,
            integers_stride=integers.stride,
            adapted_rows=inputs.no_rows if adaptation is None else inputs.adapted[x.rows][1],
            adaptation=0 if adaptation is None else self.program.keep(adaptation),
            head_panels=matrix.panels // matrix.heads,
            head_inputs=matrix.inputs,
            bias=self.program.keep(matrix.bias),
            ending=ending.code,
            activation=_ACTIVATIONS[ending.activation],
            cap=ending.cap,
            y=y.address,
            activated=y.address,
            y_stride=y.stride,
        )


def _integers_width(matrix: PackedMatrix) -> int:
    """In words, of a row of inputs as integers. 0 if the matrix takes floats."""
    if not (grouping := matrix.grouping) or grouping.kind == "fp8":
        return 0
    return len(grouping.sources) * (grouping.size * grouping.input_bits // 32 + GROUP_TAIL)
