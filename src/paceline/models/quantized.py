"""Reads the codes of a linear layer that is saved as GPTQ, AWQ or FP8."""

from collections.abc import Callable
from functools import cached_property

import torch

from paceline.errors import StartupError
from paceline.kernels.ops import Codes, Coding
from paceline.models.quantization import Quantization
from paceline.models.stored import StoredTensor

type Find = Callable[[str], StoredTensor | None]  # one of the layer's tensors
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs is


class Integers:
    """GPTQ packs a word with neighbouring inputs, and AWQ with neighbouring outputs."""

    def __init__(self, settings: Quantization, weights: StoredTensor, find: Find) -> None:
        scales, zeros, groups = (find(it) for it in ("scales", "qzeros", "g_idx"))
        if not (
            scales and zeros and len(scales.shape) == len(zeros.shape) == len(weights.shape) == 2
        ):
            raise StartupError(f"{weights.name} lacks its scales or qzeros")
        self._weights, self._scales, self._zeros = weights, scales, zeros
        self._is_awq, (count, outputs) = settings.quant_method == "awq", scales.shape
        self._zero_offset = int(not self._is_awq and settings.checkpoint_format == "gptq")
        # Layers may differ from the settings, so the shapes decide.
        self._bits = bits = 32 * zeros.shape[1] // max(1, outputs)
        inputs = weights.shape[0] * (1 if self._is_awq else 32 // max(1, bits))
        self.shape: tuple[int, ...] = outputs, inputs
        is_usual = settings.group_size > 0 and -(-inputs // settings.group_size) == count
        size = settings.group_size if is_usual else inputs // max(1, count)
        order = groups[:].long() if groups else torch.arange(inputs) // max(1, size)
        is_sound = (
            bits in ((4,) if self._is_awq else (2, 4, 8))
            and weights.stored_as == zeros.stored_as == "I32"
            and zeros.shape == (count, outputs * bits // 32)
            and weights.shape[1] == (zeros.shape[1] if self._is_awq else outputs)
            and order.shape == (inputs,)
            and bool(((order >= 0) & (order < count)).all())
        )
        if not is_sound:
            raise StartupError(
                f"{weights.name} and its scales, zeros and groups don't fit together"
            )
        self.coding = Coding("int8" if bits == 8 else "int4", order)

    def codes(self, rows: torch.Tensor) -> Codes:
        words, scales, zeros = self._tensors
        if self._is_awq:
            shifts = 4 * torch.tensor(_AWQ_NIBBLES, dtype=torch.int32)[rows % 8, None]
            values = (words[rows // 8] >> shifts & 0xF).byte()
        else:
            values = self._unpack(words[rows]).byte()
        return Codes(values, scales[rows], zeros[rows])

    @cached_property
    def _tensors(self) -> tuple[torch.Tensor, ...]:
        """Whole, since a row of ours is a column of theirs."""
        # GPTQ's first format takes 1 off each zero by one subtraction a word, so a 0 borrows.
        ones = sum(1 << it for it in range(0, 32, self._bits))
        zeros = self._unpack(self._zeros[:] + self._zero_offset * ones)
        if self._is_awq:
            zeros = zeros.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
        return tuple(it.T.contiguous() for it in (self._weights[:], self._scales[:].float(), zeros))

    def _unpack(self, words: torch.Tensor) -> torch.Tensor:
        shifts = torch.arange(0, 32, self._bits, dtype=torch.int32)
        return (words[..., None] >> shifts & (1 << self._bits) - 1).flatten(1)


class Fp8:
    """With a scale for each block, each row or the whole."""

    def __init__(self, settings: Quantization, weights: StoredTensor, find: Find) -> None:
        if not (scales := find("weight_scale_inv") or find("weight_scale")):
            raise StartupError(f"{weights.name} lacks its weight_scale_inv")
        self._weights, self.shape = weights, weights.shape
        self._scales = scales.whole().float().view(max([1, *scales.shape[:1]]), -1)
        (outputs, inputs), count = weights.shape, len(self._scales)
        self._height, width = settings.weight_block_size or (outputs // count, inputs)
        if min(self._height, width) < 1 or self._scales.shape != (
            -(-outputs // self._height),
            -(-inputs // width),
        ):
            raise StartupError(f"{scales.name} does not fit weight_block_size")
        self.coding = Coding("fp8", torch.arange(inputs) // width)

    def codes(self, rows: torch.Tensor) -> Codes:
        scales = self._scales[rows // self._height]
        return Codes(self._weights.take(rows), scales, torch.zeros_like(scales, dtype=torch.int32))


type Quantized = Integers | Fp8


def find_quantized(settings: Quantization, find: Find) -> Quantized | None:
    """Some layers of a quantized checkpoint are not."""
    if settings.quant_method != "fp8":
        return Integers(settings, packed, find) if (packed := find("qweight")) else None
    weights = find("weight")
    is_fp8 = weights and weights.stored_as == "F8_E4M3" and len(weights.shape) == 2
    return Fp8(settings, weights, find) if weights and is_fp8 else None
