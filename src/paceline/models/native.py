"""A family that the native decoder runs."""

from pathlib import Path

from paceline.kernels.ops import Forward, KVCache, Ops
from paceline.kv.groups import LayerGroups
from paceline.models.config import read_model
from paceline.models.decoder import Decoder
from paceline.models.shard_loader import ShardLoader
from paceline.models.sharding import Shard
from paceline.models.weights import Weights
from paceline.protocol import EngineOptions


class NativeModel:
    def __init__(self, folder: Path, weights: Weights, options: EngineOptions) -> None:
        self.architecture, self._rotaries = read_model(folder, options.max_model_len)
        self.max_positions = max(rotary.max_positions for rotary in self._rotaries)
        self.identity: object = self._rotaries  # what else decides its results, beside the weights
        self._weights = weights

    def build(
        self, shard: Shard, ops: Ops, context: int, cache: KVCache, groups: LayerGroups
    ) -> Forward:
        load = ShardLoader(self.architecture, shard, self._weights, ops)
        return ops.capture(Decoder(load, self._rotaries, context, cache, groups).forward)
