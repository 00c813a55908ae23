"""Finds a model: a folder, or a Hugging Face repository that is downloaded as needed."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]
from tqdm import tqdm

from paceline.errors import StartupError, one_line
from paceline.host import available_memory, require_memory
from paceline.models import peft
from paceline.models.folder import is_native, read_config, require_known, weight_files
from paceline.models.pipeline_folder import (
    INDEX,
    VARIANTS,
    is_pipeline,
    read_components,
    weighty_components,
)
from paceline.models.pooling import read_pooling
from paceline.models.quantization import read_quantization

type OnBytes = Callable[[int, int], None]  # those done, and all

STREAMED = 1e-9  # as the share of the weights that is held: they only pass through
_COMPONENT_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.py")
_SMALL_FILES = [
    INDEX,
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
    "merges.txt",
    "*chat_template*",
    "*.py",  # which run only under --trust-remote-code
]
# `transformers` may have cached a model without these. A lack that matters is an error later.
_SELDOM_NEEDED = ["*.py", "*.md", "tokenizer.model*", "vocab.*", "merges.txt"]
_ABANDONED_SECONDS = 3600
# Behind a mirror it may be set to years, and the client's sockets raise past 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 86400)


def locate(
    model: str,
    revision: str | None,
    held: float,
    check: Callable[[Path], None] | None = None,
    on_bytes: OnBytes = lambda done, total: None,
) -> Path:
    """Return the model's folder. What can't be served is refused before its weights are fetched.

    This host's memory must hold at least the share `held` of the saved weights. At 0 they are not
    fetched at all. `check` may refuse its small files: by default, as the native engine would.
    `on_bytes` may raise to end a download.
    """
    folder, check = _expanded(model), check or partial(require_native, name=model)
    if _is_folder(folder):
        if revision:
            raise StartupError(f"--revision is for Hugging Face names, but {model} is a folder")
        check(folder)
        return folder.absolute()
    if folder.exists():
        raise StartupError(f"{model} is a file: give the folder with config.json and safetensors")
    with _hub_errors(model, revision):
        return _download(model, revision, held, check, on_bytes)


def locate_adapter(name: str) -> Path:
    return _locate_files(name, [peft.CONFIG, peft.WEIGHTS])


def locate_tokenizer(name: str) -> Path:
    return _locate_files(name, _SMALL_FILES)


def _locate_files(name: str, patterns: list[str]) -> Path:
    if _is_folder(folder := _expanded(name)):
        return folder
    with _hub_errors(name, None):
        return _snapshot(name, None, patterns)


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    fetch = partial(snapshot_download, name, revision=revision, allow_patterns=patterns)
    with disable_progress_bars():
        try:
            return Path(fetch())
        except errors.LocalEntryNotFoundError, errors.GatedRepoError:  # so try the cache alone
            with suppress(errors.LocalEntryNotFoundError):
                return Path(fetch(ignore_patterns=_SELDOM_NEEDED, local_files_only=True))
            raise


def _remove_abandoned_downloads(folder: Path) -> None:
    """Those of a process that was ended. The Hub's client neither resumes nor deletes them."""
    for path in folder.parents[1].glob("blobs/*.*.incomplete"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _is_folder(path: Path) -> bool:
    """Unlike `is_dir`, it does not take one that may not be read for a name to download."""
    try:
        return stat.S_ISDIR(path.stat().st_mode)
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    except OSError as error:
        raise StartupError(f"{error.strerror}: {path}") from error


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (the other raises for an unknown user)


@contextmanager
def _hub_errors(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except errors.HFValidationError as error:
        raise StartupError(f"{model!r} is neither a folder nor a Hugging Face name") from error
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{model} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"{model!r} is not a folder, and Hugging Face has no such model "
            "(for a private one, set HF_TOKEN)"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision!r}") from error
    except (errors.LocalEntryNotFoundError, errors.DryRunError) as error:
        raise StartupError(
            f"{model!r} is no folder, is not wholly in the cache, and Hugging Face can't be "
            f"reached: {one_line(error)}"
        ) from error
    except Exception as error:  # the HTTP library under the Hub's client varies, and its errors
        raise StartupError(
            f"{model!r} is no folder, and fetching it from Hugging Face failed: {one_line(error)}"
        ) from error


def require_native(folder: Path, name: str) -> None:
    require_known(folder, None if _expanded(name).is_dir() else name)
    config = read_config(folder)
    if read_quantization(folder) and not is_native(config["model_type"]):
        raise StartupError(
            f"a quantized {config['model_type']} model is not supported: it is no native decoder"
        )
    read_pooling(folder)


def _download(
    name: str, revision: str | None, held: float, check: Callable[[Path], None], on_bytes: OnBytes
) -> Path:
    folder = _snapshot(name, revision, _SMALL_FILES)
    _remove_abandoned_downloads(folder)
    if is_pipeline(folder):
        small = [f"{part}/{it}" for part in read_components(folder) for it in _COMPONENT_FILES]
        _snapshot(name, folder.name, small)
    check(folder)
    lacking = [
        forms
        for forms in _weight_forms(folder)
        if not any(all(map(Path.exists, files)) for files in forms)
    ]
    if held and lacking:
        _download_weights(name, folder, lacking, held, on_bytes)
    return folder


def _weight_forms(folder: Path) -> list[list[list[Path]]]:
    """For each part of the model, the sets of files that would do, best first."""
    if not is_pipeline(folder):
        return [[weight_files(folder)]]
    return [list(map(it.weight_files, VARIANTS)) for it in weighty_components(folder).values()]


def _download_weights(
    name: str, folder: Path, parts: list[list[list[Path]]], held: float, on_bytes: OnBytes
) -> None:
    commit, wanted = folder.name, list[str]()
    with disable_progress_bars():
        listed = snapshot_download(
            name, revision=commit, allow_patterns="*.safetensors", dry_run=True
        )
    sizes = {folder / it.filename: it.file_size or 0 for it in listed}
    size = 0
    for forms in parts:
        if not (files := next((it for it in forms if sizes.keys() >= set(it)), None)):
            raise StartupError(f"{name} has no weights in the safetensors format")
        wanted += [str(path.relative_to(folder)) for path in files]
        size += sum(sizes[path] for path in files)
    require_memory(int(size * held), "the model's weights", available_memory())

    class Meter(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            self._counts_bytes = settings.get("unit") == "B"
            settings.pop("name", None)
            super().__init__(*arguments, **settings | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes:
                self.n += n or 0
                on_bytes(min(int(self.n), size), size)

    snapshot_download(name, revision=commit, allow_patterns=wanted, tqdm_class=Meter)
