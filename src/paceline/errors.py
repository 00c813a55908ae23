"""Errors whose message is meant for the user, and is shown without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class StartupError(Exception):
    """A model can't be served as asked."""


class NoRoomError(StartupError):
    """No host has room for a replica, after some time of waiting for one."""


class RequestError(Exception):
    """One request can't be answered."""

    def __init__(
        self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def one_line(error: BaseException) -> str:
    """A library's message, made fit to quote inside one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Whatever a library raises in here becomes a message that begins with `failure`."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{failure}: {error}") from error
    except Exception as error:
        raise StartupError(f"{failure}: {type(error).__name__}: {one_line(error)}") from error
