"""Low-rank adapters: for each matrix, a table of their first factors and one of their second."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from paceline.kernels.cuda.linear import Visits, multiply
from paceline.kernels.cuda.matrices import DeviceMatrix, Table, plain_matrix
from paceline.kernels.ops import Delta, Matrix, Rows


class Adapters:
    def __init__(self, place: torch.device, join: Callable[[Sequence[Rows]], Tensor]) -> None:
        self._place, self._join = place, join
        self._slots: dict[int, dict[Matrix, tuple[DeviceMatrix, DeviceMatrix]]] = {}
        self._tables: dict[Matrix, list[Table]] = {}

    @property
    def count(self) -> int:
        """Of slots, with the empty ones."""
        return max(self._slots, default=0) + 1

    def fill(self, slot: int, deltas: Sequence[Delta]) -> None:
        self._slots[slot], self._tables = {}, {}
        for matrix, *factors in deltas:
            down, up = map(self._join, factors)
            padding = -len(down) % 16
            down, up = functional.pad(down, (0, 0, 0, padding)), functional.pad(up, (0, padding))
            self._slots[slot][matrix] = plain_matrix(down), plain_matrix(up)

    def add(self, y: Tensor, x: Tensor, matrix: Matrix, visits: Visits) -> None:
        if matrix not in self._tables:
            each = [self._slots.get(it, {}).get(matrix, (None, None)) for it in range(self.count)]
            self._tables[matrix] = [Table(it, self._place) for it in zip(*each, strict=True)]
        downs, ups = self._tables[matrix]
        if downs.outputs:
            multiply(multiply(x, downs, visits), ups, visits, onto=y)
