"""What a rank needs of a model, however it is defined."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from paceline.kernels.ops import Forward, KVCache, Ops
from paceline.kv.groups import LayerGroups
from paceline.models.adapter_sites import Sites
from paceline.models.architecture import Architecture
from paceline.models.pooler import Pooler
from paceline.models.sharding import Shard
from paceline.protocol import Reading

if TYPE_CHECKING:
    from paceline.models.vision.tower import Tower


class Model(ABC):
    architecture: Architecture
    max_positions: int
    identity: object = None  # what else decides its results, beside the weights
    is_mutual = False  # a text's tokens all see each other, so one layer's cache serves all layers
    attends_in_pytorch = False  # which can take long, and shows no progress
    is_captured = True  # by its back end, which can then feed it tokens that nobody has read
    pooler: Pooler | None = None
    sites: Sites | None = None  # once it is built

    @property
    def reading(self) -> Reading | None:
        if not self.pooler:
            return None
        return Reading(self.is_mutual or self.pooler.every_row, self.is_mutual)

    @abstractmethod
    def build(
        self, shard: Shard, ops: Ops, context: int, cache: KVCache, groups: LayerGroups
    ) -> Forward:
        """In the last stage it gives logits or, with a pooler, the rows for that."""

    def tower(self, ops: Ops) -> Tower | None:
        return None
