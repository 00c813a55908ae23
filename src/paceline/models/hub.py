"""Finds a model: a folder, or a Hugging Face repository that is downloaded as needed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from paceline.errors import StartupError, one_line
from paceline.host import available_memory, require_memory
from paceline.models.folder import read_config, weight_files

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "*chat_template*",
    "*.py",  # which run only under --trust-remote-code
]


def locate(
    model: str,
    revision: str | None,
    held: float,
    check: Callable[[dict[str, Any]], None] = lambda config: None,
) -> Path:
    """Return the model's folder. What can't be served is refused before its weights are fetched.

    This host's memory must hold at least the share `held` of the saved weights. At 0 they are not
    fetched at all. `check` may refuse its configuration.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise StartupError(f"--revision is for Hugging Face names, but {model} is a folder")
        check(read_config(folder))
        return folder.absolute()
    if folder.exists():
        raise StartupError(f"{model} is a file: give the folder with config.json and safetensors")
    try:
        return _download(model, revision, held, check)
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
    except Exception as error:  # the HTTP library under the Hub's client varies, and its errors
        raise StartupError(
            f"{model!r} is no folder, and fetching it from Hugging Face failed: {one_line(error)}"
        ) from error


def _download(
    name: str, revision: str | None, held: float, check: Callable[[dict[str, Any]], None]
) -> Path:
    with disable_progress_bars():
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES))
    check(read_config(folder, name))
    files = weight_files(folder)
    if held and not all(path.exists() for path in files):
        commit, names = folder.name, [str(path.relative_to(folder)) for path in files]
        with disable_progress_bars():
            listed = snapshot_download(name, revision=commit, allow_patterns=names, dry_run=True)
        if not listed:
            raise StartupError(f"{name} has no weights in the safetensors format")
        size = sum(file.file_size or 0 for file in listed)
        require_memory(int(size * held), "the model's weights", available_memory())
        snapshot_download(name, revision=commit, allow_patterns=names)
    return folder
