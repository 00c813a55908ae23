"""The native encoder: BERT, RoBERTa and XLM-RoBERTa, for embeddings and reranking."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paceline.kernels.ops import (
    Activation,
    Activations,
    Attention,
    Batch,
    Forward,
    KVCache,
    Matrix,
    Norm,
    Ops,
)
from paceline.kv.groups import LayerGroups
from paceline.models.architecture import Architecture
from paceline.models.config import open_config
from paceline.models.model import Model
from paceline.models.pooler import Pooler, read_linear
from paceline.models.pooling import Pooling
from paceline.models.sharding import Shard
from paceline.models.weights import Weights

_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_new": "gelu_tanh", "silu": "silu"}
_ROBERTA_HEAD = "classifier.dense", "classifier.out_proj"
_HEADS = {"bert": ("pooler.dense", "classifier")}
_HEADS |= dict.fromkeys(["roberta", "xlm-roberta", "camembert"], _ROBERTA_HEAD)


def is_bert(config: dict[str, Any]) -> bool:
    return (
        config["model_type"] in _HEADS
        and config.get("hidden_act", "gelu") in _ACTIVATIONS
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
    )


class _Layer(NamedTuple):
    first_norm: tuple[Norm, torch.Tensor]  # the one that ends the layer before
    qkv: Matrix
    output: Matrix
    second_norm: tuple[Norm, torch.Tensor]
    up: Matrix
    down: Matrix


class Bert(Model):
    is_mutual = True

    def __init__(self, folder: Path, weights: Weights, pooling: Pooling) -> None:
        self._weights = weights
        with open_config(folder) as config:
            heads, width = config.num_attention_heads, config.hidden_size
            self.architecture = Architecture(
                vocabulary=config.vocab_size,
                hidden=width,
                intermediate=config.intermediate_size,
                heads=heads,
                kv_heads=heads,
                head_size=width // heads,
                norm_epsilon=config.layer_norm_eps,
                tied_embeddings=False,
                windows=(None,) * config.num_hidden_layers,
            )
            self._first_position = 0 if config.model_type == "bert" else config.pad_token_id + 1
        self._config, self.identity = config, config.hidden_act
        self.max_positions = config.max_position_embeddings - self._first_position
        if pooling.task == "embed":
            self.pooler = Pooler(folder, pooling, width)
        else:
            first, second = _HEADS[config.model_type]
            layers = (
                read_linear(weights, first, width, width),
                torch.tanh,
                read_linear(weights, second, 1, width),
            )
            self.pooler = Pooler(folder, pooling, width, classifier=("cls", layers))

    def build(
        self, shard: Shard, ops: Ops, context: int, cache: KVCache, groups: LayerGroups
    ) -> Forward:
        model, heads, count = self.architecture, len(shard.heads), len(self.architecture.windows)
        attention = Attention.unturned(
            heads, heads, model.head_size, model.head_size**-0.5, context, cache
        )
        layers = [self._layer(index, shard, ops) for index in shard.layers]
        last_norm = self._norm_before(count) if shard.layers.stop == count else None
        others = tuple(f"encoder.layer.{it}." for it in range(count) if it not in shard.layers)
        self._weights.require_used(
            "encoder.layer.", (*others, f"encoder.layer.{shard.layers[-1]}.output.LayerNorm")
        )
        activation = _ACTIVATIONS[self._config.hidden_act]

        def encode(batch: Batch) -> Activations:
            x = ops.carried(batch, model.hidden)
            for layer in layers:
                x, normed = ops.layer_norm(x, *layer.first_norm)
                attended = ops.attention(ops.linear(normed, layer.qkv), attention, batch)
                x, normed = ops.layer_norm(
                    ops.add_linear(x, attended, layer.output), *layer.second_norm
                )
                x = ops.add_linear(
                    x, ops.activated_linear(normed, layer.up, activation), layer.down
                )
            return ops.layer_norm(x, *last_norm)[0] if last_norm else x

        forward = ops.capture(encode)
        return forward if shard.layers.start else self._from_tokens(forward)

    def _from_tokens(self, forward: Forward) -> Forward:
        config = self._config
        sizes = {
            "word": config.vocab_size,
            "position": config.max_position_embeddings,
            "token_type": config.type_vocab_size,
        }
        words, positions, types = (
            self._weights.matrix(f"embeddings.{name}_embeddings.weight", size, config.hidden_size)[
                :
            ]
            for name, size in sizes.items()
        )

        def run(batch: Batch) -> torch.Tensor:
            x = words[torch.tensor(batch.tokens)].float()
            x += positions[self._positions(batch)]
            x += types[0 if batch.types is None or len(types) == 1 else torch.tensor(batch.types)]
            return forward(replace(batch, carried=x))

        return run

    def _positions(self, batch: Batch) -> torch.Tensor:
        if not self._first_position:
            return torch.tensor(batch.positions)
        # RoBERTa does not count a padding token, even in the middle of a text.
        counts = torch.tensor(batch.tokens != self._config.pad_token_id)
        starts = torch.arange(len(counts)) - torch.tensor(batch.positions)
        totals = counts.cumsum(0)
        return (totals - (totals - counts.long())[starts]) * counts + self._config.pad_token_id

    def _layer(self, index: int, shard: Shard, ops: Ops) -> _Layer:
        model, weights, prefix = self.architecture, self._weights, f"encoder.layer.{index}"
        own_heads = range(shard.heads.start * model.head_size, shard.heads.stop * model.head_size)

        def outputs(modules: list[str], size: int, own: range) -> Matrix:
            parts = [weights.matrix(f"{prefix}.{it}.weight", size, model.hidden) for it in modules]
            biases = [
                weights.vector(f"{prefix}.{it}.bias", size)[own.start : own.stop] for it in modules
            ]
            return ops.matrix([it.narrow(0, own) for it in parts], torch.cat(biases))

        def inputs(module: str, size: int, own: range) -> Matrix:
            weight = weights.matrix(f"{prefix}.{module}.weight", model.hidden, size).narrow(1, own)
            bias = weights.vector(f"{prefix}.{module}.bias", model.hidden)
            return ops.matrix([weight], None if own.start else bias)  # one rank adds it

        qkv = [f"attention.self.{it}" for it in ("query", "key", "value")]
        return _Layer(
            first_norm=self._norm_before(index),
            qkv=outputs(qkv, model.hidden, own_heads),
            output=inputs("attention.output.dense", model.hidden, own_heads),
            second_norm=self._norm(f"{prefix}.attention.output"),
            up=outputs(["intermediate.dense"], model.intermediate, shard.intermediate),
            down=inputs("output.dense", model.intermediate, shard.intermediate),
        )

    def _norm_before(self, index: int) -> tuple[Norm, torch.Tensor]:
        return self._norm(f"encoder.layer.{index - 1}.output" if index else "embeddings")

    def _norm(self, module: str) -> tuple[Norm, torch.Tensor]:
        model = self.architecture
        weight, bias = (
            self._weights.vector(f"{module}.LayerNorm.{it}", model.hidden)
            for it in ("weight", "bias")
        )
        return Norm(weight, model.norm_epsilon), bias
