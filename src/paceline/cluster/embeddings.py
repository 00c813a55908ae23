"""What replicas have made of images lately, so that no other has to encode them again."""

from collections.abc import Iterable

from cachetools import LRUCache

from paceline.protocol import Embeddings, Image

_CAPACITY_BYTES = 512 << 20


class EmbeddingCache:
    def __init__(self) -> None:
        self._by_key: LRUCache[bytes, Embeddings] = LRUCache(
            _CAPACITY_BYTES, lambda it: len(it.data)
        )

    def add(self, encoded: Iterable[Embeddings]) -> None:
        self._by_key.update((it.key, it) for it in encoded if len(it.data) <= _CAPACITY_BYTES)

    def lacking(self, images: Iterable[Image], position: int) -> int:
        """How many images would have to be encoded, to compute a prompt from `position` on."""
        return sum(it.key not in self._by_key for it in images if it.rows_from(position))

    def needed(self, images: Iterable[Image], position: int) -> list[Embeddings]:
        """Those that are here. Usually that is a few rows, after the last cached block."""
        return [
            whole.last(rows)
            for image in images
            if (whole := self._by_key.get(image.key)) and (rows := image.rows_from(position))
        ]
