"""Replaces a module's linear layers by a back end's, divided among a stage's ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers.pytorch_utils import Conv1D

from paceline.kernels.ops import Activation, Function, Matrix, Ops
from paceline.kernels.reference import ACTIVATIONS
from paceline.models.sharding import split
from paceline.protocol import MAX_CHUNK


@dataclass(frozen=True)
class Linears:
    ops: Ops
    rank: int = 0
    ranks: int = 1
    pause: Callable[[], None] = lambda: None  # before each run of the kernels

    def replace_within(self, module: torch.nn.Module) -> None:
        for name, child in module.named_children():
            setattr(module, name, self.replaced(child))

    def replaced(self, module: torch.nn.Module) -> torch.nn.Module:
        if type(module) in (torch.nn.Linear, Conv1D):
            return self._linear(module)
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d) and _takes_patches(module):
            return _OverPatches(self._linear(module), module.kernel_size)
        if self.ranks == 1 and (activation := _activation_of_mlp(module)):
            return self._mlp(module, activation)
        self.replace_within(module)
        return module

    def _linear(self, module: torch.nn.Module) -> torch.nn.Module:
        outputs, inputs = _weight(module).shape
        if outputs < self.ranks:
            return module
        ops, own = self.ops, split(outputs, self.ranks)[self.rank]
        matrix = self._matrix(module, slice(own.start, own.stop))
        function = ops.function(lambda x, batch: ops.linear(x, matrix), inputs, True)
        if self.ranks == 1:
            return _Replacement(function, self.pause, module)
        return _Replacement(
            lambda x, batch: ops.join(function(x, batch), own.start, outputs), self.pause, module
        )

    def _mlp(self, module: torch.nn.Module, activation: Activation) -> torch.nn.Module:
        ops, first = self.ops, module.get_submodule("fc1")
        up, down = self._matrix(first), self._matrix(module.get_submodule("fc2"))
        function = ops.function(
            lambda x, batch: ops.linear(ops.activated_linear(x, up, activation), down),
            _weight(first).shape[1],
            True,
        )
        return _Replacement(function, self.pause, first)

    def _matrix(self, module: torch.nn.Module, own: slice = slice(None)) -> Matrix:
        bias = module.bias[own].float() if isinstance(module.bias, torch.Tensor) else None
        return self.ops.matrix([_weight(module)[own]], bias)


class _Replacement(torch.nn.Module):
    def __init__(
        self, function: Function, pause: Callable[[], None], original: torch.nn.Module
    ) -> None:
        super().__init__()
        self._function, self._pause = function, pause
        # Definitions ask it for its dtype.
        self.weight = torch.nn.Buffer(_weight(original).new_empty(0))
        self.bias = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = []
        for rows in x.reshape(-1, x.shape[-1]).split(MAX_CHUNK):
            self._pause()
            parts.append(self._function(rows, None))
        y = torch.cat(parts) if len(parts) > 1 else parts[0]
        return y.view(*x.shape[:-1], y.shape[1])


class _OverPatches(torch.nn.Module):
    """A convolution, with its channels last in memory as the layers after it want them."""

    def __init__(self, linear: torch.nn.Module, patch: tuple[int, ...]) -> None:
        super().__init__()
        self.linear, self._patch = linear, patch

    @property
    def weight(self) -> torch.Tensor:
        return self.linear.get_buffer("weight")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(self._patch, 2):
            x = x.unfold(axis, size, size)
        channels = 1 + len(self._patch)
        return self.linear(x.movedim(1, channels).flatten(channels)).movedim(-1, 1)


def _takes_patches(layer: torch.nn.Conv2d | torch.nn.Conv3d) -> bool:
    is_plain = layer.groups == max(layer.dilation) == 1
    is_unpadded = layer.padding == "valid" or not any(layer.padding)
    return is_plain and is_unpadded and layer.stride == layer.kernel_size


def _weight(module: torch.nn.Module) -> torch.Tensor:
    weight = module.get_parameter("weight")
    return weight.T if isinstance(module, Conv1D) else weight.flatten(1)


def _activation_of_mlp(module: torch.nn.Module) -> Activation | None:
    """If it is `fc2(activation(fc1(x)))`, and the kernels have that activation."""
    children = dict(module.named_children())
    linears = [children.pop(name, None) for name in ("fc1", "fc2")]
    is_plain = all(type(it) is torch.nn.Linear for it in linears) and len(children) == 1
    if not is_plain or len(list(module.parameters())) > 4:
        return None
    if len(_weight(module.get_submodule("fc1"))) != _weight(module.get_submodule("fc2")).shape[1]:
        return None  # half of it is a gate
    (theirs,), probe = children.values(), torch.linspace(-4, 4, 64)
    matches = (
        name for name, ours in ACTIVATIONS.items() if ours(probe).allclose(theirs(probe), atol=1e-5)
    )
    return next(matches, None)
