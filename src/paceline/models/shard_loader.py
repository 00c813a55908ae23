"""Turns one rank's share of a checkpoint's tensors into a back end's matrices."""

from typing import NamedTuple

import torch

from paceline.kernels.ops import Attention, LatentAttention, Matrix, Mixture, Norm, Ops
from paceline.models.adapter_sites import Sites
from paceline.models.architecture import Architecture, Experts, Latent
from paceline.models.rotary import Rotary
from paceline.models.selection import Selection
from paceline.models.sharding import Shard
from paceline.models.weights import Weights


class _Share(NamedTuple):
    size: int  # of a dimension that ranks divide
    own: range


class LatentInputs(NamedTuple):
    """From a normed row to its queries, by way of fewer dimensions or not, and to its one key."""

    narrow: Matrix | None
    norm: Norm | None
    queries: Matrix
    key: Matrix


class ShardLoader:
    def __init__(self, model: Architecture, shard: Shard, weights: Weights, ops: Ops) -> None:
        self.model, self.shard, self.weights, self.ops = model, shard, weights, ops
        self.sites, size = Sites(ops), model.head_size
        self._queries = _Share(model.heads * size, _scaled(shard.heads, size))
        self._keys = _Share(model.kv_heads * size, _scaled(shard.kv_heads, size))

    def qkv(self, attention: str, head_order: torch.Tensor) -> Matrix:
        shares = {"q_proj": self._queries, "k_proj": self._keys, "v_proj": self._keys}
        fused = "qkv_proj" if self.model.fused_qkv else None

        def read(kind: str) -> list[Selection]:
            queries, keys, values = self._outputs(attention, shares, fused, kind)
            return [queries.reordered(head_order), keys.reordered(head_order), values]

        return self._adaptable(
            read("weight"), _joined(read("bias")) if self.model.qkv_bias else None
        )

    def latent_inputs(self, attention: str, latent: Latent, rotary: Rotary) -> LatentInputs:
        model, weights, size = self.model, self.weights, latent.plain + latent.turning
        narrow = query_norm = None
        if rank := latent.query_rank:
            narrow = self._adaptable(
                [weights.matrix(f"{attention}.q_a_proj.weight", rank, model.hidden)]
            )
            query_norm = Norm(
                weights.vector(f"{attention}.q_a_layernorm.weight", rank), latent.epsilon
            )
        name = f"{attention}.{'q_b_proj' if rank else 'q_proj'}.weight"
        queries = weights.matrix(name, model.heads * size, rank or model.hidden)
        own = queries.narrow(0, _scaled(self.shard.heads, size))
        own = own.reordered(rotary.head_order(model, size))
        keys = weights.matrix(
            f"{attention}.kv_a_proj_with_mqa.weight", model.head_size, model.hidden
        )
        key = keys.reordered(rotary.head_order(model, model.head_size))
        return LatentInputs(narrow, query_norm, self._adaptable([own]), self._adaptable([key]))

    def latent_attention(self, attention: str, latent: Latent, inner: Attention) -> LatentAttention:
        size = latent.plain + latent.value
        saved = self.weights.matrix(
            f"{attention}.kv_b_proj.weight", self.model.heads * size, latent.rank
        )
        heads = saved.narrow(0, _scaled(self.shard.heads, size))[:].split(size)
        norm = self.weights.vector(f"{attention}.kv_a_layernorm.weight", latent.rank)
        return LatentAttention(
            attention=inner,
            norm=Norm(norm, latent.epsilon),
            plain_size=latent.plain,
            into_latent=self.ops.head_matrix([head[: latent.plain].T for head in heads]),
            out_of_latent=self.ops.head_matrix([head[latent.plain :] for head in heads]),
        )

    def mlp(self, module: str, experts: int = 0) -> tuple[Matrix, Matrix]:
        """A layer's one MLP or, if they are counted, its shared experts as one."""
        inner = _Share(self.model.intermediate, self.shard.intermediate)
        if experts and self.model.experts:
            own = _scaled(self.shard.expert_intermediate, experts)
            inner = _Share(self.model.experts.intermediate * experts, own)
        return self._gate_up(module, inner), self._inputs(
            f"{module}.down_proj", inner, self.model.mlp_bias
        )

    def attention_output(self, attention: str) -> Matrix:
        size = self.model.latent.value if self.model.latent else self.model.head_size
        values = _Share(self.model.heads * size, _scaled(self.shard.heads, size))
        return self._inputs(f"{attention}.o_proj", values, self.model.output_bias)

    def mixture(self, layer: str, experts: Experts) -> Mixture:
        module, (gate, up, down) = f"{layer}.{experts.module}", experts.names
        inner = _Share(experts.intermediate, self.shard.expert_intermediate)
        each = [f"{module}.experts.{index}" for index in range(experts.count)]
        gates_and_ups = (self._outputs(it, {gate: inner, up: inner}, None, "weight") for it in each)
        router = self.weights.matrix(f"{module}.gate.weight", experts.count, self.model.hidden)
        preferences = torch.zeros(experts.count)
        if experts.has_preferences:
            preferences = self.weights.vector(
                f"{module}.gate.e_score_correction_bias", experts.count
            )
        return Mixture(
            preferences=preferences,
            routing=experts.routing,
            router=self.ops.matrix([router]),
            gate_ups=[self.ops.gated_matrix(first, second) for first, second in gates_and_ups],
            downs=[self.ops.matrix([self._own_inputs(f"{it}.{down}", inner)]) for it in each],
            activation=self.model.activation,
        )

    def table(self, name: str) -> Matrix:
        table = self.weights.matrix(name, self.model.vocabulary, self.model.hidden)
        return self.ops.matrix([table.narrow(0, self.shard.vocabulary)])

    def norm(self, name: str, order: torch.Tensor | None = None) -> Norm:
        """Of the residual stream or, given the order of its dimensions, of a head."""
        size = self.model.hidden if order is None else len(order)
        weight = self.weights.vector(f"{name}.weight", size) + self.model.norm_offset
        return Norm(weight if order is None else weight[order], self.model.norm_epsilon)

    def _gate_up(self, mlp: str, inner: _Share) -> Matrix:
        shares = {"gate_proj": inner, "up_proj": inner}
        fused = "gate_up_proj" if self.model.fused_gate_up else None
        gate, up = self._outputs(mlp, shares, fused, "weight")
        bias = _joined(self._outputs(mlp, shares, fused, "bias")) if self.model.mlp_bias else None
        return self.sites.add(self.ops.gated_matrix(gate, up, bias), [gate, up])

    def _outputs(
        self, module: str, shares: dict[str, _Share], fused: str | None, kind: str
    ) -> list[Selection]:
        """Our outputs of some linear layers on the residual stream, which may be saved as one."""
        inputs = [self.model.hidden] if kind == "weight" else []
        total, start = sum(size for size, _ in shares.values()), 0
        parts: list[Selection] = []
        for name, (size, own) in shares.items():
            saved = self.weights.matrix(
                f"{module}.{fused or name}.{kind}", total if fused else size, *inputs
            )
            parts.append(saved.narrow(0, range(start + own.start, start + own.stop)))
            start += size if fused else 0
        return parts

    def _inputs(self, name: str, inputs: _Share, biased: bool) -> Matrix:
        """Our inputs of a linear layer that adds to the residual stream."""
        bias = self.weights.vector(f"{name}.bias", self.model.hidden) if biased else None
        weight = self._own_inputs(name, inputs)
        return self._adaptable([weight], None if inputs.own.start else bias)  # one rank adds it

    def _own_inputs(self, name: str, inputs: _Share) -> Selection:
        weight = self.weights.matrix(f"{name}.weight", self.model.hidden, inputs.size)
        return weight.narrow(1, inputs.own)

    def _adaptable(self, parts: list[Selection], bias: torch.Tensor | None = None) -> Matrix:
        return self.sites.add(self.ops.matrix(parts, bias), parts)


def _joined(biases: list[Selection]) -> torch.Tensor:
    return torch.cat([bias[:].float() for bias in biases])


def _scaled(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)
