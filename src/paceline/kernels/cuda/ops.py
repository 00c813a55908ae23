"""The GPU's operations. What they inherit is not worth a kernel, and waits for nothing."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from paceline.errors import StartupError
from paceline.kernels.cuda import attention, rowwise, sampling
from paceline.kernels.cuda.adapters import Adapters
from paceline.kernels.cuda.graphs import Graphs
from paceline.kernels.cuda.inputs import Inputs, load_inputs
from paceline.kernels.cuda.linear import Visits, multiply, sort_visits
from paceline.kernels.cuda.matrices import DeviceMatrix, Table, load_matrix
from paceline.kernels.device import Device, Interpreter
from paceline.kernels.ops import (
    Activation,
    Activations,
    Attention,
    Batch,
    Delta,
    Draws,
    Forward,
    Function,
    Matrix,
    Mixture,
    Norm,
    Rows,
)
from paceline.kernels.reference import ReferenceOps, capped

_SOURCES = b"".join(it.read_bytes() for it in sorted(Path(__file__).parent.glob("*.py")))


@dataclass
class _Total:
    """The residual stream. The next norm adds the last result to it, in the same pass."""

    values: Tensor
    addend: Tensor | None = None

    def settled(self) -> Tensor:
        if self.addend is not None:
            self.values, self.addend = self.values + self.addend, None
        return self.values


class CudaOps(ReferenceOps):
    """Activations have the weights' dtype. Only the residual stream and logits are fp32."""

    version = f"cuda {hashlib.sha256(_SOURCES).hexdigest()[:16]}"

    def __init__(
        self,
        dtype: torch.dtype,
        device: Device,
        max_rows: int,
        streams: int,
        layer_groups: int = 1,
        ranks: Any = None,
    ) -> None:
        """Steps of up to so many `streams` are recorded."""
        if isinstance(device, Interpreter) and dtype == torch.bfloat16:
            raise StartupError("Triton's interpreter gets bf16 wrong: give --dtype float16")
        super().__init__(dtype, ranks, device.place)
        self.rounding = f"{device.name} {torch.__version__}"
        self._device, self._max_rows = device, max_rows
        self._streams, self._layer_groups = streams, layer_groups
        self._factors = Adapters(device.place, self._joined)
        self._tables: dict[object, Table] = {}
        self._drawn = torch.zeros(max_rows, dtype=torch.int32, device=device.place)
        self._inputs: Inputs
        self._visits: Visits | None = None  # of the rows being computed, to their adapters
        self._carried: Tensor | None = None
        self._embeddings: Tensor | None = None
        self._keeps_every_row = True

    def matrix(self, parts: Sequence[Rows], bias: Tensor | None = None) -> DeviceMatrix:
        return load_matrix(parts, bias, self.dtype, self._place)

    def set_adapter(self, slot: int, deltas: Sequence[Delta]) -> None:
        self._factors.fill(slot, deltas)

    def capture(self, model: Callable[[Batch], Activations]) -> Forward:
        def run(inputs: Inputs) -> Tensor:
            self._begin(inputs)
            result = model(cast(Batch, None))
            return result.settled() if isinstance(result, _Total) else result.float()

        self._keeps_every_row = True  # until the model shows otherwise
        graphs = Graphs(run, self._device, self._streams, self._layer_groups)

        def forward(batch: Batch) -> Tensor:
            self._sums, rows = self._sums + 1, len(batch.tokens)
            inputs, compute = graphs.prepare(batch)
            self._embeddings = (
                None if batch.embeddings is None else batch.embeddings.to(self._place)
            )
            if batch.carried is not None:
                self._carried_rows(batch.carried.shape[1])[:rows] = batch.carried
            if batch.fed is not None:
                if self._ranks:
                    self._ranks.broadcast([self._drawn]).wait()  # from the one that samples
                inputs.tokens[:rows] = self._drawn[self._device.upload(batch.fed)].clamp(min=0)
            result = compute()
            return result[: rows if self._keeps_every_row else len(batch.output_rows)]

        return forward

    def function(
        self, operation: Callable[[Tensor, Batch], Tensor], width: int, feeds_linear: bool
    ) -> Function:
        def run(x: Tensor, batch: Batch | None) -> Tensor:
            self._device.enter()
            self._sums, self._visits = self._sums + 1, None
            if batch:
                self._begin(load_inputs(batch, self._device))
            return operation(x.to(self._place, self.dtype).contiguous(), cast(Batch, None)).to(x)

        return run

    def embed(self, table: Matrix, batch: Batch, first: int = 0, scale: float = 1) -> Activations:
        if table.form.kind not in ("plain", "int8"):
            raise StartupError("the embedding table is quantized, which is not supported")
        tokens = self._inputs.tokens - first
        own = tokens.clamp(0, len(table.weight) - 1)
        x = (table.rows(own) * ((own == tokens) * scale)[:, None]).contiguous()
        if self._embeddings is not None and not first:
            x = self._embeddings[(~tokens).clamp(min=0)].float().where(tokens[:, None] < 0, x)
        return _Total(self._sum_over_ranks(x))

    def carried(self, batch: Batch, width: int) -> Activations:
        return _Total(self._carried_rows(width)[: len(self._inputs.tokens)].clone())

    def rms_norm(self, x: Activations, norm: Norm) -> Tensor:
        total = x if isinstance(x, _Total) else _Total(x)
        addend, total.addend = total.addend, None
        weight = self._here(norm.weight)
        return rowwise.add_and_norm(total.values, addend, weight, norm.epsilon, self.dtype)

    def layer_norm(self, x: Activations, norm: Norm, bias: Tensor) -> tuple[Activations, Tensor]:
        y, _ = super().layer_norm(x.settled(), norm, bias)
        return _Total(y), y.to(self.dtype, copy=True)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        self._sums += 1  # compiling a model's kernels takes a while
        if matrix.form.kind == "plain":
            y = functional.linear(x, matrix.weight, matrix.bias)
        else:
            y = multiply(x, self._table([matrix]))
            y = y if matrix.bias is None else y.add_(matrix.bias)
        if self._visits:
            self._factors.add(y, x, matrix, self._visits)
        return y

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        return rowwise.activate(self.linear(x, matrix), activation, is_gated=False)

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation = "silu") -> Tensor:
        return rowwise.activate(self.linear(x, matrix), activation, is_gated=True)

    def add_linear(
        self, total: Activations, x: Tensor, matrix: Matrix, norm: Norm | None = None
    ) -> Activations:
        y = self._sum_over_ranks(self.linear(x, matrix))
        return _Total(total.settled(), self.rms_norm(y, norm) if norm else y)

    def add_mixture(self, total: Activations, x: Tensor, mixture: Mixture) -> Activations:
        weights, experts = self._route(self._exact_linear(x, mixture.router), mixture)
        visits, chosen = sort_visits(experts.flatten(), len(mixture.downs)), experts.shape[1]
        hidden = multiply(x, self._table(mixture.gate_ups), visits, chosen)
        hidden = rowwise.activate(hidden, mixture.activation, is_gated=True)
        each = multiply(hidden, self._table(mixture.downs), visits).unflatten(0, weights.shape)
        return _Total(total.settled(), self._sum_over_ranks((each * weights[..., None]).sum(1)))

    def joined_linear(
        self, x: Tensor, matrix: Matrix, first: int, width: int, cap: float | None = None
    ) -> Tensor:
        return self.join(capped(self._exact_linear(x, matrix), cap), first, width)

    def attention(self, qkv: Activations, layer: Attention, batch: Batch) -> Tensor:
        qkv = qkv.settled().to(self.dtype) if isinstance(qkv, _Total) else qkv
        norms = tuple(self._here(it.weight) for it in (layer.query_norm, layer.key_norm) if it)
        rotary = self._here(layer.rotary)
        return attention.attend(qkv, layer, self._inputs, rotary, norms, self._device.tiles)

    def output_rows(self, x: Activations, batch: Batch) -> Activations:
        self._keeps_every_row, rows = False, self._inputs.output_rows
        if self._visits:
            self._visits = sort_visits(self._inputs.adapters[rows], self._factors.count)
        return _Total(x.settled()[rows])

    def sample(self, logits: Tensor, draws: Draws) -> list[int]:
        return self.queue_sample(logits.to(self._place), draws)()

    def queue_sample(self, logits: Tensor, draws: Draws) -> Callable[[], list[int]]:
        sampling.sample(logits, draws, self._drawn, self._device)
        wait = self._device.download(self._drawn[: len(draws.rows)])
        return lambda: wait().tolist()

    def wait(self) -> None:
        self._device.wait()

    def _begin(self, inputs: Inputs) -> None:
        self._inputs, self._visits = inputs, None
        if len(inputs.adapters):
            self._visits = sort_visits(inputs.adapters, self._factors.count)

    def _carried_rows(self, width: int) -> Tensor:
        if self._carried is None:
            self._carried = torch.zeros(self._max_rows, width, device=self._place)
        return self._carried

    def _exact_linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        """To fp32, for scores that are compared. The matrix has no bias or adapter."""
        if matrix.form.kind != "plain":
            y = x.new_zeros(len(x), len(matrix.weight), dtype=torch.float32)
            return multiply(x, self._table([matrix]), onto=y)
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, matrix.weight.T, out_dtype=torch.float32)
        return x.float() @ matrix.weight.float().T

    def _table(self, matrices: Sequence[DeviceMatrix]) -> Table:
        if matrices[0] not in self._tables:
            self._tables[matrices[0]] = Table(matrices, self._place)
        return self._tables[matrices[0]]
