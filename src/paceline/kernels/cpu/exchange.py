"""Memory that a stage's ranks all map, through which they add up and join their results."""

from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.kernels.cpu import interpreter
from paceline.kernels.cpu.buffers import Buffer, row_stride
from paceline.kernels.cpu.pointer import F32
from paceline.kernels.cpu.record import lay_out
from paceline.kernels.cpu.row_commands import record_sum
from paceline.kernels.cpu.target import CACHE_LINE
from paceline.kernels.cpu.threads import Program, Threads, address
from paceline.memory import SharedMemory


class Exchange:
    """Every rank makes the same calls on an empty file, and so finds the same places in it."""

    def __init__(self, file: BinaryIO, rank: int, ranks: int, max_rows: int) -> None:
        self._file, self._rank, self._ranks, self._max_rows = file, rank, ranks, max_rows
        self._used = 0
        self._arrivals = self._take(CACHE_LINE)
        self._passed = np.zeros(1, np.int64)
        self._joined: dict[int, tuple[torch.Tensor, Program]] = {}
        self._turns: dict[int, list[NDArray[np.uint8]]] = {}

    def common(self, width: int, rows: int) -> Buffer:
        stride = row_stride(F32, width)
        return Buffer(self._take(4 * self._max_rows * stride), width, stride, rows)

    def join(self, x: torch.Tensor, first: int, width: int, threads: Threads) -> torch.Tensor:
        """At once, and not as a part of a program."""
        if width not in self._joined:
            self.meet(meeting := Program(threads.most))
            meeting.finish()
            self._joined[width] = self.common(width, 0).as_tensor(), meeting
        whole, meeting = self._joined[width]
        whole[: len(x), first : first + x.shape[1]] = x
        threads.run(meeting)
        result = whole[: len(x)].to(x.dtype, copy=True)
        threads.run(meeting)  # before any rank writes there again
        return result

    def part(self, total: Buffer) -> Buffer:
        """Where this rank writes its term of the next `sum_into(total)`."""
        size = len(total.memory)
        if total.width not in self._turns:
            self._turns[total.width] = [self._take(self._ranks * size) for _ in range(2)]
        own = self._turns[total.width][0][self._rank * size :][:size]
        return Buffer(own, total.width, total.stride, total.rows)

    def sum_into(self, program: Program, total: Buffer, adds: bool) -> None:
        self.meet(program)
        turns = self._turns[total.width]
        record_sum(program, address(turns[0]), self._ranks, total, adds)
        turns.reverse()  # a slower rank may read these parts until the next meeting

    def meet(self, program: Program) -> None:
        places = {"arrivals": address(self._arrivals), "passed": address(self._passed)}
        arguments = lay_out(interpreter.Meet, ranks=self._ranks, **places)
        program.add_once(interpreter.MEET, arguments)

    def _take(self, size: int) -> NDArray[np.uint8]:
        start, self._used = self._used, self._used + size
        return SharedMemory(self._file, self._used).bytes[start : self._used]
