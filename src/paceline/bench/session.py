"""One run of `paceline bench`."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from paceline.bench.client import Client
from paceline.bench.prompts import Prompts
from paceline.bench.replay import read_requests, replay
from paceline.bench.results import Result
from paceline.bench.workloads import WARM_UP, WORKLOADS, Asker
from paceline.errors import StartupError, explained


@dataclass(frozen=True)
class Plan:
    url: str
    key: str | None
    timeout: float
    model: str | None
    seed: int
    workloads: list[str]
    tokenizer: str | None
    is_greedy: bool
    file: Path | None
    rate: float | None
    concurrency: int | None


@dataclass
class Outcome:
    """It fills as the run goes on, so that an interruption loses only what was unfinished."""

    model: str | None = None  # None if all requests name their own
    results: list[Result] = field(default_factory=list)


async def run_plan(plan: Plan, outcome: Outcome) -> None:
    bodies, model = read_requests(plan.file) if plan.file else [], plan.model
    async with Client(plan.url, plan.key, plan.timeout) as client:
        if not plan.file:
            outcome.model = model or await client.first_model()
            return await _run_workloads(client, outcome.model, plan, outcome.results)
        if not model and not all("model" in it for it in bodies):
            model = await client.first_model()
        bodies = [
            it if "model" in it and not plan.model else it | {"model": model} for it in bodies
        ]
        sending = replay(client, bodies, plan.rate, plan.concurrency, plan.seed)
        outcome.model = model
        outcome.results.append(await _watch(client, plan.file.name, len(bodies), sending))


async def _run_workloads(client: Client, model: str, plan: Plan, results: list[Result]) -> None:
    async def run(name: str) -> Result:
        with explained("give the model's folder or Hugging Face name with --tokenizer"):
            prompts = await asyncio.to_thread(Prompts, plan.tokenizer or model, (plan.seed, name))
        workload = WORKLOADS.get(name, WARM_UP)
        asking = workload.run(Asker(client, model, prompts, plan.is_greedy))
        return await _watch(client, name, workload.requests, asking)

    if errors := (await run("warm-up")).errors:
        raise StartupError(f"the warm-up failed: {next(iter(errors))}")
    for name in plan.workloads:
        results.append(await run(name))


async def _watch(client: Client, name: str, requests: int, work: Awaitable[object]) -> Result:
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # Drawing takes time from a server on the same cores.
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as progress:
        task = progress.add_task(name, total=requests)
        client.timings, client.on_end = [], lambda: progress.advance(task)
        await work
    return Result(name, client.timings)
