"""Learns a definition's shape by running it, and checks that it is right in chunks and stages."""

from dataclasses import replace

import numpy as np
import torch

from paceline.errors import StartupError
from paceline.kernels.ops import Batch
from paceline.kernels.reference import attend_plainly
from paceline.models.architecture import Architecture
from paceline.models.foreign.definition import AttentionCall, Definition

_TRIAL_TOKENS, _FIRST_CHUNK = 12, 8
# Of the logits' spread.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
_SAME_SUMS = 0.02  # of that tolerance, where nothing is rounded in another way


def survey(definition: Definition, stages: int) -> tuple[Architecture, list[AttentionCall]]:
    """Its sizes, and each layer's call. Afterwards the definition uses our attention."""
    table = definition.module.get_input_embeddings().weight
    tokens = torch.randint(len(table), [_TRIAL_TOKENS], generator=torch.Generator().manual_seed(0))
    expected, numbered = (
        definition.module(tokens[None], use_cache=False, **it).logits[0].float()
        for it in ({}, {"position_ids": torch.arange(_TRIAL_TOKENS)[None]})
    )
    tolerance = _TOLERANCE[table.dtype]
    _require_close(numbered, expected, tolerance * _SAME_SUMS, "it does not count positions from 0")
    definition.use_our_attention()
    _require_close(
        _in_order(definition, tokens, torch.arange(_TRIAL_TOKENS).flip(0)).flip(0),
        _in_order(definition, tokens, torch.arange(_TRIAL_TOKENS)),
        tolerance * _SAME_SUMS,
        "a token's result depends on its place in the batch",
    )

    calls: dict[int, list[AttentionCall]] = {}

    def attend(layer: int, call: AttentionCall) -> torch.Tensor:
        calls.setdefault(layer, []).append(call)
        return _attend_to_all(calls[layer])

    count = len(definition.layers)
    cuts = [range(count)] if stages == 1 else [range(it, it + 1) for it in range(count)]
    for chunk in (range(_FIRST_CHUNK), range(_FIRST_CHUNK, _TRIAL_TOKENS)):
        batch, widths = _batch(tokens, torch.tensor(chunk)), []
        for own in cuts:
            batch = replace(batch, carried=(result := definition.run(batch, own, attend)))
            widths.append(result.shape[1])
    if [len(calls.get(layer, ())) for layer in range(count)] != [2] * count:
        raise StartupError("its layers don't each attend once")
    cause = "it gives other results when a text is computed in parts"
    _require_close(result, expected[_FIRST_CHUNK:], tolerance, cause)

    firsts = [calls[layer][0] for layer in range(count)]
    shapes = {(*it.queries.shape[1:], *it.keys.shape[1:], it.values.shape[2]) for it in firsts}
    (heads, size, kv_heads, _, value_size), *others = shapes
    if others or value_size != size or size % 2:
        raise StartupError("its heads are not all of one even size")
    architecture = Architecture(
        vocabulary=expected.shape[1],
        hidden=widths[0],
        intermediate=4 * heads * size,  # only to balance stages by
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        norm_epsilon=0,
        tied_embeddings=False,
        windows=tuple(call.window for call in firsts),
    )
    return architecture, firsts


def _require_close(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float, cause: str) -> None:
    if not (ours - theirs).std(1).median() / theirs.std(1).mean() < tolerance:
        raise StartupError(cause)


def _in_order(definition: Definition, tokens: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """The logits of a batch whose rows are these positions."""

    def attend(layer: int, call: AttentionCall) -> torch.Tensor:
        queries, keys, values = (
            it[order.argsort()] for it in (call.queries, call.keys, call.values)
        )
        ordered = call._replace(queries=queries, keys=keys, values=values)
        return _attend_to_all([ordered])[order]

    return definition.run(_batch(tokens, order), range(len(definition.layers)), attend)


def _batch(tokens: torch.Tensor, positions: torch.Tensor) -> Batch:
    own, unused = tokens[positions].int().numpy(), np.zeros(0, np.int32)
    rows = np.arange(len(own), dtype=np.int32)
    return Batch(own, positions.int().numpy(), unused, unused, unused, rows)


def _attend_to_all(calls: list[AttentionCall]) -> torch.Tensor:
    """The last call's result, with the earlier ones as its cache."""
    call = calls[-1]
    keys, values = torch.cat([it.keys for it in calls]), torch.cat([it.values for it in calls])
    distance = torch.arange(len(keys))[-len(call.keys) :, None] - torch.arange(len(keys))
    sees = (distance >= 0) & (distance < (call.window or len(keys)))
    y = attend_plainly(call.queries, keys, values, sees, call.scale, call.cap)
    return y.to(call.queries.dtype)
