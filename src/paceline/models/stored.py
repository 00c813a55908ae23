"""The tensors of a safetensors file, read a few rows at a time."""

import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from paceline.errors import StartupError, one_line
from paceline.models.folder import is_there, require_content

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_DTYPES = FLOATS | {"I32": torch.int32, "I64": torch.int64, "F8_E4M3": torch.uint8}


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
            raise StartupError(f"{self.name} is {self.stored_as}, which is not supported")
        return _DTYPES[self.stored_as]

    def take(self, rows: torch.Tensor, columns: range | None = None) -> torch.Tensor:
        """The rows should lie near each other."""
        first, last, own = int(rows.min()), int(rows.max()), self
        if columns is not None:
            offset = self.offset + columns.start * self.dtype.itemsize
            own = replace(self, offset=offset, shape=(self.shape[0], len(columns)))
        span = own[first : last + 1]
        return span if rows.equal(torch.arange(first, last + 1)) else span[rows - first]

    def whole(self) -> torch.Tensor:
        return replace(self, shape=(1, size := math.prod(self.shape)), pitch=size)[:].view(
            self.shape
        )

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


def list_tensors(path: Path, on_read: Callable[[int], None]) -> list[StoredTensor]:
    _check(path)
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    return [
        StoredTensor(
            name,
            path,
            data + it["data_offsets"][0],
            tuple(it["shape"]),
            it["dtype"],
            on_read,
            math.prod(it["shape"][1:]),
        )
        for name, it in header.items()
    ]


def main_dtype(tensors: Iterable[StoredTensor], owner: Path) -> torch.dtype:
    """That of the largest that holds floats."""
    if not (floats := [it for it in tensors if it.stored_as in FLOATS]):
        raise StartupError(f"{owner} holds no tensors in bf16, fp16 or fp32")
    return max(floats, key=lambda it: math.prod(it.shape)).dtype


def _check(path: Path) -> None:
    if not is_there(path):
        raise StartupError(f"{path} is missing; weights must be in the safetensors format")
    require_content(path)
    try:
        safe_open(path, "numpy")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is truncated or damaged: {one_line(error)}") from error
