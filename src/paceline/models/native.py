"""A family that the native decoder runs, with its vision tower if it has one."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from paceline.errors import StartupError
from paceline.kernels.ops import Forward, KVCache, Ops
from paceline.kv.groups import LayerGroups
from paceline.models.architecture import Architecture
from paceline.models.config import open_config
from paceline.models.decoder import Decoder
from paceline.models.families import FAMILIES
from paceline.models.model import Model
from paceline.models.pooler import Pooler, read_linear
from paceline.models.pooling import Pooling
from paceline.models.rotary import read_rotaries
from paceline.models.shard_loader import ShardLoader
from paceline.models.sharding import Shard
from paceline.models.vision.families import VISION_FAMILIES
from paceline.models.vision.processor import Processor, pixel_settings
from paceline.models.weights import Weights
from paceline.settings import EngineOptions

if TYPE_CHECKING:
    from paceline.models.vision.tower import Tower


class NativeModel(Model):
    def __init__(
        self, folder: Path, weights: Weights, options: EngineOptions, pooling: Pooling | None
    ) -> None:
        self._folder, self._weights, self._image_settings = folder, weights, options.image_settings
        with open_config(folder) as config:
            text = config.get_text_config()
            if text.model_type not in FAMILIES:
                raise StartupError(f"a {text.model_type} model is not supported under a tower")
            model = FAMILIES[text.model_type](text)
            is_tied = model.tied_embeddings or getattr(config, "tie_word_embeddings", False)
            self.architecture = replace(model, tied_embeddings=is_tied)
            if text is not config:  # no vision model of `transformers` caps its logits
                self.architecture = replace(self.architecture, logit_cap=None)
            self._rotaries = read_rotaries(text, model, options.max_model_len)
        self.max_positions = max(rotary.max_positions for rotary in self._rotaries)
        self._has_tower = config.model_type in VISION_FAMILIES
        self.identity = self._rotaries
        if self._has_tower:
            self.identity = self._rotaries, pixel_settings(folder), options.image_settings
        if pooling:
            self.pooler = _pooler(folder, weights, model, pooling)

    def build(
        self, shard: Shard, ops: Ops, context: int, cache: KVCache, groups: LayerGroups
    ) -> Forward:
        load = ShardLoader(self.architecture, shard, self._weights, ops)
        decoder = Decoder(load, self._rotaries, context, cache, groups, has_head=not self.pooler)
        self.sites = None if self.pooler else load.sites
        return ops.capture(decoder.forward)

    def tower(self, ops: Ops) -> Tower | None:
        if not self._has_tower:
            return None
        from paceline.models.vision.tower import Tower  # whose libraries take seconds to load

        return Tower(Processor(self._folder, self._image_settings), self._weights, ops)


def _pooler(folder: Path, weights: Weights, model: Architecture, pooling: Pooling) -> Pooler:
    scales = weights.vector("model.norm.weight", model.hidden) + model.norm_offset

    def norm(rows: torch.Tensor) -> torch.Tensor:
        return torch.rms_norm(rows, [model.hidden], scales, model.norm_epsilon)

    if pooling.task == "embed":
        return Pooler(folder, pooling, model.hidden, [norm])
    score = read_linear(weights, "score", 1, model.hidden)
    return Pooler(folder, pooling, model.hidden, [norm], ("lasttoken", [score]))
