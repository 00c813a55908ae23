"""Remembers which saved weights make up each matrix, so that an adapter can be cut the same way."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from paceline.kernels.ops import Delta, Matrix, Ops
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
            downs, ups = [], []
            for module, rows, columns in parts:
                if factors := modules.get(module):
                    downs.append(_read(factors.down)[:, columns].float())
                    ups.append(_read(factors.up)[rows].float() * factors.scale)
                else:
                    ups.append(torch.empty(len(rows), 0))
            if downs:
                deltas.append(Delta(matrix, torch.cat(downs), torch.block_diag(*ups)))
        self._ops.set_adapter(slot, deltas)


def _read(tensor: Tensor) -> torch.Tensor:
    return torch.frombuffer(bytearray(tensor.data), dtype=FLOATS[tensor.dtype]).view(tensor.shape)
