"""Reads config.json as `transformers` does, with its defaults and older spellings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.errors import StrictDataclassError

from paceline.errors import StartupError, one_line
from paceline.models.architecture import Config
from paceline.models.folder import read_config


@contextmanager
def open_config(folder: Path) -> Iterator[Config]:
    """What goes wrong while it is being used is the file's fault."""
    from transformers import AutoConfig  # the gateway starts its replicas before it needs this

    settings = read_config(folder)
    try:
        yield AutoConfig.for_model(**settings)
    except (ValueError, TypeError, KeyError, ArithmeticError, StrictDataclassError) as error:
        raise StartupError(f"{folder / 'config.json'} is not valid: {one_line(error)}") from error
