"""Reads config.json as `transformers` does, with its defaults and older spellings."""

from pathlib import Path

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from paceline.errors import StartupError, one_line
from paceline.models.architecture import Architecture
from paceline.models.families import FAMILIES
from paceline.models.folder import read_config
from paceline.models.rotary import Rotary, read_rotaries


def read_model(folder: Path, context: int | None) -> tuple[Architecture, tuple[Rotary, ...]]:
    """`context` is what --max-model-len asks for."""
    settings = read_config(folder)
    try:
        config = AutoConfig.for_model(**settings)
        architecture = FAMILIES[settings["model_type"]](config)
        return architecture, read_rotaries(config, architecture, context)
    except (ValueError, TypeError, KeyError, ArithmeticError, StrictDataclassError) as error:
        raise StartupError(f"{folder / 'config.json'} is not valid: {one_line(error)}") from error
