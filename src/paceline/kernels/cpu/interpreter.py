"""Runs a recorded program on several threads, without Python and without the GIL.

Every thread walks the same commands. A command's tasks are dealt out in contiguous shares; a
thread that has finished its own takes from the others', so a late or interrupted thread delays
no more than the task in its hands. No result depends on which thread ran a task.
"""

import platform
from typing import NamedTuple

from llvmlite import ir

from paceline.kernels.cpu.adapters import Adapt, narrow
from paceline.kernels.cpu.attention import Attend, Workspace, attend, rotate_and_store
from paceline.kernels.cpu.compiler import (
    INT32,
    INT64,
    call,
    emit,
    entry_point,
    inlined,
    kernel,
    primitive,
)
from paceline.kernels.cpu.embedding import Embed, embed
from paceline.kernels.cpu.experts import (
    PIECE,
    ByExpert,
    Mix,
    combine,
    route,
    sort_visits,
    spread,
)
from paceline.kernels.cpu.linear import Linear, linear
from paceline.kernels.cpu.pointer import I64, Floats
from paceline.kernels.cpu.quantize import Quantize, quantize
from paceline.kernels.cpu.record import read
from paceline.kernels.cpu.rowwise import (
    CopyRuns,
    Gather,
    LayerNorm,
    NormInPlace,
    RmsNorm,
    Sum,
    copy_runs,
    gather,
    layer_norm,
    norm_in_place,
    rms_norm,
    sum_parts,
)
from paceline.kernels.cpu.sampling import Sample, sample
from paceline.kernels.cpu.target import CACHE_LINE
from paceline.kernels.cpu.tile import count_parts, even_share

EMBED, RMS_NORM, GATHER, LINEAR, ROTATE_AND_STORE, ATTEND, SAMPLE, MEET, SUM = range(9)
NORM_IN_PLACE, COPY_RUNS, ROUTE, SORT_VISITS, SPREAD, BY_EXPERT, COMBINE = range(9, 16)
QUANTIZE, NARROW, LAYER_NORM, MERGE = range(16, 20)
COUNTER_STRIDE = CACHE_LINE // 8
_SPINS_BEFORE_YIELD, _SPINS_BEFORE_SLEEP = 200, 100_000


class Command(NamedTuple):
    """Its tasks are groups of rows times `columns`."""

    code: int
    arguments: I64
    rows: I64  # where the step's number of rows will be
    rows_per_task: int
    columns: int


class Meet(NamedTuple):
    """A barrier between processes."""

    arrivals: I64  # in memory that they share: how often any of them has come to one
    passed: I64  # how many this one has come to
    ranks: int


class Job(NamedTuple):
    commands: I64
    length: int
    counters: I64  # [command][each thread's tasks taken, then all tasks done], zeroed


class Team(NamedTuple):
    threads: int
    workspaces: I64
    wake: I64  # a semaphore
    job: I64
    returned: I64  # helpers that have left the job


_COMMAND_FIELDS, _WORKSPACE_FIELDS = len(Command._fields), len(Workspace._fields)


@entry_point
def work(address: I64, thread: int, stored: Floats) -> None:
    """Thread 0 runs the team's job and returns. Helpers run each job, until an empty one."""
    team = read(Team, address, stored)
    if thread == 0:
        team.returned[0] = 0
        for _ in range(team.threads - 1):
            _post(team.wake)
    while True:
        while thread and not _wait(team.wake):
            pass
        job = read(Job, team.job, stored)
        _run_job(team, job, thread, stored)
        if thread == 0:
            _await(team.returned, team.threads - 1)
            return
        _fetch_add(team.returned, 1)
        if job.length == 0:
            return


@inlined
def _run_job(team: Team, job: Job, thread: int, stored: Floats) -> None:
    workspace = read(Workspace, team.workspaces + thread * _WORKSPACE_FIELDS, stored)
    for index in range(job.length):
        command = read(Command, job.commands + index * _COMMAND_FIELDS, stored)
        tasks = count_parts(command.rows[0], command.rows_per_task) * command.columns
        counters = job.counters + index * (team.threads + 1) * COUNTER_STRIDE
        done, finished = counters + team.threads * COUNTER_STRIDE, 0
        for turn in range(team.threads):
            owner = (thread + turn) % team.threads
            first, last = even_share(tasks, team.threads, owner)
            taken = counters + owner * COUNTER_STRIDE
            while first + _atomic_read(taken) < last:
                task = first + _fetch_add(taken, 1)
                if task < last:
                    _run_task(command, task, thread, workspace, stored)
                    finished += 1
        if finished:
            _fetch_add(done, finished)
        _await(done, tasks)


