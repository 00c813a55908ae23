"""The commands that manage a running server's models."""

import contextlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from paceline.api.hosting.spec import Counts, ModelSpec
from paceline.cli.flags import read_flags, read_spec, with_flags
from paceline.cli.progress import LoadProgress
from paceline.cli.remote import (
    DEFAULT_URL,
    AdminKey,
    AnyKey,
    RemoteError,
    Url,
    connected,
    model_path,
    printable,
)

Name = Annotated[str, typer.Argument(help="The model's name in the API.")]
_POLL_SECONDS = 0.2


@with_flags(ModelSpec)
def launch(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder on the server.")],
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    **flags: Any,
) -> None:
    """Add a model to a running server. It comes back after a restart."""
    spec = read_spec(model, flags, context.args)
    body, path = spec.model_dump(exclude_defaults=True), model_path(spec.name)
    with connected(url, admin_key) as server, ThreadPoolExecutor(1) as background:
        launching = background.submit(server.call, "POST", "/models", body)
        try:
            with LoadProgress() as bar:
                while wait([launching], _POLL_SECONDS).not_done:
                    with contextlib.suppress(RemoteError):  # the launch itself will say why
                        now = server.call("GET", f"{path}/progress")
                        bar.show(now["state"], now["done_bytes"], now["total_bytes"])
        except KeyboardInterrupt:
            server.call("POST", f"{path}/cancel")
            raise
        launching.result()
    typer.echo(f"{spec.name} is ready.")


def list_models(
    url: Url = DEFAULT_URL,
    api_key: AnyKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it for a program.")] = False,
) -> None:
    """Show a running server's models."""
    with connected(url, api_key) as server:
        cluster = server.call("GET", "/cluster")
    if as_json:
        return typer.echo(json.dumps(cluster, indent=2))
    if not cluster["models"]:
        return typer.echo("No model is served. `paceline launch MODEL` adds one.")
    columns = Column("Name", overflow="fold"), "Type", "State", "Replicas", "Running", "Waiting"
    table = Table(*columns, box=None, pad_edge=False)
    for model in cluster["models"]:
        own = [it for it in cluster["replicas"] if it["model"] == model["id"]]
        share = f" {model['progress']:.0%}" if model["total_bytes"] else ""
        cells = [model["id"], model["model_type"] or "", model["state"] + share, _summary(own)]
        cells += [str(sum(it[name] for it in own)) for name in ("running", "waiting")]
        table.add_row(*map(printable, cells))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 10_000
    console.print(table)
    for model in cluster["models"]:
        if model["error"]:
            typer.echo(printable(f"{model['id']} failed: {model['error']}"))


@with_flags(Counts)
def scale(name: Name, url: Url = DEFAULT_URL, admin_key: AdminKey = None, **flags: Any) -> None:
    """Change a model's replicas while it serves."""
    counts = read_flags(Counts, flags)
    with connected(url, admin_key) as server:
        answer = server.call("POST", f"{model_path(name)}/scale", counts.model_dump())
    typer.echo(f"{name}: {_summary(answer['replicas'])}.")


def stop(name: Name, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Take a model off a running server."""
    with connected(url, admin_key) as server:
        server.call("DELETE", model_path(name))
    typer.echo(f"{name} is stopped.")


def _summary(replicas: list[dict[str, Any]]) -> str:
    kinds = Counter(f"{it['role']} {it['state']}".removeprefix("both ") for it in replicas)
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items())
