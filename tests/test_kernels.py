"""Each CPU kernel against the PyTorch reference. test_targets.py runs this for other processors."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from paceline.expert_routing import ExpertRouting
from paceline.kernels.cpu.linear import PLAIN, SLIM
from paceline.kernels.cpu.ops import CpuOps
from paceline.kernels.ops import (
    Attention,
    Batch,
    Codes,
    Coding,
    Delta,
    Draws,
    KVCache,
    Mixture,
    Norm,
    WeightSpace,
)
from paceline.kernels.reference import ACTIVATIONS, ReferenceOps
from paceline.kv.keys import BLOCK_TOKENS, blocks_for
from paceline.memory import SharedMemory, anonymous_file

ROWS = 700
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 3e-3, torch.float32: 1e-4}


@pytest.fixture(params=TOLERANCE, ids=str)
def both(request):
    torch.manual_seed(0)
    fast = CpuOps(
        request.param, 2, ROWS, WeightSpace(SharedMemory(anonymous_file("test"), 64 << 20))
    )
    yield fast, ReferenceOps(request.param)
    fast.close()


def batch_of(spans, tables=None, outputs=()):
    """`spans` are ranges of positions. A row's token is its number in the batch."""
    positions = [position for span in spans for position in span]
    tables = tables or [[0]] * len(spans)
    fields = [
        range(len(positions)),
        positions,
        np.cumsum([0, *map(len, spans)]),
        [[block for table in tables for block in table]],
        np.cumsum([0, *map(len, tables)])[:-1],
        outputs,
    ]
    return Batch(*(np.array(field, np.int32) for field in fields))


def assert_same(both, build, batches, least=0):
    """`build(ops)` returns a model."""
    fast, reference = (ops.capture(build(ops)) for ops in both)
    tolerance = max(least, TOLERANCE[both[0].dtype])
    for batch in batches:
        torch.testing.assert_close(fast(batch), reference(batch), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("inputs", "middle"), [(1, 1), (7, 33), (64, 64), (130, 191), (2311, 80)])
def test_embedding_norm_and_linear_layers(both, inputs, middle):
    table, norm = torch.randn(ROWS, inputs), Norm(torch.rand(inputs) + 0.5, 1e-5)
    gate, up = torch.randn(2, middle, inputs) / inputs**0.5
    down, bias = torch.randn(inputs, middle) / middle**0.5, torch.randn(2 * middle)

    def build(ops):
        embeddings, gated = ops.matrix([table]), ops.gated_matrix(gate, up, bias)
        first, second = ops.matrix([down]), ops.matrix([gate, up], bias)

        def model(batch):
            x = ops.embed(embeddings, batch)
            x = ops.add_linear(x, ops.gated_linear(ops.rms_norm(x, norm), gated), first)
            return ops.linear(ops.rms_norm(ops.output_rows(x, batch), norm), second)

        return model

    sizes = [*range(1, 8), 32, 401]
    assert_same(both, build, [batch_of([range(n)], outputs=range(n)[::-1]) for n in sizes])


