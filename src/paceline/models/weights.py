"""A checkpoint's weights by name, whatever form they are saved in."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from paceline.errors import StartupError
from paceline.models.folder import weight_files
from paceline.models.names import usual_name
from paceline.models.quantization import read_quantization
from paceline.models.quantized import Quantized, find_quantized
from paceline.models.rounding import Rounded, kind_of, rounded_bytes
from paceline.models.selection import Selection, select
from paceline.models.stored import FLOATS, StoredTensor, list_tensors, main_dtype
from paceline.settings import Rounding

_NEEDLESS = ("rotary_emb.inv_freq", ".input_scale", ".kv_scale", ".k_scale", ".v_scale")
_OF_QUANTIZED = re.compile(r"\.(qweight|qzeros|scales|g_idx|weight_scale(_inv)?|input_scale)$")


class Weights:
    def __init__(
        self, folder: Path, on_progress: Callable[[int, int], None], rounding: Rounding = None
    ) -> None:
        self.files, self.quantization = weight_files(folder), read_quantization(folder)
        self._rounding = rounding
        self._tensors = {
            usual_name(it.name): it for path in self.files for it in list_tensors(path, self._count)
        }
        self._on_progress, self._done = on_progress, 0
        self._total = sum(path.stat().st_size for path in self.files)
        self._used: set[str] = set()
        self.dtype = main_dtype(self._tensors.values(), self.files[0])

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name.removesuffix("weight") + "qweight" in self._tensors

    def size(self, dtype: torch.dtype) -> int:
        """In memory, at most."""
        size = self._total
        for name, it in self._tensors.items():
            if it.stored_as in FLOATS:
                count, kind = math.prod(it.shape), kind_of(name, it.shape, self._rounding)
                size += rounded_bytes(kind, count) if kind else count * dtype.itemsize
                size -= count * it.dtype.itemsize
        return size

    def matrix(self, name: str, *shape: int) -> Selection:
        source = self._source(name)
        if source.shape != shape:
            raise StartupError(
                f"{name} has the shape {source.shape}, but config.json implies {shape}"
            )
        if isinstance(source, StoredTensor) and (kind := kind_of(name, shape, self._rounding)):
            return select(name, Rounded(source, kind))
        return select(name, source)

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self.matrix(name, size)[:].float()

    def plain_tensors(self, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole, and dequantized."""
        for name in filter(is_wanted, self._tensors):
            if name.endswith(".qweight") or not (
                _OF_QUANTIZED.search(name) or name.endswith("_ids")
            ):
                source = self._source(plain := name.replace(".qweight", ".weight"))
                yield (
                    plain,
                    source.whole()
                    if isinstance(source, StoredTensor)
                    else select(plain, source)[:],
                )

    def require_used(self, prefix: str, elsewhere: tuple[str, ...]) -> None:
        """A tensor that the configuration has no place for means that the two don't match."""
        for name in sorted(self._tensors.keys() - self._used):
            if (
                not name.startswith(prefix)
                or name.startswith(elsewhere)
                or name.endswith(_NEEDLESS)
            ):
                continue
            # AutoGPTQ saves a bias of zeros where the model has none.
            if not (self.quantization and name.endswith(".bias")) or self._tensors[name][:].any():
                raise StartupError(f"the checkpoint has {name}, which config.json has no use for")

    def _source(self, name: str) -> StoredTensor | Quantized:
        if self.quantization and name.endswith(".weight"):
            module = name.removesuffix("weight")
            if found := find_quantized(self.quantization, lambda it: self._take(module + it)):
                return found
        if not (tensor := self._take(name)):
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        if tensor.stored_as not in FLOATS:
            raise StartupError(f"{name} is {tensor.stored_as}, and no quantization explains that")
        return tensor

    def _take(self, name: str) -> StoredTensor | None:
        self._used.add(name)
        return self._tensors.get(name)

    def _count(self, size: int) -> None:
        self._done += size
        self._on_progress(self._done, self._total)
