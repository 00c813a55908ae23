"""The `bench` command."""

import json
import math
import os
import random
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from paceline.cli.process import prepare_process
from paceline.cli.values import option, parse_base_url, parse_keys
from paceline.errors import StartupError, explained

_INTERRUPTED = 130
_DEFAULT_WORKLOADS = ["solo", "batch"]


def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(help="solo, batch, long, agents, typos, schema. By default the first two."),
    ] = None,
    base_url: Annotated[
        str, option("Server", "As for the openai client. With no path, /v1 is added.")
    ] = "http://127.0.0.1:8000/v1",
    api_key: Annotated[
        str | None, option("Server", "The key to send.", envvar="PACELINE_API_KEY")
    ] = None,
    model: Annotated[str | None, option("Server", "By default the first that it lists.")] = None,
    timeout: Annotated[
        int, option("Server", "Seconds of silence after which a request has failed.", min=1)
    ] = 900,
    tokenizer: Annotated[
        str | None,
        option("Workloads", "A folder or Hugging Face name. By default the model's name."),
    ] = None,
    greedy: Annotated[bool, option("Workloads", "Use a temperature of 0.", "--greedy")] = False,
    seed: Annotated[
        int | None, option("Workloads", "Of prompts and arrivals. By default a new one.")
    ] = None,
    requests: Annotated[
        Path | None, option("Your own requests", "A JSON Lines file of request bodies.")
    ] = None,
    request_rate: Annotated[
        float | None, option("Your own requests", "Requests a second. By default all at once.")
    ] = None,
    max_concurrency: Annotated[
        int | None, option("Your own requests", "The most that are open at a time.", min=1)
    ] = None,
    json_file: Annotated[
        Path | None,
        option("Output", "Write the figures here; - prints them.", "--json", allow_dash=True),
    ] = None,
    plot: Annotated[Path | None, option("Output", "Draw them here: .png, .svg or .pdf.")] = None,
) -> None:
    """Time any OpenAI-compatible server."""
    prepare_process()
    import uvloop

    from paceline.bench.reports import PLOT_SUFFIXES, save_plot, table
    from paceline.bench.session import Outcome, Plan, run_plan
    from paceline.bench.workloads import WORKLOADS

    if requests and (workloads or greedy or tokenizer):
        raise typer.BadParameter("--requests goes with no workload, --greedy or --tokenizer")
    if not requests and (request_rate is not None or max_concurrency):
        raise typer.BadParameter("--request-rate and --max-concurrency need --requests")
    if request_rate is not None and not request_rate > 0:
        raise typer.BadParameter("--request-rate must be above 0")
    if unknown := set(workloads or []) - set(WORKLOADS):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(WORKLOADS)}")
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise typer.BadParameter(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}")
    prints_json = str(json_file) == "-"
    outputs = [it for it in (plot, None if prints_json else json_file) if it]
    files = [it.resolve() for it in (*outputs, requests) if it]
    if len(set(files)) < len(files):
        raise typer.BadParameter("--requests, --json and --plot must be different files")
    for path in outputs:
        _require_writable(path)
    plan = Plan(
        url=parse_base_url(base_url),
        key=None if api_key is None else parse_keys([api_key])[0],
        timeout=timeout,
        model=model,
        seed=random.randrange(10**6) if seed is None else seed,
        workloads=list(dict.fromkeys(workloads or _DEFAULT_WORKLOADS)),
        tokenizer=tokenizer,
        is_greedy=greedy,
        file=requests,
        rate=None if request_rate == math.inf else request_rate,
        concurrency=max_concurrency,
    )
    outcome, status = Outcome(), 0
    try:
        try:
            uvloop.run(run_plan(plan, outcome))
        except KeyboardInterrupt:
            if not outcome.results:
                raise
            status = _INTERRUPTED
        model, results = outcome.model, outcome.results
        Console(stderr=prints_json).print(table(results))
        each = [{"workload": it.name, **it.figures(), "errors": it.errors} for it in results]
        document = {"version": 1, "model": model, "seed": plan.seed, "results": each}
        with explained("can't save the results"):
            if prints_json:
                typer.echo(json.dumps(document, indent=2))
            elif json_file:
                json_file.write_text(json.dumps(document, indent=2) + "\n")
            if plot:
                save_plot(results, plot)
    except StartupError as error:
        typer.echo(f"paceline: error: {error}", err=True)
        raise typer.Exit(1) from error
    for result in results:
        for cause, count in result.errors.most_common(5):
            typer.echo(f"{result.name}: {count} failed: {cause}", err=True)
    raise typer.Exit(status or int(any(it.errors for it in results)))


def _require_writable(path: Path) -> None:
    """Before a long run, and not after it."""
    is_placed = path.parent.is_dir() and not path.is_dir()
    if not (is_placed and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise typer.BadParameter(f"can't write to {path}")
