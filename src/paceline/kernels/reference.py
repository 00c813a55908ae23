"""Every operation in plain PyTorch: the definition that the fast back ends are tested against.

It also serves the devices that have no back end of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paceline.kernels.ops import (
    Activation,
    Attention,
    Batch,
    Delta,
    Draws,
    Forward,
    Function,
    LatentAttention,
    Mixture,
    Norm,
    Rows,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}
_HOST = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: Tensor
    bias: Tensor | None


class ReferenceOps:
    version, rounding = "reference", str(torch.__version__)

    def __init__(self, dtype: torch.dtype, ranks: Any = None, place: torch.device = _HOST) -> None:
        """`ranks` is the stage's process group."""
        self.dtype, self._ranks, self._place, self._sums = dtype, ranks, place, 0
        self._constants: dict[Tensor, Tensor] = {}
        self._adapters: dict[int, dict[Matrix, tuple[Tensor, Tensor]]] = {}
        self._slots: Tensor | None = None  # of the rows that are being computed

    def use_threads(self, count: int) -> None:
        """It has no threads of its own."""

    def progress(self) -> int:
        return self._sums

    def cache_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._place)

    def matrix(self, parts: Sequence[Rows], bias: Tensor | None = None) -> Matrix:
        return Matrix(self._joined(parts), None if bias is None else bias.to(self._place))

    def gated_matrix(self, gate: Rows, up: Rows, bias: Tensor | None = None) -> Matrix:
        return self.matrix([gate, up], bias)

    def head_matrix(self, heads: Sequence[Tensor]) -> Matrix:
        return Matrix(torch.stack(list(heads)).to(self._place, self.dtype), None)

    def adaptable(self, matrix: Matrix) -> Matrix:
        return matrix

    def set_adapter(self, slot: int, deltas: Sequence[Delta]) -> None:
        self._adapters[slot] = {
            it.matrix: (self._joined(it.down), self._joined(it.up)) for it in deltas
        }

    def capture(self, model: Callable[[Batch], Tensor]) -> Forward:
        def forward(batch: Batch) -> Tensor:
            with self._place:
                self._slots = None if batch.adapters is None else torch.tensor(batch.adapters)
                return model(batch)

        return forward

    def function(
        self, operation: Callable[[Tensor, Batch], Tensor], width: int, feeds_linear: bool
    ) -> Function:
        def run(x: Tensor, batch: Batch | None) -> Tensor:
            with self._place:
                return operation(x.to(self._place).float(), cast(Batch, batch)).to(x)

        return run

    def join(self, x: Tensor, first: int, width: int) -> Tensor:
        if not self._ranks:
            return x
        padded = functional.pad(x, (first, width - first - x.shape[1]))
        return self._sum_over_ranks(padded.to(self._place)).to(x.device)

    def embed(self, table: Matrix, batch: Batch, first: int = 0, scale: float = 1) -> Tensor:
        rows = torch.tensor(batch.tokens) - first
        is_ours = (rows >= 0) & (rows < len(table.weight))
        x = torch.zeros(len(rows), table.weight.shape[1])
        x[is_ours] = table.weight[rows[is_ours]].float() * scale
        if batch.embeddings is not None and not first:
            x[rows < 0] = batch.embeddings.to(self._place)[~rows[rows < 0]].float()
        return self._sum_over_ranks(x)

    def carried(self, batch: Batch, width: int) -> Any:
        return cast(Tensor, batch.carried).to(self._place)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._here(norm.weight), norm.epsilon)

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> tuple[Tensor, Tensor]:
        y = functional.layer_norm(
            x, x.shape[-1:], self._here(norm.weight), self._here(bias), norm.epsilon
        )
        return y, y

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        y = functional.linear(x, matrix.weight.float(), matrix.bias)
        for slot, deltas in self._adapters.items():
            if self._slots is not None and (delta := deltas.get(matrix)):
                down, up = (it.float() for it in delta)
                y[self._slots == slot] += x[self._slots == slot] @ down.T @ up.T
        return y

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](self.linear(x, matrix))

    def add_linear(
        self, total: Tensor, x: Tensor, matrix: Matrix, norm: Norm | None = None
    ) -> Tensor:
        y = self._sum_over_ranks(self.linear(x, matrix))
        return total + (self.rms_norm(y, norm) if norm else y)

    def add_mixture(self, total: Tensor, x: Tensor, mixture: Mixture) -> Tensor:
        weights, experts = self._route(self.linear(x, mixture.router), mixture)
        y = torch.zeros_like(total)
        for expert in experts.unique().tolist():
            rows, places = torch.where(experts == expert)
            hidden = self.gated_linear(x[rows], mixture.gate_ups[expert], mixture.activation)
            y[rows] += weights[rows, places, None] * self.linear(hidden, mixture.downs[expert])
        return total + self._sum_over_ranks(y)

    def joined_linear(
        self, x: Tensor, matrix: Matrix, first: int, width: int, cap: float | None = None
    ) -> Tensor:
        return self.join(capped(self.linear(x, matrix), cap), first, width)

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation = "silu") -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return up * ACTIVATIONS[activation](gate)

    def attention(self, qkv: Tensor, layer: Attention, batch: Batch) -> Tensor:
        positions = torch.tensor(batch.positions).long()
        sizes = [layer.head_size, layer.head_size, layer.value_size]
        counts = [layer.heads, layer.kv_heads, layer.kv_heads]
        parts = qkv.split([count * size for count, size in zip(counts, sizes, strict=True)], dim=1)
        queries, keys, values = (
            it.unflatten(1, (n, -1)) for it, n in zip(parts, counts, strict=True)
        )
        turns = positions if batch.turns is None else torch.tensor(batch.turns)
        each = self._here(layer.rotary)[turns.view(len(positions), -1).expand(-1, 3)]
        sections = enumerate(each.tensor_split(layer.sections, dim=-1))
        angles = torch.cat([section[:, axis] for axis, section in sections], dim=-1)
        queries = self._rotate(queries, layer.query_norm, angles)
        keys = self._rotate(keys, layer.key_norm, angles)
        ends = positions + 1 if batch.ends is None else torch.tensor(batch.ends)

        cache, size = self._layer_cache(layer), layer.cache.block_tokens
        spans = [slice(start, stop) for start, stop in pairwise(batch.span_starts)]
        tables = [torch.tensor(batch.block_tables[layer.group, at:]) for at in batch.table_starts]
        for rows, table in zip(spans, tables, strict=True):
            new = torch.cat([keys[rows], values[rows]], dim=2).to(self.dtype)
            cache[table[positions[rows] // size], :, positions[rows] % size] = new

        outputs = []
        for rows, table in zip(spans, tables, strict=True):
            firsts = (positions[rows] + 1 - (layer.window or len(layer.rotary))).clamp(min=0)
            seen = torch.arange(int(firsts[0]), int(ends[rows][-1]))
            past = cache[table[seen // size], :, seen % size].tensor_split([layer.head_size], dim=2)
            sees = (firsts[:, None] <= seen) & (seen < ends[rows, None])
            outputs.append(
                attend_plainly(queries[rows], past[0], past[1], sees, layer.scale, layer.cap)
            )
        return torch.cat(outputs)

    def latent_attention(
        self, queries: Tensor, latents: Tensor, layer: LatentAttention, batch: Batch
    ) -> Tensor:
        heads, rank = layer.attention.heads, layer.attention.value_size
        plain, turning = queries.unflatten(1, (heads, -1)).tensor_split([layer.plain_size], dim=2)
        plain = torch.einsum("rhp,hlp->rhl", plain, layer.into_latent.weight.to(plain))
        latent = self.rms_norm(latents[:, :rank], layer.norm)
        qkv = [torch.cat([plain, turning], dim=2).flatten(1), latent, latents[:, rank:], latent]
        y = self.attention(torch.cat(qkv, dim=1), layer.attention, batch).unflatten(1, (heads, -1))
        return torch.einsum("rhl,hvl->rhv", y, layer.out_of_latent.weight.to(y)).flatten(1)

    def output_rows(self, x: Tensor, batch: Batch) -> Tensor:
        rows = torch.tensor(batch.output_rows)
        self._slots = None if self._slots is None else self._slots[rows]
        return x[rows]

    def sample(self, logits: Tensor, draws: Draws) -> list[int]:
        logits = logits.cpu()  # not every device has fp64
        for row, mask in zip(draws.rows.tolist(), draws.masks, strict=False):
            if mask is not None:
                bits = np.unpackbits(
                    np.frombuffer(mask, np.uint8), count=logits.shape[1], bitorder="little"
                )
                logits[row, torch.from_numpy(bits == 0)] = -torch.inf
        return [
            _draw(logits[row].double(), *settings)
            for row, settings in zip(draws.rows.tolist(), draws.settings.tolist(), strict=True)
        ]

    def _joined(self, parts: Sequence[Rows]) -> Tensor:
        return torch.cat([part[:].to(self._place, self.dtype) for part in parts])

    def _here(self, constant: Tensor) -> Tensor:
        if constant not in self._constants:
            self._constants[constant] = constant.to(self._place)
        return self._constants[constant]

    def _route(self, scores: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
        routing = mixture.routing
        affinities = scores.sigmoid() if routing.is_sigmoid else scores.softmax(-1)
        liking = (affinities + self._here(mixture.preferences)).unflatten(1, (routing.groups, -1))
        groups = liking.topk(routing.group_score_terms).values.sum(-1).topk(routing.chosen_groups)
        is_out = torch.ones_like(liking[..., 0], dtype=torch.bool).scatter(1, groups.indices, False)
        experts = (
            liking.masked_fill(is_out[..., None], -torch.inf)
            .flatten(1)
            .topk(routing.chosen)
            .indices
        )
        weights = affinities.gather(1, experts)
        if routing.renormalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights * routing.scale, experts

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self._ranks:
            self._ranks.allreduce([x]).wait()
        self._sums += 1
        return x

    def _rotate(self, x: Tensor, norm: Norm | None, angles: Tensor) -> Tensor:
        x, pairs = self.rms_norm(x, norm) if norm else x, angles.shape[-1]
        still, first, second = x.split([x.shape[-1] - 2 * pairs, pairs, pairs], dim=-1)
        cos, sin = angles[:, None].unbind(2)
        return torch.cat([still, first * cos - second * sin, second * cos + first * sin], dim=-1)

    def _layer_cache(self, layer: Attention) -> Tensor:
        """A view of shape [blocks, KV heads, positions, a key and then a value]."""
        cache = layer.cache
        shape = torch.Size([layer.kv_heads, cache.block_tokens, layer.head_size + layer.value_size])
        memory = cache.memory[: cache.blocks * cache.block_stride]
        blocks = memory.view(self.dtype).view(cache.blocks, -1)
        return blocks.narrow(1, layer.slot * shape.numel(), shape.numel()).unflatten(1, shape)


def attend_plainly(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sees: Tensor,
    scale: float,
    cap: float | None,
) -> Tensor:
    """Of [rows, heads, size], where `sees` is [queries, keys]."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (it.float().repeat_interleave(group, dim=1) for it in (keys, values))
    scores = capped(torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale, cap)
    weights = scores.masked_fill(~sees, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def capped(x: Tensor, cap: float | None) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


def _draw(
    logits: Tensor, temperature: float, min_p: float, top_k: float, top_p: float, number: float
) -> int:
    if not logits.max().isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / temperature).exp()
    weights[weights < min_p] = 0
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(int(top_k)).values[-1]] = 0
    if top_p < 1:
        ordered = weights.sort(descending=True).values
        weights[weights < ordered[(ordered.cumsum(0) < top_p * ordered.sum()).sum()]] = 0
    return int((weights.cumsum(0) <= number * weights.sum()).sum())
