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
_TOLERANCE = {
    torch.float32: 0.01,
    torch.float16: 0.05,
    torch.bfloat16: 0.2,
}  # of the logits' spread


def survey(definition: Definition, stages: int) -> tuple[Architecture, list[AttentionCall]]:
    """Its sizes, and each layer's call. Afterwards the definition uses our attention."""
    table = definition.module.get_input_embeddings().weight
    tokens = torch.randint(len(table), [_TRIAL_TOKENS], generator=torch.Generator().manual_seed(0))
    expected = definition.module(tokens[None], use_cache=False).logits[0].float()
    definition.use_our_attention()

    calls: dict[int, list[AttentionCall]] = {}

    def attend(layer: int, call: AttentionCall) -> torch.Tensor:
        calls.setdefault(layer, []).append(call)
        return _attend_to_all(calls[layer])

    count = len(definition.layers)
    cuts = [range(count)] if stages == 1 else [range(it, it + 1) for it in range(count)]
    for chunk in (range(_FIRST_CHUNK), range(_FIRST_CHUNK, _TRIAL_TOKENS)):
        batch, widths = _batch(tokens, chunk), []
        for own in cuts:
            batch = replace(batch, carried=(result := definition.run(batch, own, attend)))
            widths.append(result.shape[1])
    if [len(calls.get(layer, ())) for layer in range(count)] != [2] * count:
        raise StartupError("its layers don't each attend once")
    error = (result - expected[_FIRST_CHUNK:]).std(1).median() / expected.std(1).mean()
    if not error < _TOLERANCE[table.dtype]:
        raise StartupError("it gives other results when a text is computed in parts")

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


def _batch(tokens: torch.Tensor, chunk: range) -> Batch:
    positions, unused = np.array(chunk, np.int32), np.zeros(0, np.int32)
    own = tokens.int().numpy()[positions]
    return Batch(own, positions, unused, unused, unused, np.arange(len(chunk), dtype=np.int32))


def _attend_to_all(calls: list[AttentionCall]) -> torch.Tensor:
    """The last call's result, with the earlier ones as its cache."""
    call = calls[-1]
    keys, values = torch.cat([it.keys for it in calls]), torch.cat([it.values for it in calls])
    distance = torch.arange(len(keys))[-len(call.keys) :, None] - torch.arange(len(keys))
    sees = (distance >= 0) & (distance < (call.window or len(keys)))
    y = attend_plainly(call.queries, keys, values, sees, call.scale, call.cap)
    return y.to(call.queries.dtype)
