"""A running server, as the commands that manage it and chat with it see it."""

import contextlib
import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from typing import Annotated, Any
from urllib.parse import quote

import typer

from paceline.cli.values import option, parse_base_url, parse_keys

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[
    str, option("Server", "The server's.", "--url", "--base-url", envvar="PACELINE_URL")
]
AdminKey = Annotated[
    str | None,
    option(
        "Server", "If the server has keys.", "--admin-key", "--api-key", envvar="PACELINE_ADMIN_KEY"
    ),
]
AnyKey = Annotated[
    str | None,
    option(
        "Server",
        "If the server has keys.",
        "--api-key",
        "--admin-key",
        envvar=["PACELINE_API_KEY", "PACELINE_ADMIN_KEY"],
    ),
]


class RemoteError(Exception):
    pass


class Remote:
    def __init__(self, url: str, key: str | None) -> None:
        self._url, self._key = parse_base_url(url), key and parse_keys([key])[0]
        # The server's variable may hold several.
        if self._key and key == os.environ.get("PACELINE_API_KEY"):
            self._key = self._key.split()[0]

    def call(self, method: str, path: str, body: object = None) -> Any:
        with self._open(method, path, body) as response:
            return json.load(response)

    def events(self, path: str, body: object) -> Iterator[Any]:
        with self._open("POST", path, body) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    if "error" in (event := json.loads(line[5:])):
                        raise RemoteError(event["error"]["message"])
                    yield event
        raise RemoteError("the server broke the answer off")

    @contextlib.contextmanager
    def _open(self, method: str, path: str, body: object) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urllib.request.urlopen(request) as response:
                yield response
        except urllib.error.HTTPError as error:
            message = f"{self._url} answered {error.code} {error.reason}"
            with contextlib.suppress(ValueError, LookupError, TypeError):
                message = json.load(error)["error"]["message"]
            raise RemoteError(message) from error
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise RemoteError(f"no answer came from {self._url}: {cause}") from error


def model_path(name: str) -> str:
    return f"/models/{quote(name, safe='')}"


def printable(text: str) -> str:
    """Without the characters that a terminal would take as orders."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def complain(error: RemoteError) -> None:
    typer.echo(f"paceline: error: {printable(str(error))}", err=True)


@contextlib.contextmanager
def connected(url: str, key: str | None) -> Iterator[Remote]:
    try:
        yield Remote(url, key)
    except RemoteError as error:
        complain(error)
        raise typer.Exit(1) from error
