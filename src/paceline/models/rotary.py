"""Rotary positions. Kernels pair the two halves of a head's end, so heads are reordered to fit."""

from dataclasses import dataclass

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from paceline.errors import StartupError
from paceline.models.architecture import Architecture, Config

# "dynamic" only departs from the default past the trained context, which is not served.
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # fewer than a head has pairs, if only a part of it turns
    amplitude: float
    max_positions: int
    sections: tuple[int, int] = (0, 0)  # where the pairs for an image's rows and columns begin

    def table(self, positions: int) -> torch.Tensor:
        """[positions, cosines or sines, frequencies]"""
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.frequencies))
        return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(self.amplitude)

    def head_order(self, model: Architecture, size: int) -> torch.Tensor:
        """The checkpoint's dimension for each of ours. Queries and keys may have any one order."""
        count = 2 * len(self.frequencies)
        if model.latent:
            still, turning = torch.arange(size).tensor_split([size - count])
        else:
            turning, still = torch.arange(size).tensor_split([count])
        pairs = turning.view(-1, 2).T if model.rotates_neighbours else turning
        return torch.cat([still, pairs.flatten()])


def read_rotaries(config: Config, model: Architecture, context: int | None) -> tuple[Rotary, ...]:
    """One a layer. `context` is what --max-model-len asks for."""
    if "rope_type" in config.rope_parameters:
        return (_read(config, model, context, None),) * len(model.windows)
    by_type = {it: _read(config, model, context, it) for it in set(config.layer_types)}
    return tuple(by_type[layer_type] for layer_type in config.layer_types)


def _read(
    config: Config, model: Architecture, context: int | None, layer_type: str | None
) -> Rotary:
    head_size = model.latent.turning if model.latent else model.head_size
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, positions = parameters["rope_type"], config.max_position_embeddings
    if kind not in _KINDS:
        raise StartupError(f"rope_type {kind!r} is not supported; {', '.join(_KINDS)} are")
    turning = int(head_size * parameters.get("partial_rotary_factor", 1))
    if head_size % 2 or turning % 2 or not 0 < turning <= head_size:
        raise StartupError(f"rotary positions can't turn {turning} of {head_size} dimensions")
    if turning < head_size and not model.may_rotate_part:
        raise StartupError(f"partial_rotary_factor is not supported for {config.model_type}")
    time, height, width = parameters.get("mrope_section") or (0, 0, turning // 2)
    if 2 * (time + height + width) != turning:
        raise StartupError(f"mrope_section does not add up to {turning // 2}")
    sections = time, time + height
    if kind == "default":
        frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, turning, 2) / turning)
        return Rotary(tuple(frequencies.tolist()), 1.0, positions, sections)
    length = None
    if kind == "longrope":
        # It has other frequencies for long texts. A cache needs one set, so the context decides.
        original = parameters["original_max_position_embeddings"]
        length, positions = (context, positions) if (context or 0) > original else (None, original)
    if kind == "yarn" and parameters["factor"]:
        # Qwen's model cards add YaRN and leave max_position_embeddings as it was.
        stretched = parameters["factor"] * parameters["original_max_position_embeddings"]
        positions = max(positions, int(stretched))
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](
        config, seq_len=length, layer_type=layer_type
    )
    return Rotary(tuple(frequencies.tolist()), amplitude, positions, sections)
