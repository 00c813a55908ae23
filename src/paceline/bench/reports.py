"""Shows results as a table and as a plot."""

from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from paceline.bench.results import DELAYS, PERCENTILES, Result

_ROWS = {
    "requests": ("Requests", ",d"),
    "failed": ("Failed", ",d"),
    "seconds": ("Seconds", ",.2f"),
    "prompt_tokens": ("Prompt tokens", ",d"),
    "cached_tokens": ("  cached", ",d"),
    "output_tokens": ("Output tokens", ",d"),
    "output_tokens_per_second": ("  a second", ",.1f"),
}
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def table(results: list[Result]) -> Table:
    shown, figures = (
        Table("", box=box.SIMPLE_HEAD, pad_edge=False),
        [it.figures() for it in results],
    )
    for result in results:
        shown.add_column(Text(result.name), justify="right", overflow="fold")
    for name, (label, form) in _ROWS.items():
        shown.add_row(label, *(format(it[name], form) for it in figures))
    for name, label in DELAYS.items():
        shown.add_row(f"{label}, ms")
        for rank in PERCENTILES:
            values = (it.get(f"{name}_p{rank}") for it in figures)
            shown.add_row(
                f"  p{rank}", *("-" if it is None else f"{it * 1e3:,.1f}" for it in values)
            )
    return shown


def save_plot(results: list[Result], path: Path) -> None:
    """For each result: when its requests waited and streamed, and how their delays are spread."""
    from matplotlib.figure import Figure  # slow

    figure = Figure((11, 3 * len(results)), layout="constrained")
    for result, (timeline, spread) in zip(
        results, figure.subplots(len(results), 2, squeeze=False), strict=True
    ):
        bars: dict[str, list[tuple[int, float, float]]] = {
            "Waiting": [],
            "Streaming": [],
            "Failed": [],
        }
        started = result.started
        for row, it in enumerate(result.timings, 1):
            sent, ended = it.sent - started, it.ended - started
            if it.error:
                bars["Failed"].append((row, sent, ended))
            else:
                bars["Waiting"].append((row, sent, sent + it.first_token))
                bars["Streaming"].append((row, sent + it.first_token, ended))
        width = min(10, 110 / len(result.timings))
        for (label, own), colour in zip(bars.items(), ("silver", "C0", "C3"), strict=True):
            if own:
                timeline.hlines(*zip(*own, strict=True), colour, label=label, linewidth=width)
        rate = result.figures()["output_tokens_per_second"]
        timeline.set_title(f"{result.name}: {rate:,.1f} output tokens a second", parse_math=False)
        timeline.set(xlabel="Seconds", ylabel="Request", ylim=(len(result.timings) + 1, 0))
        timeline.locator_params("y", integer=True)
        timeline.legend(loc="upper left", bbox_to_anchor=(1, 1))
        if delays := {name: it for name, it in result.delays().items() if it}:
            for name, values in delays.items():
                spread.ecdf(values, label=DELAYS[name])
            spread.set(xlabel="Seconds", ylabel="Share at or below", xscale="log")
            spread.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)
