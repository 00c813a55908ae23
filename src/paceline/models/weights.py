"""A checkpoint's tensors, read a few rows at a time."""

import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from paceline.errors import StartupError, one_line
from paceline.models.folder import weight_files

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_LFS_POINTER = b"version https://git-lfs"
# A vision model's decoder has the usual names, under one of these.
_TEXT_MODEL = re.compile(r"^model\.(text|language)_model\.")
_UNDER_TOWER = re.compile(r"^language_model\.")


@dataclass(frozen=True)
class StoredTensor:
    """Read with plain reads: a mapped file would count in the process's memory as a second copy."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    stored_as: str
    on_read: Callable[[int], None]
    pitch: int  # the elements from one row to the next, in the file

    @property
    def dtype(self) -> torch.dtype:
        if self.stored_as not in _DTYPES:
            raise StartupError(
                f"{self.name} is {self.stored_as}; bf16, fp16 and fp32 are supported"
            )
        return _DTYPES[self.stored_as]

    def narrow(self, dimension: int, kept: range) -> "StoredTensor":
        shape = (*self.shape[:dimension], len(kept), *self.shape[dimension + 1 :])
        skipped = kept.start * (1 if dimension else self.pitch)
        return replace(self, offset=self.offset + skipped * self.dtype.itemsize, shape=shape)

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        width, pitch = (self.dtype.itemsize * it for it in (math.prod(self.shape[1:]), self.pitch))
        # Not PyTorch's aligned allocations, which glibc is bad at reusing.
        data = np.empty((stop - start, width), np.uint8)
        with self.path.open("rb", 0) as file:
            for index, run in enumerate([data] if width == pitch else data, start):
                if os.preadv(file.fileno(), [run.data], self.offset + index * pitch) != run.size:
                    raise StartupError(f"{self.path} was cut short while it was being loaded")
        self.on_read(data.size)
        return torch.from_numpy(data).view(self.dtype).view(stop - start, *self.shape[1:])


class Weights:
    def __init__(self, folder: Path, on_progress: Callable[[int, int], None]) -> None:
        self.files = weight_files(folder)
        self._tensors = {tensor.name: tensor for path in self.files for tensor in self._list(path)}
        if not self._tensors:
            raise StartupError(f"{self.files[0]} holds no tensors")
        self._on_progress, self._done = on_progress, 0
        self._total = sum(path.stat().st_size for path in self.files)
        self._used: set[str] = set()
        sizes = {tensor: math.prod(tensor.shape) for tensor in self._tensors.values()}
        self.parameters = sum(sizes.values())
        self.dtype = max(sizes, key=sizes.__getitem__).dtype

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def matrix(self, name: str, *shape: int) -> StoredTensor:
        if name not in self:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        if (found := self._tensors[name].shape) != shape:
            raise StartupError(f"{name} has the shape {found}, but config.json implies {shape}")
        self._used.add(name)
        return self._tensors[name]

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self.matrix(name, size)[:].float()

    def require_used(self, prefix: str, elsewhere: tuple[str, ...]) -> None:
        """A tensor that the configuration has no place for means that the two don't match."""
        for name in sorted(self._tensors.keys() - self._used):
            is_ours = name.startswith(prefix) and not name.startswith(elsewhere)
            if is_ours and not name.endswith("rotary_emb.inv_freq"):
                raise StartupError(f"the checkpoint has {name}, which config.json has no use for")

    def _list(self, path: Path) -> list[StoredTensor]:
        _check(path)
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
        header.pop("__metadata__", None)
        return [
            StoredTensor(
                _UNDER_TOWER.sub("", _TEXT_MODEL.sub("model.", name)),
                path,
                data + it["data_offsets"][0],
                tuple(it["shape"]),
                it["dtype"],
                self._count,
                math.prod(it["shape"][1:]),
            )
            for name, it in header.items()
        ]

    def _count(self, size: int) -> None:
        self._done += size
        self._on_progress(self._done, self._total)


def _check(path: Path) -> None:
    if not path.exists():
        raise StartupError(f"{path} is missing; weights must be in the safetensors format")
    try:
        safe_open(path, "numpy")
    except (SafetensorError, OSError) as error:
        if path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
            raise StartupError(f"{path} is a Git LFS pointer: run `git lfs pull`") from error
        raise StartupError(f"{path} is truncated or damaged: {one_line(error)}") from error
