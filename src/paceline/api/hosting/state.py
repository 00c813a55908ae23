"""What a server keeps from one run to the next, in a folder that is its alone."""

import contextlib
import fcntl
import json
import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pydantic import Field

from paceline.api.bodies.base import Body
from paceline.api.errors import translated
from paceline.api.hosting.spec import ModelSpec
from paceline.errors import RequestError, StartupError
from paceline.models.folder import is_there, read_json, read_text

_VERSION = 1


class Stored(Body):
    launch: ModelSpec
    cache_bytes: int | None = Field(None, ge=0)  # a replica's, so that all fit as they did


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._models = path, path / "models.json"
        self.is_ours, self.problem = False, ""

    def lock(self) -> None:
        """Until this process ends, however it does."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = (
                "another server uses it" if isinstance(error, BlockingIOError) else error.strerror
            )
            self.problem = f"can't keep state in {self.path}: {cause}. Give another --state-dir"
            raise StartupError(self.problem) from error
        self.is_ours = True

    def key(self, name: str) -> str:
        """The one in an owner-only file, which is made on first use."""
        path = self.path / name
        if not os.path.exists(path):  # noqa: PTH110 (it never raises)
            self._write(path, f"pl1-{secrets.token_urlsafe(32)}\n")
        if not (key := read_text(path).strip()):
            raise StartupError(f"{path} is empty: delete it to get a new key")
        with contextlib.suppress(OSError):  # a mounted secret is read-only
            path.chmod(0o600)
        return key

    def read_models(self) -> list[Stored]:
        if not is_there(self._models):
            return []
        record = read_json(self._models)
        if (version := record.get("version")) != _VERSION:
            raise StartupError(
                f"{self._models} has version {version!r}; this release reads {_VERSION}"
            )
        if not isinstance(models := record.get("models"), list):
            raise StartupError(f"{self._models} has no list of models")
        stored = []
        for number, fields in enumerate(models, 1):
            try:
                stored.append(translated(Stored, fields))
            except RequestError as error:
                where = f"model {number} in {self._models}"
                raise StartupError(f"mend or remove {where}: {error}") from error
        return stored

    def write_models(self, stored: Iterable[Stored]) -> None:
        models = [it.model_dump(exclude_defaults=True) for it in stored]
        self._write(
            self._models, json.dumps({"version": _VERSION, "models": models}, indent=2) + "\n"
        )

    def _write(self, path: Path, text: str) -> None:
        """Whole or not at all, even if the power fails."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path) as scratch:
                (draft := Path(scratch, path.name)).touch(0o600)
                with draft.open("w") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file)
                draft.replace(path)
            os.fsync(folder := os.open(self.path, os.O_RDONLY))
            os.close(folder)
        except OSError as error:
            raise StartupError(f"can't write {path}: {error.strerror}") from error