class RandomCodes:
    def __init__(self, kind, outputs, groups, input_bits=16):
        self.shape, self.coding = (outputs, len(groups)), Coding(kind, groups, input_bits)
        self._levels, count = 16 if kind == "int4" else 256, int(groups.max()) + 1
        values = torch.randint(self._levels, self.shape, dtype=torch.uint8)
        values[values % 128 == 127] = 0  # FP8's NaN
        zeros = torch.randint(self._levels, (outputs, count), dtype=torch.int32) * (kind != "fp8")
        # Powers of 2, so that the reference holds the weights exactly.
        scales = 0.5 ** torch.randint(3, 6, (outputs, count)) / self._levels
        self._codes = Codes(values, scales, zeros)

    def codes(self, rows):
        return Codes(*(it[rows] for it in self._codes))

    def __getitem__(self, rows):
        (values, scales, zeros), (kind, groups, _) = self.codes(rows), self.coding
        values = values.view(torch.float8_e4m3fn) if kind == "fp8" else values
        return (values.float() - zeros[:, groups]) * scales[:, groups]


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize(("inputs", "group"), [(128, 128), (200, 32), (4352, 256)])
def test_quantized_layers_with_adapters(both, kind, inputs, group):
    groups = torch.arange(inputs) // group
    if kind != "fp8" and inputs == 200:
        groups = groups[torch.randperm(inputs)]
    table, norm = torch.randn(ROWS, inputs), Norm(torch.ones(inputs), 1e-5)
    weight = RandomCodes(kind, 70, groups)
    factors = [(torch.randn(rank, inputs) / inputs, torch.randn(70, rank)) for rank in (1, 67)]

    def build(ops):
        embeddings, matrix = ops.matrix([table]), ops.adaptable(ops.matrix([weight]))
        for slot, (down, up) in enumerate(factors, 1):
            ops.set_adapter(slot, [Delta(matrix, [down], [up])])
        return lambda batch: ops.linear(ops.rms_norm(ops.embed(embeddings, batch), norm), matrix)

    batches = [batch_of([range(rows)]) for rows in (*range(1, 8), 201)]
    adapted = [replace(it, adapters=(it.tokens // 4 + 1) % 4) for it in batches]
    assert_same(both, build, batches + adapted, least=2e-3)


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("inputs", [64, 200, 4352])
def test_inputs_of_8_bits_and_a_quantized_table(both, kind, inputs):
    groups = torch.arange(inputs) // 64
    table, weight = RandomCodes("int8", ROWS, groups, 8), RandomCodes(kind, 70, groups, 8)
    table._codes.zeros.fill_(128)
    norm = Norm(torch.full([inputs], inputs**-0.5), 1e-5)

    def build(ops):
        embeddings, matrix = ops.matrix([table]), ops.matrix([weight])
        return lambda batch: ops.linear(ops.rms_norm(ops.embed(embeddings, batch), norm), matrix)

    assert_same(both, build, [batch_of([range(it)]) for it in (*range(1, 8), 201)], least=4e-3)


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_the_largest_codes_and_inputs_do_not_overflow(both, kind):
    weight = RandomCodes(kind, 1, torch.zeros(64, dtype=torch.int64), 8)
    weight._codes.values.fill_(15 if kind == "int4" else 255)
    weight._codes.zeros.zero_()
    rows = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [1, 0]]).repeat(1, 32)
    fast = both[0]
    matrix = fast.matrix([weight])
    result = fast.function(lambda x, batch: fast.linear(x, matrix), 64, True)(rows, None)
    torch.testing.assert_close(result, rows @ weight[:].T, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("inputs", [8, 960, 2312])
@pytest.mark.parametrize("spread", [0, 3, 30])
def test_slim_weights_give_the_bits_of_plain_ones(inputs, spread):
    torch.manual_seed(spread)
    weight = (torch.randn(200, inputs) * 2 ** (spread * torch.randn(200, inputs))).bfloat16()
    weight[torch.rand(weight.shape) < 1e-3] = 0
    weight[7, 3], weight[150, 0], weight[64:128] = torch.inf, 1e-39, 0
    space = WeightSpace(SharedMemory(anonymous_file("test"), 64 << 20))
    ops = CpuOps(torch.bfloat16, 1, ROWS, space)
    slim, used = ops.matrix([weight]), ops._packer._used
    ops._packer._slims = False
    plain = ops.matrix([weight])
    assert (slim.form.coding, plain.form.coding) == (SLIM, PLAIN)
    assert used < 1.01 * (ops._packer._used - used) + 2048

    first, second = (
        ops.function(lambda x, batch, it=it: ops.linear(x, it), inputs, True)
        for it in (slim, plain)
    )
    for rows in (*range(1, 15), 200):
        x = torch.randn(rows, inputs)
        torch.testing.assert_close(first(x, None), second(x, None), rtol=0, atol=0, equal_nan=True)
    assert ops.capture(lambda batch: ops.embed(slim, batch))(batch_of([range(200)])).equal(
        weight.float()
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("width", [7, 384])
def test_layer_norm_and_an_mlp_with_no_gate(both, activation, width):
    table, norm = torch.randn(ROWS, width) + 3, Norm(torch.rand(width) + 0.5, 1e-12)
    up, down = torch.randn(50, width) / width**0.5, torch.randn(width, 50) / 10

    def build(ops):
        embeddings, first, second = (ops.matrix([it]) for it in (table, up, down))

        def model(batch):
            x, normed = ops.layer_norm(ops.embed(embeddings, batch), norm, norm.weight - 1)
            return ops.add_linear(x, ops.activated_linear(normed, first, activation), second)

        return model

    assert_same(both, build, [batch_of([range(rows)]) for rows in (1, 99)])


@pytest.mark.parametrize(("experts", "chosen"), [(1, 1), (3, 2), (64, 8)])
def test_a_mixture_of_experts(both, experts, chosen):
    # Signs survive rounding, and these routers' scores are far apart, so both choose alike.
    table, norm = torch.randn(ROWS, 33).sign(), Norm(torch.ones(33), 0)
    router = torch.zeros(experts, 33)
    router[:, 0] = torch.randperm(experts) / 8 - experts / 16
    gates, ups = torch.randn(2, experts, 21, 33) / 6
    downs, routing = torch.randn(experts, 33, 21) / 5, ExpertRouting(chosen, chosen == 2)

    build = partial(mixture_model, table, norm, router, routing, gates, ups, downs)
    assert_same(both, build, [batch_of([range(rows)]) for rows in (1, ROWS, 7)])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_takes_extreme_inputs(both, activation):
    gate = torch.tensor([-1e4, -100, -10, -1e-4, 0, 10, 100, 1e4])[:, None]

    def build(ops):
        table, out = ops.matrix([torch.ones(1, 1)]), ops.matrix([torch.eye(8)])
        gated, norm = ops.gated_matrix(gate, torch.ones(8, 1)), Norm(torch.ones(1), 0)
        return lambda batch: ops.linear(
            ops.gated_linear(ops.rms_norm(ops.embed(table, batch), norm), gated, activation), out
        )

    assert_same(both, build, [batch_of([range(1)])])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "normed"),
    [
        (15, 5, 64, None, 1),
        (4, 4, 128, 300, True),
        (7, 1, 80, 33, False),
        (2, 1, 256, None, True),
        (6, 3, 96, 1, False),
        (4, 2, 6, None, True),
    ],
)
def test_paged_attention(both, heads, kv_heads, size, window, normed):
    table, angles = torch.randn(ROWS, (heads + 2 * kv_heads) * size), torch.randn(1200, size // 2)
    rotary = torch.stack([angles.cos(), angles.sin()], 1)
    norms = [Norm(torch.rand(size) + 0.5, 1e-6) if normed else None for _ in range(2)]
    stride, blocks = 2 * kv_heads * 2 * BLOCK_TOKENS * size * both[0].dtype.itemsize, 120

    def build(ops):
        cache = KVCache(ops.cache_memory((blocks + 1) * stride), blocks, stride, BLOCK_TOKENS)
        cache.memory.fill_(0xFF)  # NaN, which nothing may read
        layer = Attention(
            heads, kv_heads, size, size, size**-0.5, window, rotary, *norms, cache, 0, 1
        )
        qkv, out = ops.matrix([table]), ops.matrix([torch.eye(heads * size)])
        return lambda batch: ops.linear(ops.attention(ops.embed(qkv, batch), layer, batch), out)

    scattered = torch.randperm(blocks).view(3, -1).tolist()
    batches, lengths = [], [0, 0, 0]
    for counts in [(1, 31, 600), (1, 1, 1), (255, 1, 423), (1, 224, 1), (3, 1, 1)]:
        spans = [range(at, at + count) for at, count in zip(lengths, counts, strict=True)]
        lengths = [span.stop for span in spans]
        tables = [own[: blocks_for(n)] for own, n in zip(scattered, lengths, strict=True)]
        batches.append(batch_of(spans, tables))
    assert_same(both, build, batches)


def sample_both(both, logits, settings):
    draws = Draws(np.arange(len(logits), dtype=np.int32), np.array(settings, np.float32))
    for ops in both:
        table = ops.matrix([torch.zeros_like(logits)])
        forward = ops.capture(lambda batch, ops=ops, table=table: ops.embed(table, batch))
        yield ops.sample(forward(batch_of([range(len(logits))])).copy_(logits), draws)


@pytest.mark.parametrize("vocabulary", [1, 37, 5000])
def test_sampling(both, vocabulary):
    random = np.random.default_rng(0)
    logits = torch.randn(600, vocabulary) * torch.rand(600, 1) * 6
    logits[::3] = logits[::3].round()  # ties
    logits[::5, 1::2] = -torch.inf
    choices = [0, 0.1, 0.8, 1, 5], [0, 0, 0.05, 1], [0, 0, 1, 20, 9999], [1, 1, 0.947, 0.31, 0]
    settings = [[*map(random.choice, choices), random.random()] for _ in logits]
    fast, reference = sample_both(both, logits, settings)
    assert sum(a != b for a, b in zip(fast, reference, strict=True)) <= 2  # on a rounding edge


def test_sampling_refuses_rows_that_are_no_distribution(both):
    logits = torch.tensor([[0, torch.nan], [-torch.inf, -torch.inf], [0, torch.inf], [0, 1]])
    for tokens in sample_both(both, logits, [[0, 0, 0, 1, 0.5]] * 4):
        assert tokens == [-1, -1, -1, 1]


def mixture_model(table, norm, router, routing, gates, ups, downs, ops):
    embeddings, gated = ops.matrix([table]), list(map(ops.gated_matrix, gates, ups, strict=True))
    outputs = [ops.matrix([down]) for down in downs]
    mixture = Mixture(
        ops.matrix([router]), torch.zeros(len(downs)), routing, gated, outputs, "silu"
    )

    def model(batch):
        x = ops.embed(embeddings, batch)
        return ops.add_mixture(x, ops.rms_norm(x, norm), mixture)

    return model
