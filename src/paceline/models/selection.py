"""Some rows and columns of a saved weight. Nothing is read until a back end asks for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from paceline.kernels.ops import Codes, Coding
from paceline.models.quantized import Quantized
from paceline.models.rounding import Rounded
from paceline.models.stored import StoredTensor


@dataclass(frozen=True)
class _Selection[Source]:
    name: str
    source: Source
    rows: torch.Tensor
    columns: range | None  # None for a vector

    @property
    def shape(self) -> Sequence[int]:
        return [len(self.rows), *([] if self.columns is None else [len(self.columns)])]

    def narrow(self, dimension: int, kept: range) -> Self:
        if dimension and self.columns:
            return replace(self, columns=self.columns[kept.start : kept.stop])
        return replace(self, rows=self.rows[kept.start : kept.stop])

    def reordered(self, order: torch.Tensor) -> Self:
        """With its rows in this order within each head."""
        return replace(self, rows=self.rows.view(-1, len(order))[:, order].flatten())


class PlainSelection(_Selection[StoredTensor]):
    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        return self.source.take(self.rows[rows], self.columns)


class QuantizedSelection(_Selection[Quantized | Rounded]):
    @property
    def coding(self) -> Coding:
        return self.source.coding._replace(groups=self.source.coding.groups[self._inputs])

    def codes(self, rows: slice, /) -> Codes:
        codes = self.source.codes(self.rows[rows])
        return codes._replace(values=codes.values[:, self._inputs])

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        (values, scales, zeros), (kind, groups, _) = self.codes(rows), self.coding
        values = values.view(torch.float8_e4m3fn) if kind == "fp8" else values
        return (values.float() - zeros[:, groups]) * scales[:, groups]

    @property
    def _inputs(self) -> slice:
        assert self.columns is not None
        return slice(self.columns.start, self.columns.stop)


type Selection = PlainSelection | QuantizedSelection


def select(name: str, source: StoredTensor | Quantized | Rounded) -> Selection:
    """All of it."""
    whole = torch.arange(source.shape[0]), range(source.shape[1]) if source.shape[1:] else None
    if isinstance(source, StoredTensor):
        return PlainSelection(name, source, *whole)
    return QuantizedSelection(name, source, *whole)
