"""A family that the native decoder runs, with its vision tower if it has one."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.errors import StartupError
from paceline.kernels.ops import Forward, KVCache, Ops
from paceline.kv.groups import LayerGroups
from paceline.models.config import open_config
from paceline.models.decoder import Decoder
from paceline.models.families import FAMILIES
from paceline.models.rotary import read_rotaries
from paceline.models.shard_loader import ShardLoader
from paceline.models.sharding import Shard
from paceline.models.vision.families import VISION_FAMILIES
from paceline.models.vision.processor import pixel_settings
from paceline.models.weights import Weights
from paceline.protocol import EngineOptions

if TYPE_CHECKING:
    from paceline.models.vision.tower import Tower


class NativeModel:
    def __init__(self, folder: Path, weights: Weights, options: EngineOptions) -> None:
        self._folder, self._weights = folder, weights
        with open_config(folder) as config:
            text = config.get_text_config()
            if text.model_type not in FAMILIES:
                raise StartupError(f"a {text.model_type} model is not supported under a tower")
            model = FAMILIES[text.model_type](text)
            is_tied = model.tied_embeddings or getattr(config, "tie_word_embeddings", False)
            self.architecture = replace(model, tied_embeddings=is_tied)
            self._rotaries = read_rotaries(text, model, options.max_model_len)
        self.max_positions = max(rotary.max_positions for rotary in self._rotaries)
        self._has_tower = config.model_type in VISION_FAMILIES
        self.identity: object = self._rotaries  # what else decides its results, beside the weights
        if self._has_tower:
            self.identity = self._rotaries, pixel_settings(folder)

    def build(
        self, shard: Shard, ops: Ops, context: int, cache: KVCache, groups: LayerGroups
    ) -> Forward:
        load = ShardLoader(self.architecture, shard, self._weights, ops)
        return ops.capture(Decoder(load, self._rotaries, context, cache, groups).forward)

    def tower(self, ops: Ops) -> "Tower | None":
        if not self._has_tower:
            return None
        from paceline.models.vision.tower import Tower  # whose libraries take seconds to load

        return Tower(self._folder, ops)
