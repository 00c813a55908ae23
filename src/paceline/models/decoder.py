"""The native decoder. Every family runs this code, on any back end."""

from dataclasses import dataclass

import torch

from paceline.kernels.ops import Activations, Attention, Batch, KVCache, Matrix, Norm, Ops
from paceline.kv.groups import LayerGroups
from paceline.models.architecture import Architecture
from paceline.models.weights import StoredTensor, Weights

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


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
    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        ops: Ops,
        rotary: torch.Tensor,
        cache: KVCache,
        groups: LayerGroups,
    ) -> None:
        self._architecture, self._weights, self._ops = architecture, weights, ops
        self._layers = [
            self._load_layer(index, rotary, cache, *place)
            for index, place in enumerate(groups.places)
        ]
        weights.require_used("model.layers.")
        self._norm = self._load_norm("model.norm", architecture.hidden)
        names = [_EMBEDDINGS, _HEAD]
        if architecture.tied_embeddings:  # either one may stand for both
            names = [name for name in names if name in weights] or names
        shape = architecture.vocabulary, architecture.hidden
        tables = [ops.matrix([weights.matrix(name, *shape)]) for name in names]
        self._embeddings, self._head = tables[0], tables[-1]

    def forward(self, batch: Batch) -> Activations:
        """Return the logits of the batch's output rows."""
        ops = self._ops
        x = ops.embed(self._embeddings, batch)
        for layer in self._layers:
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm), layer.qkv)
            x = ops.linear(ops.attention(qkv, layer.attention, batch), layer.output, add_to=x)
            if layer is self._layers[-1]:  # the other rows have left all that matters in the cache
                x = ops.output_rows(x, batch)
            hidden = ops.gated_linear(ops.rms_norm(x, layer.mlp_norm), layer.gate_up)
            x = ops.linear(hidden, layer.down, add_to=x)
        return ops.linear(ops.rms_norm(x, self._norm), self._head)

    def _load_layer(
        self, index: int, rotary: torch.Tensor, cache: KVCache, group: int, slot: int
    ) -> Layer:
        model, prefix = self._architecture, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
        qkv = {f"{attention}.q_proj": queries} | {f"{attention}.{kv}_proj": keys for kv in "kv"}
        gate_up = {f"{mlp}.{name}_proj": model.intermediate for name in ("gate", "up")}
        query_norm, key_norm = (
            self._load_norm(f"{attention}.{name}", model.head_size) if model.head_norms else None
            for name in ("q_norm", "k_norm")
        )
        (gate, up), gate_up_bias = self._read(gate_up, model.hidden, model.mlp_bias)
        output, down = {f"{attention}.o_proj": model.hidden}, {f"{mlp}.down_proj": model.hidden}
        return Layer(
            attention_norm=self._load_norm(f"{prefix}.input_layernorm", model.hidden),
            qkv=self._ops.matrix(*self._read(qkv, model.hidden, model.qkv_bias)),
            attention=Attention(
                heads=model.heads,
                kv_heads=model.kv_heads,
                head_size=model.head_size,
                scale=model.head_size**-0.5,
                window=model.windows[index],
                rotary=rotary,
                query_norm=query_norm,
                key_norm=key_norm,
                cache=cache,
                group=group,
                slot=slot,
            ),
            output=self._ops.matrix(*self._read(output, queries, model.output_bias)),
            mlp_norm=self._load_norm(f"{prefix}.post_attention_layernorm", model.hidden),
            gate_up=self._ops.gated_matrix(gate, up, gate_up_bias),
            down=self._ops.matrix(*self._read(down, model.intermediate, model.mlp_bias)),
        )

    def _read(
        self, outputs: dict[str, int], inputs: int, biased: bool
    ) -> tuple[list[StoredTensor], torch.Tensor | None]:
        """The weights of some linear layers with one input, and their biases end to end."""
        weights, named = self._weights, outputs.items()
        parts = [weights.matrix(f"{name}.weight", size, inputs) for name, size in named]
        if not biased:
            return parts, None
        return parts, torch.cat([weights.vector(f"{name}.bias", size) for name, size in named])

    def _load_norm(self, name: str, size: int) -> Norm:
        return Norm(self._weights.vector(f"{name}.weight", size), self._architecture.norm_epsilon)
