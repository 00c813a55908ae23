"""A `transformers` definition whose linear layers and attention are ours, and divided by rank."""

from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from paceline.errors import StartupError
from paceline.kernels.ops import Attention, Batch, Forward, Function, KVCache, Ops
from paceline.kv.groups import LayerGroups
from paceline.models.folder import read_config
from paceline.models.foreign.definition import AttentionCall, Definition, refusing
from paceline.models.foreign.survey import survey
from paceline.models.sharding import Shard, split
from paceline.protocol import EngineOptions


class ForeignModel:
    def __init__(self, folder: Path, dtype: torch.dtype, options: EngineOptions) -> None:
        config, self._tp, self._rank = read_config(folder), options.shape.tp, options.rank
        with refusing(config["model_type"]):
            self._definition = Definition(folder, dtype, options.trust_remote_code)
            self.architecture, self._calls = survey(self._definition, options.shape.pp)
            self.max_positions = _max_positions(self._definition.config)
        code = [path.read_bytes() for path in sorted(folder.glob("*.py"))]
        self.identity: object = config, code, transformers.__version__
        self._batch: Batch

    def build(
        self, shard: Shard, ops: Ops, context: int, cache: KVCache, groups: LayerGroups
    ) -> Forward:
        definition, size = self._definition, self.architecture.head_size
        for index, layer in enumerate(definition.layers):
            if index in shard.layers:
                self._replace_linears(layer, ops)
        if len(definition.layers) - 1 in shard.layers:
            head = definition.module.get_output_embeddings()
            definition.module.set_output_embeddings(self._linear(head, ops))
        attentions = {
            index: self._attention(index, shard, ops, context, cache, *place)
            for index, place in zip(shard.layers, groups.places_of(shard.layers), strict=True)
        }
        heads, kv_heads = (slice(it.start, it.stop) for it in (shard.heads, shard.kv_heads))

        def attend(layer: int, call: AttentionCall) -> torch.Tensor:
            own = call.queries[:, heads], call.keys[:, kv_heads], call.values[:, kv_heads]
            y = attentions[layer](torch.cat(own, dim=1).flatten(1), self._batch)
            return ops.join(y, heads.start * size, self.architecture.heads * size)

        def forward(batch: Batch) -> torch.Tensor:
            self._batch = batch
            return definition.run(batch, shard.layers, attend)

        return forward

    def _attention(
        self,
        index: int,
        shard: Shard,
        ops: Ops,
        context: int,
        cache: KVCache,
        group: int,
        slot: int,
    ) -> Function:
        call, size = self._calls[index], self.architecture.head_size
        layer = Attention(
            heads=len(shard.heads),
            kv_heads=len(shard.kv_heads),
            head_size=size,
            value_size=size,
            scale=call.scale,
            window=call.window,
            rotary=torch.empty(context, 2, 0),  # the definition has turned them already
            query_norm=None,
            key_norm=None,
            cache=cache,
            group=group,
            slot=slot,
            cap=call.cap,
        )
        width = (layer.heads + 2 * layer.kv_heads) * size
        return ops.function(lambda qkv, batch: ops.attention(qkv, layer, batch), width, False)

    def _replace_linears(self, module: torch.nn.Module, ops: Ops) -> None:
        for name, child in module.named_children():
            if type(child) in (torch.nn.Linear, Conv1D):
                setattr(module, name, self._linear(child, ops))
            else:
                self._replace_linears(child, ops)

    def _linear(self, original: torch.nn.Module, ops: Ops) -> torch.nn.Module:
        weight = original.get_parameter("weight")
        rows = weight.T if isinstance(original, Conv1D) else weight
        if type(original) not in (torch.nn.Linear, Conv1D) or len(rows) < self._tp:
            return original
        own = split(len(rows), self._tp)[self._rank % self._tp]
        bias = (
            original.bias[own.start : own.stop].float()
            if isinstance(original.bias, torch.Tensor)
            else None
        )
        matrix = ops.matrix([rows[own.start : own.stop]], bias)
        multiply = ops.function(lambda x, batch: ops.linear(x, matrix), rows.shape[1], True)
        outputs = len(rows)

        def apply(x: torch.Tensor) -> torch.Tensor:
            y = ops.join(multiply(x.flatten(0, -2), self._batch), own.start, outputs)
            return y.view(*x.shape[:-1], outputs)

        return _Replacement(apply, weight.new_empty(0))


class _Replacement(torch.nn.Module):
    def __init__(self, apply: Callable[[torch.Tensor], torch.Tensor], weight: torch.Tensor) -> None:
        super().__init__()
        self.forward = apply
        self.weight = weight  # empty: definitions ask it for its dtype


def _max_positions(config: transformers.PreTrainedConfig) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond this, one long text changes the whole batch's
        return rope["original_max_position_embeddings"]
    if not (positions := getattr(config, "max_position_embeddings", None)):
        raise StartupError("config.json gives no max_position_embeddings")
    return positions
