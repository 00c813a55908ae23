"""Reads config.json as `transformers` does, with its defaults and older spellings."""

from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from paceline.errors import StartupError, one_line
from paceline.models.architecture import Architecture, Config
from paceline.models.families import FAMILIES
from paceline.models.folder import read_config

# "dynamic" only departs from the default past the trained context, which is not served.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    amplitude: float
    max_positions: int

    def table(self, positions: int) -> torch.Tensor:
        """[positions, cosines or sines, frequencies]"""
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.frequencies))
        return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(self.amplitude)


def read_model(folder: Path) -> tuple[Architecture, Rotary]:
    settings = read_config(folder)
    try:
        config = AutoConfig.for_model(**settings)
        architecture = FAMILIES[settings["model_type"]](config)
        return architecture, _read_rotary(config, architecture.head_size)
    except (ValueError, TypeError, KeyError, ArithmeticError, StrictDataclassError) as error:
        raise StartupError(f"{folder / 'config.json'} is not valid: {one_line(error)}") from error


def _read_rotary(config: Config, head_size: int) -> Rotary:
    parameters, positions = config.rope_parameters, config.max_position_embeddings
    kind = parameters["rope_type"]
    if kind not in _ROPE_TYPES:
        raise StartupError(f"rope_type {kind!r} is not supported; {', '.join(_ROPE_TYPES)} are")
    if head_size % 2 or parameters.get("partial_rotary_factor", 1) != 1:
        raise StartupError("rotary positions on only a part of each head are not supported")
    if kind == "default":
        exponents = torch.arange(0, head_size, 2).float() / head_size
        frequencies, amplitude = 1 / parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    if kind == "yarn" and parameters["factor"]:
        # Qwen's model cards add YaRN and leave max_position_embeddings as it was.
        stretched = parameters["factor"] * parameters["original_max_position_embeddings"]
        positions = max(positions, int(stretched))
    return Rotary(tuple(frequencies.tolist()), amplitude, positions)
