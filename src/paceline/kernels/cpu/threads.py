"""The compute threads, and the programs that they run."""

import ctypes
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.host import usable_cores
from paceline.kernels.cpu import attention, linear
from paceline.kernels.cpu.interpreter import COUNTER_STRIDE, Command, Job, Team, work
from paceline.kernels.cpu.pointer import I64, Floats
from paceline.kernels.cpu.record import lay_out
from paceline.kernels.cpu.target import CACHE_LINE, PANEL, TILE_ROWS
from paceline.kernels.cpu.tile import RUN
from paceline.memory import private_bytes, round_up

# In units of 4 bytes.
_WORKSPACE = {
    "sums": max(linear.ROWS_PER_TASK * PANEL, TILE_ROWS * attention.MAX_HEAD_SIZE),
    "runs": 2 * RUN * attention.MAX_RUNS,
    "scores": TILE_ROWS * attention.SCORES_STRIDE,
    "weights": TILE_ROWS * attention.SCORES_STRIDE,
    "segment_peaks": TILE_ROWS,
    "segment_masses": TILE_ROWS,
    "peaks": attention.MAX_QUERIES,
    "masses": attention.MAX_QUERIES,
    "outputs": attention.MAX_QUERIES * attention.MAX_HEAD_SIZE,
    "expanded": linear.CHUNK_STEPS * PANEL,
}


_ONE = np.ones(1, np.int64)


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data


class Program:
    """A list of commands. It keeps alive the memory that they point to."""

    def __init__(self, threads: int) -> None:
        """`threads` is the most that may run it."""
        self._threads = threads
        self._commands: list[NDArray[np.int64]] = []
        self._kept: list[object] = []

    def keep(self, array: NDArray[Any]) -> int:
        self._kept.append(array)
        return address(array)

    def add(
        self, code: int, arguments: NDArray[np.int64], rows: int, per_task: int, columns: int = 1
    ) -> None:
        """`rows` is the address at which each step gives the number of rows."""
        fields = {"rows": rows, "rows_per_task": per_task, "columns": columns}
        self._commands.append(lay_out(Command, code=code, arguments=self.keep(arguments), **fields))

    def add_once(self, code: int, arguments: NDArray[np.int64]) -> None:
        """A command of one task."""
        self.add(code, arguments, address(_ONE), 1)

    def finish(self) -> None:
        self.length = length = len(self._commands)
        # Not `private_bytes`, which would take a huge page for each of hundreds of programs.
        self.counters = np.zeros(length * (self._threads + 1) * COUNTER_STRIDE, np.int64)
        commands = self.keep(np.array(self._commands))
        self.job = lay_out(Job, commands=commands, length=length, counters=address(self.counters))


class Threads:
    """The calling thread and its helpers, which sleep between programs."""

    def __init__(self, count: int, stored: type[Floats]) -> None:
        self.count = self.wanted = count  # any thread may change what is wanted
        self.most = most = max(count, usable_cores())
        sizes = [round_up(4 * size, CACHE_LINE) for size in _WORKSPACE.values()]
        self._memory = private_bytes(most * sum(sizes))
        self._workspaces = address(self._memory) + np.cumsum([0, *sizes * most][:-1])
        self._wake, self._returned = np.zeros((2, 16), np.int64)
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(address(self._wake)), 0, 0)
        self._job = lay_out(Job, commands=0, length=0, counters=0)
        self._stored = stored(0)
        self._hire()

    def run(self, program: Program) -> None:
        if (wanted := min(self.wanted, self.most)) != self.count:
            self.close()
            self.count = wanted
            self._hire()
        program.counters[: program.length * (self.count + 1) * COUNTER_STRIDE] = 0
        self._job[:] = program.job
        self._work(0)

    def close(self) -> None:
        self._job.fill(0)
        self._work(0)
        for helper in self._helpers:
            helper.join()

    def _hire(self) -> None:
        self._team = lay_out(
            Team,
            threads=self.count,
            workspaces=address(self._workspaces),
            wake=address(self._wake),
            job=address(self._job),
            returned=address(self._returned),
        )
        self._pointer = I64(address(self._team))
        self._helpers = [
            threading.Thread(target=self._work, args=[index], name="compute", daemon=True)
            for index in range(1, self.count)
        ]
        for helper in self._helpers:
            helper.start()

    def _work(self, thread: int) -> None:
        work(self._pointer, thread, self._stored)
