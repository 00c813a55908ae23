"""Which part of a model each rank holds."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from paceline.errors import StartupError
from paceline.models.architecture import Architecture
from paceline.settings import Shape

_COLUMNS = 64  # kernels work in multiples of this


@dataclass(frozen=True)
class Shard:
    layers: range
    heads: range
    kv_heads: range
    intermediate: range
    expert_intermediate: range
    vocabulary: range


_LIMITS = {
    "num_attention_heads": ("tensor", 1, "attention heads"),
    "intermediate_size": ("tensor", 1, "MLP units"),
    "vocab_size": ("tensor", _COLUMNS, f"runs of {_COLUMNS} tokens"),
    "num_hidden_layers": ("pipeline", 1, "layers"),
}


def require_divisible(config: dict[str, Any], shape: Shape) -> None:
    """It takes config.json as it is, so that the gateway can ask before any weights are fetched."""
    for field, (kind, unit, things) in _LIMITS.items():
        size, count = shape.tp if kind == "tensor" else shape.pp, config.get(field)
        if isinstance(count, int) and size > (most := max(1, -(-count // unit))):
            raise StartupError(
                f"a {kind}-parallel size of {size} is too large: the model has {most} {things}"
            )


def shards(model: Architecture, shape: Shape) -> list[Shard]:
    """By rank. Rank 0 is in the last stage, so that it has the logits to sample from."""
    in_expert = model.experts.intermediate if model.experts else model.intermediate
    sizes = model.heads, min(model.intermediate, in_expert), model.vocabulary, len(model.windows)
    require_divisible(dict(zip(_LIMITS, sizes, strict=True)), shape)
    intermediate, of_experts = (
        split(size, shape.tp, _COLUMNS if size >= 8 * _COLUMNS * shape.tp else 1)
        for size in (model.intermediate, in_expert)
    )
    vocabulary = split(model.vocabulary, shape.tp, _COLUMNS)
    return [
        Shard(layers, *heads, intermediate[index], of_experts[index], vocabulary[index])
        for layers in reversed(_stages(model, shape.pp))
        for index, heads in enumerate(_heads(model, shape.tp))
    ]


def split(size: int, parts: int, unit: int = 1) -> list[range]:
    units = -(-size // unit)
    ends = [min(size, units * index // parts * unit) for index in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(ends)]


def _heads(model: Architecture, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. Ranks that share a KV head divide its queries."""
    group = model.heads // model.kv_heads
    if ranks <= model.kv_heads:
        return [
            (range(it.start * group, it.stop * group), it) for it in split(model.kv_heads, ranks)
        ]
    return [
        (range(head * group + own.start, head * group + own.stop), range(head, head + 1))
        for head, sharers in enumerate(split(ranks, model.kv_heads))
        for own in split(group, len(sharers))
    ]


def _stages(model: Architecture, count: int) -> list[range]:
    """The last stage also computes logits, so it gets fewer layers."""
    layers = len(model.windows)
    inner = (
        model.experts.count * model.experts.intermediate if model.experts else model.intermediate
    )
    layer = 2 * (model.heads + model.kv_heads) * model.head_size + 3 * inner
    # A stream's token needs logits and a prompt's doesn't, so count them at half their cost.
    share = (layers + model.vocabulary / layer / 2) / count
    last = max(1, min(round(layers - share * (count - 1)), layers - count + 1))
    return [*(split(layers - last, count - 1) if count > 1 else []), range(layers - last, layers)]
