"""Declares options, and parses their values."""

import json
import re
from typing import Any

import typer
from yarl import URL


def option(panel: str, meaning: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=meaning, rich_help_panel=panel, **settings)


def parse_base_url(text: str) -> str:
    try:
        url = URL(text)
    except ValueError as error:
        raise typer.BadParameter(f"--base-url is not a URL: {error}") from error
    if url.scheme not in ("http", "https") or not url.host or url.query or url.user:
        raise typer.BadParameter("--base-url is like http://HOST:PORT/v1, with no user or query")
    return str(url.with_path(url.path.rstrip("/") or "/v1"))


def parse_ray_address(text: str) -> str:
    # Ray reads some other values as orders to start a cluster, or to use its remote client.
    if text != "auto" and not re.fullmatch(r"[^/]+:\d+", text):
        raise typer.BadParameter(f"--ray-address is auto, or the head's HOST:PORT, not {text!r}")
    return text


def parse_origins(values: list[str]) -> list[str]:
    """Each value is an origin, several with commas between, or a JSON list as vLLM takes."""
    origins = []
    for value in values:
        try:
            listed = json.loads(value) if value.startswith("[") else value.split(",")
        except ValueError as error:
            raise typer.BadParameter(f"--allowed-origins is not a JSON list: {error}") from error
        origins += [str(origin).strip().rstrip("/") for origin in listed]
    return origins


def parse_keys(values: list[str]) -> list[str]:
    keys = [value.strip() for value in values]
    if not all(keys):
        raise typer.BadParameter("an API key is empty")
    if not all(map(str.isprintable, keys)):
        raise typer.BadParameter("an API key has a control character")
    return keys


def parse_domain(text: str) -> str:
    try:
        return str(URL.build(scheme="http", host=text).host)
    except ValueError as error:
        message = f"--allowed-media-domains takes a host with no scheme or port, not {text!r}"
        raise typer.BadParameter(message) from error
