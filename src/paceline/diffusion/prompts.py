"""Encodes each prompt once, on rank 0, which alone holds the text encoders."""

from collections.abc import Callable, Sequence
from typing import Any

import safetensors.torch
import torch
from cachetools import LRUCache
from torch.nn.utils.rnn import pad_sequence

from paceline.diffusion.lockstep import Lockstep

type Encoded = tuple[torch.Tensor | None, ...]

_CAPACITY_BYTES = 256 << 20
_PLAIN = (str, int, float, torch.device, torch.dtype, type(None))


class Prompts:
    def __init__(self, lockstep: Lockstep, place: torch.device) -> None:
        self._lockstep, self._place = lockstep, place
        self._cache: LRUCache[object, Encoded] = LRUCache(_CAPACITY_BYTES, _size)
        self.tenants: Sequence[str] = []  # of the batch that is being painted
        self.texts: list[list[str]] = []  # its prompts, and any negative ones
        self.encoded = 0

    def serve(self, pipeline: Any) -> None:
        if not (own := getattr(pipeline, "encode_prompt", None)):
            return
        join = _padded if type(pipeline).__name__.startswith("QwenImage") else _stacked

        def encode_prompt(*args: Any, **kwargs: Any) -> Any:
            if self._lockstep.rank:
                return _unpack(self._lockstep.meet(), self._place)
            whole = self._by_rows(own, join, args, kwargs)
            if whole is None:
                self.encoded += len(self.tenants)
                whole = own(*args, **kwargs)
            if self._lockstep.links:
                self._lockstep.meet(_pack(whole))
            return whole

        pipeline.encode_prompt = encode_prompt

    def _by_rows(
        self,
        encode: Callable[..., Any],
        join: Callable[[list[Encoded]], Encoded | None],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Encoded | None:
        """None if the pipeline's arguments or results can't be taken apart by prompt."""
        given, rows = dict[Any, Any](enumerate(args)) | kwargs, []
        by_row = {name for name, it in given.items() if isinstance(it, list) and it in self.texts}
        others = [it for name, it in given.items() if name not in by_row]
        if not all(map(self._is_for_all, others)) or (len(self.tenants) > 1 and not by_row):
            return None
        for row, tenant in enumerate(self.tenants):
            own = given | {name: given[name][row] for name in by_row}
            key = tenant, encode.__qualname__, repr(own)
            if (encoded := self._cache.get(key)) is None:
                encoded = encode(*[own.pop(it) for it in range(len(args))], **own)
                self.encoded += 1
                if not _is_encoded(encoded):
                    return encoded if len(self.tenants) == 1 else None
                if _size(encoded) <= _CAPACITY_BYTES:
                    self._cache[key] = encoded
            rows.append(encoded)
        return join(rows)

    def _is_for_all(self, value: object) -> bool:
        """A list as long as the batch may be one that the pipeline has made of its prompts."""
        if isinstance(value, list):
            return all(isinstance(it, str) for it in value) and len(value) != len(self.tenants)
        return isinstance(value, _PLAIN)


def _is_encoded(result: object) -> bool:
    return isinstance(result, tuple) and all(isinstance(it, torch.Tensor | None) for it in result)


def _size(encoded: Encoded) -> int:
    return sum(it.untyped_storage().nbytes() for it in encoded if it is not None)


def _stacked(rows: list[Encoded]) -> Encoded | None:
    """As copies, since a pipeline may write to them."""
    joined: list[torch.Tensor | None] = []
    for parts in zip(*rows, strict=True):
        tensors = [it for it in parts if it is not None]
        if not tensors:
            joined.append(None)
        elif len(tensors) < len(rows) or len({it.shape for it in tensors}) > 1:
            return None
        elif len(tensors[0]) == 1 or len(rows) == 1:
            joined.append(torch.cat(tensors))
        elif not any(it.any() for it in tensors):  # Flux's positions, which have no batch
            joined.append(tensors[0].clone())
        else:
            return None
    return tuple(joined)


def _padded(rows: list[Encoded]) -> Encoded:
    """Qwen-Image's have their prompts' lengths, and a mask if those differ."""
    texts = [text[0] for text, _ in rows if text is not None]
    ones = [it.new_ones(len(it), dtype=torch.long) for it in texts]
    mask = pad_sequence(ones, batch_first=True)
    return pad_sequence(texts, batch_first=True), None if mask.all() else mask


def _pack(encoded: Encoded) -> bytes:
    return safetensors.torch.save(
        {
            str(index): torch.empty(0) if it is None else it.contiguous().clone()
            for index, it in enumerate(encoded)
        }
    )


def _unpack(packed: bytes, place: torch.device) -> Encoded:
    tensors = safetensors.torch.load(packed)
    ordered = [tensors[str(index)] for index in range(len(tensors))]
    return tuple(None if it.shape == (0,) else it.to(place) for it in ordered)
