"""The native decoder. Every family runs this code, on any back end."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from paceline.kernels.ops import (
    Activations,
    Attention,
    Batch,
    KVCache,
    LatentAttention,
    Matrix,
    Mixture,
    Norm,
)
from paceline.kv.groups import LayerGroups
from paceline.models.rotary import Rotary
from paceline.models.shard_loader import LatentInputs, ShardLoader

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    before_attention: Norm
    attention: tuple[Matrix, Attention] | tuple[LatentInputs, LatentAttention]
    output: Matrix
    after_attention: Norm | None
    before_mlp: Norm
    mlp: tuple[Matrix, Matrix] | None
    after_mlp: Norm | None
    mixture: Mixture | None


class Decoder:
    """One rank's shard of a model."""

    def __init__(
        self,
        load: ShardLoader,
        rotaries: Sequence[Rotary],
        context: int,
        cache: KVCache,
        groups: LayerGroups,
        has_head: bool,
    ) -> None:
        model, layers = load.model, load.shard.layers
        self._model, self._ops, self._first_token = model, load.ops, load.shard.vocabulary.start
        tables = {it: it.table(context) for it in {rotaries[i] for i in layers}}
        self._layers = [
            _load_layer(load, index, rotaries[index], tables[rotaries[index]], cache, *place)
            for index, place in zip(layers, groups.places_of(layers), strict=True)
        ]
        every_layer = range(len(model.windows))
        saved = range(len(every_layer) + model.unused_layers)
        others = tuple(f"model.layers.{i}." for i in saved if i not in layers)
        load.weights.require_used("model.layers.", others)

        names = [_EMBEDDINGS, _HEAD]
        if model.tied_embeddings:  # either one may stand for both
            names = [name for name in names if name in load.weights] or names
        load_table = functools.cache(load.table)
        self._embeddings = load_table(names[0]) if every_layer[0] in layers else None
        self._last = self._layers[-1] if every_layer[-1] in layers else None
        self._head = load_table(names[-1]) if self._last and has_head else None
        self._norm = load.norm("model.norm")
        # Models are trained with it rounded to their weights' precision.
        self._embedding_scale = float(torch.tensor(model.embedding_scale).to(load.ops.dtype))

    def forward(self, batch: Batch) -> Activations:
        """Return the output rows' logits, or what the next stage or a pooler needs."""
        ops, model = self._ops, self._model
        if self._embeddings:
            x = ops.embed(self._embeddings, batch, self._first_token, self._embedding_scale)
        else:
            x = ops.carried(batch, model.hidden)
        for layer in self._layers:
            x = self._attend(x, layer, batch)
            if layer is self._last:
                x = ops.output_rows(x, batch)  # the others have left all that matters in the cache
            x = self._feed_forward(x, layer)
        if not self._head:
            return x
        x = ops.rms_norm(x, self._norm)
        return ops.joined_linear(
            x, self._head, self._first_token, model.vocabulary, model.logit_cap
        )

    def _attend(self, x: Activations, layer: Layer, batch: Batch) -> Activations:
        ops, (inputs, attention) = self._ops, layer.attention
        normed = narrowed = ops.rms_norm(x, layer.before_attention)
        if isinstance(attention, Attention):
            attended = ops.attention(ops.linear(normed, inputs), attention, batch)
        else:
            if inputs.norm:
                narrowed = ops.rms_norm(ops.linear(normed, inputs.narrow), inputs.norm)
            queries, key = ops.linear(narrowed, inputs.queries), ops.linear(normed, inputs.key)
            attended = ops.latent_attention(queries, key, attention, batch)
        return ops.add_linear(x, attended, layer.output, layer.after_attention)

    def _feed_forward(self, x: Activations, layer: Layer) -> Activations:
        ops, normed = self._ops, self._ops.rms_norm(x, layer.before_mlp)
        if layer.mlp:
            gate_up, down = layer.mlp
            hidden = ops.gated_linear(normed, gate_up, self._model.activation)
            x = ops.add_linear(x, hidden, down, layer.after_mlp)
        return ops.add_mixture(x, normed, layer.mixture) if layer.mixture else x


def _load_layer(
    load: ShardLoader,
    index: int,
    rotary: Rotary,
    angles: torch.Tensor,
    cache: KVCache,
    group: int,
    slot: int,
) -> Layer:
    model, prefix = load.model, f"model.layers.{index}"
    module, order = f"{prefix}.self_attn", rotary.head_order(model, model.head_size)
    attention = Attention(
        heads=len(load.shard.heads),
        kv_heads=len(load.shard.kv_heads),
        head_size=model.head_size,
        value_size=model.value_size,
        scale=model.attention_scale or model.head_size**-0.5,
        window=model.windows[index],
        rotary=angles,
        query_norm=load.norm(f"{module}.q_norm", order) if model.head_norms else None,
        key_norm=load.norm(f"{module}.k_norm", order) if model.head_norms else None,
        cache=cache,
        group=group,
        slot=slot,
        cap=model.score_cap,
        sections=rotary.sections,
    )
    if (experts := model.experts) and index in experts.layers:
        mixture = load.mixture(prefix, experts)
        mlp = load.mlp(f"{prefix}.mlp.shared_experts", experts.shared) if experts.shared else None
    else:
        mixture, mlp = None, load.mlp(f"{prefix}.mlp")

    def optional_norm(name: str | None) -> Norm | None:
        return load.norm(f"{prefix}.{name}") if name else None

    return Layer(
        before_attention=load.norm(f"{prefix}.{model.norms.before_attention}"),
        attention=(
            (
                load.latent_inputs(module, latent, rotary),
                load.latent_attention(module, latent, attention),
            )
            if (latent := model.latent)
            else (load.qkv(module, order), attention)
        ),
        output=load.attention_output(module),
        after_attention=optional_norm(model.norms.after_attention),
        before_mlp=load.norm(f"{prefix}.{model.norms.before_mlp}"),
        mlp=mlp,
        after_mlp=optional_norm(model.norms.after_mlp),
        mixture=mixture,
    )