@inlined
def _run_task(command: Command, task: int, thread: int, work: Workspace, stored: Floats) -> None:
    code, arguments, rows = command.code, command.arguments, command.rows[0]
    groups = count_parts(rows, command.rows_per_task)
    first, last = even_share(rows, groups, task // command.columns)
    if code == BY_EXPERT:  # whose "rows" are pieces
        each = read(ByExpert, arguments, stored)
        piece, code = each.pieces + first * PIECE, each.code
        arguments, first, last = each.arguments + piece[0] * each.fields, piece[1], piece[2]
    if code == LINEAR:
        op, panel = read(Linear, arguments, stored), task % command.columns
        linear(op, first, last, panel, work.sums, work.runs, work.expanded)
    elif code == NARROW:
        narrow(read(Adapt, arguments, stored), first, last, work.sums, work.runs)
    elif code == SORT_VISITS:
        sort_visits(read(Mix, arguments, stored))
    elif code in (ATTEND, MERGE):
        attend(read(Attend, arguments, stored), task, code == MERGE, work)
    elif code == MEET:
        _meet(read(Meet, arguments, stored))
    else:
        for row in range(first, last):
            if code == RMS_NORM:
                rms_norm(read(RmsNorm, arguments, stored), row)
            elif code == ROTATE_AND_STORE:
                rotate_and_store(read(Attend, arguments, stored), row, rows, work)
            elif code == QUANTIZE:
                quantize(read(Quantize, arguments, stored), row, work.sums)
            elif code == LAYER_NORM:
                layer_norm(read(LayerNorm, arguments, stored), row)
            elif code == SUM:
                sum_parts(read(Sum, arguments, stored), row)
            elif code == NORM_IN_PLACE:
                norm_in_place(read(NormInPlace, arguments, stored), row)
            elif code == COPY_RUNS:
                copy_runs(read(CopyRuns, arguments, stored), row)
            elif code == ROUTE:
                route(read(Mix, arguments, stored), row)
            elif code == SPREAD:
                spread(read(Mix, arguments, stored), row)
            elif code == COMBINE:
                combine(read(Mix, arguments, stored), row)
            elif code == EMBED:
                lookup = read(Embed, arguments, stored)
                embed(lookup, read(Linear, lookup.table, stored), row, work.expanded)
            elif code == GATHER:
                gather(read(Gather, arguments, stored), row)
            else:
                sample(read(Sample, arguments, stored), row, thread)


@kernel
def _meet(op: Meet) -> None:
    op.passed[0] += 1
    _fetch_add(op.arrivals, 1)
    _await(op.arrivals, op.passed[0] * op.ranks)


@kernel
def _await(counter: I64, least: int) -> None:
    spins = 0
    while _atomic_read(counter) < least:
        spins += 1
        if spins < _SPINS_BEFORE_YIELD:
            _pause()
        elif spins < _SPINS_BEFORE_SLEEP:
            _yield()  # the thread that we wait for may need this core
        else:
            _nap()


@primitive
def _atomic_read(counter: I64) -> int:
    return emit().load_atomic(counter.to(INT64), "acquire", 8)


@primitive
def _fetch_add(counter: I64, amount: int) -> int:
    return emit().atomic_rmw("add", counter.to(INT64), amount, "acq_rel")


@primitive
def _pause() -> None:
    if platform.machine() == "x86_64":
        call("llvm.x86.sse2.pause", ir.VoidType())


@primitive
def _yield() -> None:
    call("sched_yield", INT32)


@primitive
def _nap() -> None:
    call("usleep", INT32, INT32(100))


@primitive
def _post(semaphore: I64) -> None:
    call("sem_post", INT32, semaphore.value)


@primitive
def _wait(semaphore: I64) -> bool:
    """False if a signal interrupted the wait."""
    return emit().icmp_signed("==", call("sem_wait", INT32, semaphore.value), INT32(0))
