"""Remembers which saved weights make up each matrix, so that an adapter can be cut the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from paceline.kernels.ops import Delta, Matrix, Ops, Rows
from paceline.models.selection import Selection
from paceline.models.stored import FLOATS
from paceline.protocol import Factors, Tensor


class _Part(NamedTuple):
    module: str
    rows: torch.Tensor
    columns: slice


class Sites:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._parts: list[tuple[Matrix, list[_Part]]] = []
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the whole weights, by module

    def add(self, matrix: Matrix, selections: Sequence[Selection]) -> Matrix:
        parts = []
        for it in selections:
            assert it.columns is not None
            self.shapes[module := it.name.removesuffix(".weight")] = it.source.shape
            parts.append(_Part(module, it.rows, slice(it.columns.start, it.columns.stop)))
        self._parts.append((matrix := self._ops.adaptable(matrix), parts))
        return matrix

    def set_adapter(self, slot: int, modules: Mapping[str, Factors]) -> None:
        deltas = []
        for matrix, parts in self._parts:
            downs: list[Rows] = []
            ups: list[Rows] = []
            before = 0
            rank = sum(modules[it.module].down.shape[0] for it in parts if it.module in modules)
            for module, rows, columns in parts:
                if factors := modules.get(module):
                    own = factors.down.shape[0]
                    downs.append(_Factor(factors.down, torch.arange(own), columns))
                    margins = before, rank - (before := before + own)
                    ups.append(_Factor(factors.up, rows, slice(None), factors.scale, margins))
                else:
                    ups.append(torch.zeros(1, 1).expand(len(rows), rank))
            if downs:
                deltas.append(Delta(matrix, downs, ups))
        self._ops.set_adapter(slot, deltas)


@dataclass(frozen=True)
class _Factor:
    """Some of a saved one, between columns of zeros for the other parts' ranks."""

    saved: Tensor
    rows: torch.Tensor
    columns: slice
    scale: float = 1
    margins: tuple[int, int] = (0, 0)

    @property
    def shape(self) -> Sequence[int]:
        return len(self.rows), len(range(self.saved.shape[1])[self.columns]) + sum(self.margins)

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        whole = np.frombuffer(self.saved.data, np.uint8).reshape(self.saved.shape[0], -1)
        own = torch.from_numpy(whole[self.rows[rows].numpy()]).view(FLOATS[self.saved.dtype])
        return torch.nn.functional.pad(own[:, self.columns].float() * self.scale, self.margins)
