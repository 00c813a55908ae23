"""A `transformers` definition whose linear layers and attention are ours, and divided by rank."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers

from paceline.errors import StartupError, explained
from paceline.kernels.ops import Attention, Batch, Forward, Function, KVCache, Ops
from paceline.kv.groups import LayerGroups
from paceline.models.folder import MODEL_FILES, library_folder, needs_own_code, read_config
from paceline.models.foreign.definition import AttentionCall, Definition
from paceline.models.foreign.survey import survey
from paceline.models.model import Model
from paceline.models.modules.linears import Linears
from paceline.models.sharding import Shard
from paceline.settings import EngineOptions


class ForeignModel(Model):
    is_captured = False

    def __init__(self, folder: Path, dtype: torch.dtype, options: EngineOptions) -> None:
        config, self._tp, self._rank = read_config(folder), options.shape.tp, options.rank
        stages = " with -pp" if options.shape.pp > 1 else ""
        self._failure = f"this {config['model_type']} model can't be served{stages}"
        own_code = needs_own_code(folder, options.trust_remote_code)
        with library_folder(folder, MODEL_FILES, self._failure) as clean:
            self._definition = Definition(clean, dtype, own_code)
            self.architecture, self._calls = survey(self._definition, options.shape.pp)
            self.max_positions = _max_positions(self._definition.config)
        code = [path.read_bytes() for path in sorted(folder.glob("*.py"))]
        self.identity = config, code, transformers.__version__
        self._batch: Batch

    def build(
        self, shard: Shard, ops: Ops, context: int, cache: KVCache, groups: LayerGroups
    ) -> Forward:
        definition, size = self._definition, self.architecture.head_size
        linears = Linears(ops, self._rank % self._tp, self._tp)
        for index in shard.layers:
            linears.replace_within(definition.layers[index])
        if len(definition.layers) - 1 in shard.layers:
            head = definition.module.get_output_embeddings()
            definition.module.set_output_embeddings(linears.replaced(head))

        def attention(call: AttentionCall, group: int, slot: int) -> Function:
            counts = len(shard.heads), len(shard.kv_heads)
            plain = Attention.unturned(*counts, size, call.scale, context, cache)
            layer = replace(plain, window=call.window, cap=call.cap, group=group, slot=slot)
            width = (layer.heads + 2 * layer.kv_heads) * size
            return ops.function(lambda qkv, batch: ops.attention(qkv, layer, batch), width, False)

        attentions = {
            index: attention(self._calls[index], *place)
            for index, place in zip(shard.layers, groups.places_of(shard.layers), strict=True)
        }
        heads, kv_heads = (slice(it.start, it.stop) for it in (shard.heads, shard.kv_heads))

        def attend(layer: int, call: AttentionCall) -> torch.Tensor:
            own = call.queries[:, heads], call.keys[:, kv_heads], call.values[:, kv_heads]
            y = attentions[layer](torch.cat(own, dim=1).flatten(1), self._batch)
            return ops.join(y, heads.start * size, self.architecture.heads * size)

        def forward(batch: Batch) -> torch.Tensor:
            self._batch = batch
            with explained(self._failure):
                return definition.run(batch, shard.layers, attend)

        return forward


def _max_positions(config: transformers.PreTrainedConfig) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond this, one long text changes the whole batch's
        return rope["original_max_position_embeddings"]
    if not (positions := getattr(config, "max_position_embeddings", None)):
        raise StartupError("config.json gives no max_position_embeddings")
    return positions
