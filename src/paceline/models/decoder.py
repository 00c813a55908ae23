"""The native decoder. Every family runs this code, on any back end."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from paceline.kernels.ops import Activations, Attention, Batch, KVCache, Matrix, Norm, Ops
from paceline.kv.groups import LayerGroups
from paceline.models.architecture import Architecture
from paceline.models.sharding import Shard
from paceline.models.weights import StoredTensor, Weights

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class _Share(NamedTuple):
    size: int  # of a dimension that ranks divide
    own: range


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class Decoder:
    """One rank's shard of a model."""

    def __init__(
        self,
        architecture: Architecture,
        shard: Shard,
        weights: Weights,
        ops: Ops,
        rotary: torch.Tensor,
        cache: KVCache,
        groups: LayerGroups,
    ) -> None:
        self._model, self._shard, self._weights, self._ops = architecture, shard, weights, ops
        every_layer = range(len(architecture.windows))
        self._layers = [
            self._load_layer(index, rotary, cache, *place)
            for index, place in zip(shard.layers, groups.places_of(shard.layers), strict=True)
        ]
        others = tuple(f"model.layers.{i}." for i in every_layer if i not in shard.layers)
        weights.require_used("model.layers.", others)

        names = [_EMBEDDINGS, _HEAD]
        if architecture.tied_embeddings:  # either one may stand for both
            names = [name for name in names if name in weights] or names
        load_table = functools.cache(self._load_table)
        self._embeddings = load_table(names[0]) if every_layer[0] in shard.layers else None
        self._head = load_table(names[-1]) if every_layer[-1] in shard.layers else None
        self._norm = self._load_norm("model.norm", architecture.hidden)

    def forward(self, batch: Batch) -> Activations:
        """Return the logits of the batch's output rows, or else what the next stage needs."""
        ops, first_token = self._ops, self._shard.vocabulary.start
        if self._embeddings:
            x = ops.embed(self._embeddings, batch, first_token)
        else:
            x = ops.carried(batch, self._model.hidden)
        for layer in self._layers:
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm), layer.qkv)
            x = ops.add_linear(x, ops.attention(qkv, layer.attention, batch), layer.output)
            if self._head and layer is self._layers[-1]:
                x = ops.output_rows(x, batch)  # the others have left all that matters in the cache
            hidden = ops.gated_linear(ops.rms_norm(x, layer.mlp_norm), layer.gate_up)
            x = ops.add_linear(x, hidden, layer.down)
        if not self._head:
            return x
        x = ops.rms_norm(x, self._norm)
        return ops.joined_linear(x, self._head, first_token, self._model.vocabulary)

    def _load_layer(
        self, index: int, rotary: torch.Tensor, cache: KVCache, group: int, slot: int
    ) -> Layer:
        model, shard, prefix = self._model, self._shard, f"model.layers.{index}"
        attention, mlp, size = f"{prefix}.self_attn", f"{prefix}.mlp", model.head_size
        queries = _Share(model.heads * size, _scaled(shard.heads, size))
        keys = _Share(model.kv_heads * size, _scaled(shard.kv_heads, size))
        inner = _Share(model.intermediate, shard.intermediate)
        qkv = {f"{attention}.q_proj": queries} | {f"{attention}.{kv}_proj": keys for kv in "kv"}
        gate_up = {f"{mlp}.{name}_proj": inner for name in ("gate", "up")}
        query_norm, key_norm = (
            self._load_norm(f"{attention}.{name}", size) if model.head_norms else None
            for name in ("q_norm", "k_norm")
        )
        (gate, up), gate_up_bias = self._read_outputs(gate_up, model.mlp_bias)
        return Layer(
            attention_norm=self._load_norm(f"{prefix}.input_layernorm", model.hidden),
            qkv=self._ops.matrix(*self._read_outputs(qkv, model.qkv_bias)),
            attention=Attention(
                heads=len(shard.heads),
                kv_heads=len(shard.kv_heads),
                head_size=size,
                scale=size**-0.5,
                window=model.windows[index],
                rotary=rotary,
                query_norm=query_norm,
                key_norm=key_norm,
                cache=cache,
                group=group,
                slot=slot,
            ),
            output=self._load_inputs(f"{attention}.o_proj", queries, model.output_bias),
            mlp_norm=self._load_norm(f"{prefix}.post_attention_layernorm", model.hidden),
            gate_up=self._ops.gated_matrix(gate, up, gate_up_bias),
            down=self._load_inputs(f"{mlp}.down_proj", inner, model.mlp_bias),
        )

    def _read_outputs(
        self, layers: dict[str, _Share], biased: bool
    ) -> tuple[list[StoredTensor], torch.Tensor | None]:
        """Our outputs of some linear layers on the residual stream, and their biases end to end."""

        def read(kind: str, *inputs: int) -> list[StoredTensor]:
            return [
                self._weights.matrix(f"{name}.{kind}", size, *inputs).narrow(0, own)
                for name, (size, own) in layers.items()
            ]

        parts = read("weight", self._model.hidden)
        return parts, torch.cat([it[:].float() for it in read("bias")]) if biased else None

    def _load_inputs(self, name: str, inputs: _Share, biased: bool) -> Matrix:
        """Our inputs of a linear layer that adds to the residual stream."""
        hidden = self._model.hidden
        weight = self._weights.matrix(f"{name}.weight", hidden, inputs.size).narrow(1, inputs.own)
        bias = self._weights.vector(f"{name}.bias", hidden) if biased else None
        return self._ops.matrix([weight], None if inputs.own.start else bias)  # one rank adds it

    def _load_table(self, name: str) -> Matrix:
        table = self._weights.matrix(name, self._model.vocabulary, self._model.hidden)
        return self._ops.matrix([table.narrow(0, self._shard.vocabulary)])

    def _load_norm(self, name: str, size: int) -> Norm:
        return Norm(self._weights.vector(f"{name}.weight", size), self._model.norm_epsilon)


def _scaled(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)
