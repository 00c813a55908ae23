"""The commands and their options."""

from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.api.hosting.spec import ModelSpec
from paceline.cli import manage
from paceline.cli.bench import bench
from paceline.cli.chat import chat
from paceline.cli.flags import given_flags, read_spec, with_flags
from paceline.cli.values import option, parse_domain, parse_keys, parse_origins, parse_ray_address

_SEVERAL_ADAPTERS = {"allow_extra_args": True}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """A fast OpenAI-compatible server for open models."""


@app.command(context_settings=_SEVERAL_ADAPTERS)
@with_flags(ModelSpec)
def serve(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(help="A Hugging Face name, or a folder. With none, launch models later."),
    ] = None,
    host: Annotated[str, option("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("Server", "0 picks a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None,
        option("Server", "A key that clients must send. Repeatable.", envvar="PACELINE_API_KEY"),
    ] = None,
    admin_key: Annotated[
        str | None, option("Server", "The operator's key.", envvar="PACELINE_ADMIN_KEY")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, option("Server", "A site whose pages may call the server. Repeatable.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None,
        option("Server", "Fetch images only from this host, even a private one. Repeatable."),
    ] = None,
    ssl_certfile: Annotated[Path | None, option("Server", "Serve HTTPS.")] = None,
    ssl_keyfile: Annotated[Path | None, option("Server", "The certificate's key.")] = None,
    state_dir: Annotated[
        Path | None, option("Server", "Where launched models and made-up keys are kept.")
    ] = None,
    ray_address: Annotated[
        str | None, option("Server", "Place ranks on this Ray cluster: auto, or HOST:PORT.")
    ] = None,
    trust_remote_code: Annotated[
        bool, option("Server", "Run the code in models' folders.", "--trust-remote-code")
    ] = False,
    **flags: Any,
) -> None:
    """Serve models over the OpenAI API."""
    from paceline.cli.serve import ServerOptions, run_server  # slow, and no use to --help

    if ssl_keyfile and not ssl_certfile:
        raise typer.BadParameter("--ssl-keyfile needs --ssl-certfile")
    if model is None and (unused := [it for it in given_flags(flags) if it != "--device"]):
        raise typer.BadParameter(f"{unused[0]} needs a MODEL: give it to `paceline launch`")
    options = ServerOptions(
        spec=None if model is None else read_spec(model, flags, context.args),
        device=flags["device"],
        trust_remote_code=trust_remote_code,
        ray_address=None if ray_address is None else parse_ray_address(ray_address),
        host=host,
        port=port,
        keys=parse_keys([*(api_key or []), *([] if admin_key is None else [admin_key])]),
        admin_key=admin_key and admin_key.strip(),
        allowed_origins=parse_origins(allowed_origins or []),
        media_domains=frozenset(map(parse_domain, allowed_media_domains or [])),
        certificate=ssl_certfile,
        private_key=ssl_keyfile,
        state_folder=state_dir,
    )
    run_server(options)


app.command(context_settings=_SEVERAL_ADAPTERS)(manage.launch)
app.command("list")(manage.list_models)
app.command()(manage.scale)
app.command()(manage.stop)
app.command()(chat)
app.command()(bench)
