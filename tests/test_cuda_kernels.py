"""Each Triton kernel against the PyTorch reference, at sizes that the interpreter can bear."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from gpus import DEVICE, needs_gpu
from test_kernels import TOLERANCE, RandomCodes, batch_of, mixture_model

from paceline.expert_routing import ExpertRouting
from paceline.kernels.ops import Attention, Delta, Draws, KVCache, Norm
from paceline.kernels.reference import ACTIVATIONS, ReferenceOps
from paceline.kv.keys import BLOCK_TOKENS, blocks_for

ROWS = 200


@pytest.fixture(params=["float32", "float16", pytest.param("bfloat16", marks=needs_gpu)])
def both(request):
    from paceline.kernels.cuda.ops import CudaOps

    torch.manual_seed(0)
    dtype = getattr(torch, request.param)
    return CudaOps(dtype, DEVICE, ROWS, streams=4), ReferenceOps(dtype)


def assert_same(both, build, batches):
    fast, reference = (ops.capture(build(ops)) for ops in both)
    tolerance = 2 * TOLERANCE[both[0].dtype]  # activations are rounded too
    for batch in batches:
        ours = fast(batch).cpu()
        torch.testing.assert_close(ours, reference(batch), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_norms_and_mlps(both, activation):
    table, norm = torch.randn(ROWS, 40), Norm(torch.rand(40) + 0.5, 1e-5)
    (gate, up), down, bias = (
        torch.randn(2, 1100, 40) / 7,
        torch.randn(40, 1100) / 40,
        torch.randn(2200),
    )

    def build(ops):
        embeddings, gated = ops.matrix([table]), ops.gated_matrix(gate, up, bias)
        plain, back = ops.matrix([up]), ops.matrix([down])

        def model(batch):
            x, normed = ops.layer_norm(ops.embed(embeddings, batch), norm, norm.weight - 1)
            x = ops.add_linear(x, ops.activated_linear(normed, plain, activation), back, norm)
            x = ops.add_linear(x, ops.gated_linear(ops.rms_norm(x, norm), gated, activation), back)
            return ops.joined_linear(
                ops.rms_norm(ops.output_rows(x, batch), norm), plain, 0, 1100, 3
            )

        return model

    assert_same(both, build, [batch_of([range(n)], outputs=range(n)[::-2]) for n in (3, 1, 5)])


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "plain"])
@pytest.mark.parametrize(("inputs", "group"), [(256, 128), (200, 32)])
def test_quantized_layers_with_adapters(both, kind, inputs, group):
    groups = torch.arange(inputs) // group
    if kind != "fp8" and inputs == 200:
        groups = groups[torch.randperm(inputs)]
    table, norm = torch.randn(ROWS, inputs), Norm(torch.ones(inputs), 1e-5)
    weight = torch.randn(70, inputs) / 16 if kind == "plain" else RandomCodes(kind, 70, groups)
    factors = [(torch.randn(rank, inputs) / inputs, torch.randn(70, rank)) for rank in (1, 67)]

    def build(ops):
        embeddings, matrix = ops.matrix([table]), ops.adaptable(ops.matrix([weight]))
        for slot, (down, up) in zip((1, 3), factors, strict=True):
            ops.set_adapter(slot, [Delta(matrix, [down], [up])])
        return lambda batch: ops.linear(ops.rms_norm(ops.embed(embeddings, batch), norm), matrix)

    batches = [batch_of([range(rows)]) for rows in (1, 40)]
    adapted = [replace(it, adapters=(it.tokens // 3 + 1) % 4) for it in batches]
    assert_same(both, build, batches + adapted)


@pytest.mark.parametrize(("experts", "chosen", "rows"), [(1, 1, 40), (3, 2, 30), (16, 4, 3)])
def test_a_mixture_of_experts(both, experts, chosen, rows):
    table, norm = torch.randn(ROWS, 32).sign(), Norm(torch.ones(32), 0)
    router = torch.zeros(experts, 32)
    router[:, 0] = torch.randperm(experts) / 8 - experts / 16
    gates, ups = torch.randn(2, experts, 21, 32) / 6
    downs, routing = list(torch.randn(experts, 32, 21) / 5), ExpertRouting(chosen, chosen == 2)
    downs[0] = RandomCodes("int4", 32, torch.zeros(21, dtype=torch.int64))  # of another form

    build = partial(mixture_model, table, norm, router, routing, gates, ups, downs)
    assert_same(both, build, [batch_of([range(rows)])])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "value_size", "pairs", "window", "cap"),
    [(6, 2, 64, 64, 32, None, None), (20, 1, 80, 64, 8, 33, 2.0), (2, 2, 6, 6, 3, 1, None)],
)
def test_paged_attention(both, heads, kv_heads, size, value_size, pairs, window, cap):
    table = torch.randn(ROWS, (heads + kv_heads) * size + kv_heads * value_size)
    angles = torch.randn(300, pairs)
    rotary = torch.stack([angles.cos(), angles.sin()], 1)
    norms = [Norm(torch.rand(size) + 0.5, 1e-6) if window else None for _ in range(2)]
    stride, blocks = 2 * kv_heads * BLOCK_TOKENS * (size + value_size) * both[0].dtype.itemsize, 21

    def build(ops):
        cache = KVCache(ops.cache_memory((blocks + 1) * stride), blocks, stride, BLOCK_TOKENS)
        cache.memory.fill_(0xFF)  # NaN, which nothing may read
        sizes = heads, kv_heads, size, value_size, size**-0.5
        layer = Attention(*sizes, window, rotary, *norms, cache, 0, 1, cap, (1, 2))
        qkv = ops.matrix([table])
        return lambda batch: ops.attention(ops.embed(qkv, batch), layer, batch)

    scattered = torch.randperm(blocks).view(3, -1).tolist()
    batches, lengths = [], [0, 0, 0]
    for counts in [(1, 2, 133), (1, 1, 1), (18, 1, 2), (1, 2, 1)]:
        spans = [range(at, at + count) for at, count in zip(lengths, counts, strict=True)]
        lengths = [span.stop for span in spans]
        tables = [own[: blocks_for(n)] for own, n in zip(scattered, lengths, strict=True)]
        batches.append(batch_of(spans, tables))
    last = batches[-1]  # as for an image
    turns = (last.positions[:, None] + np.arange(3, dtype=np.int32)).ravel()
    batches[-1] = replace(last, turns=turns, ends=np.repeat(np.int32(lengths), (1, 2, 1)))
    assert_same(both, build, batches)


@pytest.mark.parametrize("both", ["float32"], indirect=True)
@pytest.mark.parametrize("vocabulary", [1, 37, 5000])
def test_sampling(both, vocabulary):
    random = np.random.default_rng(0)
    logits = torch.randn(60, vocabulary) * torch.rand(60, 1) * 6
    logits[::3] = logits[::3].round()  # ties
    logits[::5, 1::2] = -torch.inf
    logits[7, 0], logits[8], logits[9, 0] = torch.nan, -torch.inf, torch.inf
    choices = [0, 0.1, 0.8, 1, 5], [0, 0, 0.05, 1], [0, 0, 1, 20, 9999], [1, 1, 0.947, 0.31, 0]
    settings = [[*map(random.choice, choices), random.random()] for _ in logits]
    masks = [random.bytes(random.integers(1, 700)) if row % 4 == 2 else None for row in range(60)]
    draws = Draws(np.arange(60, dtype=np.int32)[::-1].copy(), np.array(settings, np.float32), masks)
    fast, reference = (ops.sample(logits.clone(), draws) for ops in both)
    assert fast == reference
