"""Rounds weights to integers as they are read, for --quantization."""

import re
from typing import Literal

import torch

from paceline.kernels.ops import Codes, Coding
from paceline.models.stored import StoredTensor
from paceline.settings import Rounding

_GROUP = 64  # inputs
_TABLES = ("model.embed_tokens.weight", "lm_head.weight")
# Not a router, whose errors change the choice of experts, nor what is cut up by head.
_LINEAR = re.compile(r"(model\.layers|encoder\.layer)\.\d+\..*(?<!\.gate)(?<!kv_b_proj)\.weight")
# They are a small part of the weights, and at 4 bits would cause two fifths of the error.
_INTO_ATTENTION = re.compile(r"\.self_attn\.(?!o_proj)|\.attention\.self\.")


def kind_of(name: str, shape: tuple[int, ...], asked: Rounding) -> Rounding:
    """What a tensor is rounded to, if anything."""
    if not asked or len(shape) != 2 or not (name in _TABLES or _LINEAR.fullmatch(name)):
        return None
    return "int8" if name in _TABLES or _INTO_ATTENTION.search(name) else asked


def rounded_bytes(kind: Literal["int4", "int8"], weights: int) -> int:
    return weights // (2 if kind == "int4" else 1) + 4 * weights // _GROUP


class Rounded:
    """Each group's range is cut into equal steps, with one of them at zero."""

    def __init__(self, weights: StoredTensor, kind: Literal["int4", "int8"]) -> None:
        self._weights, self.shape, self._top = weights, weights.shape, 15 if kind == "int4" else 255
        self.coding = Coding(kind, torch.arange(self.shape[1]) // _GROUP, input_bits=8)

    def codes(self, rows: torch.Tensor) -> Codes:
        inputs, weights = self.shape[1], self._weights.take(rows).float()
        if inputs % _GROUP:
            weights = torch.nn.functional.pad(weights, (0, -inputs % _GROUP))
        groups = weights.view(len(rows), -1, _GROUP)
        low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
        scales = ((high - low) / self._top).clamp_(min=1e-30)
        zeros = (-low / scales).round_()
        groups.div_(scales[..., None]).add_(zeros[..., None] + 0.5).clamp_(0, self._top)
        return Codes(weights.short().byte()[:, :inputs], scales, zeros.int())
