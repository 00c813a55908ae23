"""From the last layer's rows to a text's vector or score."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from paceline.errors import explained
from paceline.models.pooling import Mode, Pooling
from paceline.models.weights import Weights

type Layer = Callable[[Tensor], Tensor]


def _weighted_mean(rows: Tensor) -> Tensor:
    weights = torch.arange(1.0, len(rows) + 1)
    return weights @ rows / weights.sum()


_MODES: dict[Mode, Layer] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.amax(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows: rows[-1],
}
_ACTIVATIONS: dict[str, list[Layer]] = {
    "Identity": [],
    "Tanh": [torch.tanh],
    "Sigmoid": [torch.sigmoid],
}


class Pooler:
    """A text at a time, so that its neighbours can't change it."""

    def __init__(
        self,
        folder: Path,
        pooling: Pooling,
        width: int,
        first: Sequence[Layer] = (),
        classifier: tuple[Mode, Sequence[Layer]] | None = None,
    ) -> None:
        """`first` comes before pooling. A reranker has a `classifier`: its mode, and its layers."""
        modes, head = ([classifier[0]], classifier[1]) if classifier else (pooling.modes, ())
        self.every_row, self._dimensions = list(modes) != ["lasttoken"], pooling.dimensions
        self._layers = [*first, lambda rows: torch.cat([_MODES[it](rows) for it in modes]), *head]
        with explained(f"can't use the Dense modules in {folder}"):
            for dense in pooling.dense:
                saved = load_file(folder / dense.folder / "model.safetensors")
                weight, bias = saved.pop("linear.weight"), saved.pop("linear.bias", torch.zeros(1))
                if saved:
                    raise ValueError(f"{min(saved)} is not supported")
                self._layers += [_linear(weight, bias), *_ACTIVATIONS[dense.activation]]
            self._layers += _ACTIVATIONS[pooling.activation]
            self._layers += [partial(functional.normalize, dim=0)] * pooling.normalizes
            self.size = len(self(torch.zeros(1, width)))

    def __call__(self, rows: Tensor) -> Tensor:
        for layer in self._layers:
            rows = layer(rows)
        return rows[: self._dimensions]


def read_linear(weights: Weights, module: str, outputs: int, inputs: int) -> Layer:
    name = f"{module}.bias"
    bias = weights.vector(name, outputs) if name in weights else torch.zeros(1)
    return _linear(weights.matrix(f"{module}.weight", outputs, inputs)[:], bias)


def _linear(weight: Tensor, bias: Tensor) -> Layer:
    weight, bias = weight.float(), bias.float()
    return lambda x: weight @ x + bias
