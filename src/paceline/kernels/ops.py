"""The operations that models call. Each back end provides all of them.

A model is a function from a `Batch` to logits, written in these operations. It must treat the
values between them as opaque, because a back end may record the calls once and replay them.

Under tensor parallelism each rank of a stage makes the same calls on its own share of the weights.
`embed`, `add_linear`, `add_mixture` and `joined_linear` are where the ranks meet.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.expert_routing import ExpertRouting
from paceline.memory import SharedMemory

type Activations = Any  # [rows, width], in the back end's own form
type Matrix = Any  # a linear layer's weights, in the back end's own form
type Activation = Literal["silu", "gelu_tanh", "gelu", "quick_gelu"]
type Int32s = NDArray[np.int32]


class Rows(Protocol):
    """A weight of shape [outputs, inputs] that can be read a few rows at a time."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, rows: slice, /) -> torch.Tensor: ...


class Coding(NamedTuple):
    kind: Literal["int4", "int8", "fp8"]  # the last is E4M3
    groups: torch.Tensor  # each input's
    input_bits: int = 16  # to which integers' inputs may be rounded. For 8, a group is 64 at most


class Codes(NamedTuple):
    """A weight is `(value - zero) * scale`, with the zero and scale of its row and group."""

    values: torch.Tensor  # [rows, inputs], a byte each
    scales: torch.Tensor  # [rows, groups]
    zeros: torch.Tensor


@runtime_checkable
class QuantizedRows(Rows, Protocol):
    """Indexing gives the weights that its codes stand for. A back end may keep the codes."""

    @property
    def coding(self) -> Coding: ...

    def codes(self, rows: slice, /) -> Codes: ...


class Delta(NamedTuple):
    """An adapter adds `x @ down.T @ up.T` to a matrix's sums."""

    matrix: Matrix
    down: Sequence[Rows]  # each is some parts, end to end
    up: Sequence[Rows]  # as the matrix's own were given


@dataclass(frozen=True)
class Batch:
    """One step's tokens, flat. A span is the consecutive rows of one sequence."""

    tokens: Int32s  # [rows]. Below 0, `~token` is a row of `embeddings`
    positions: Int32s  # [rows]
    span_starts: Int32s  # [spans + 1]: each span's first row, then the number of rows
    block_tables: Int32s  # [layer groups, entries]: every span's blocks, end to end
    table_starts: Int32s  # [spans]: each span's first entry
    output_rows: Int32s  # the rows whose logits are wanted
    carried: torch.Tensor | None = None  # [rows, hidden]: from the stage before
    embeddings: torch.Tensor | None = None  # of images' tokens
    turns: Int32s | None = None  # [rows * 3]: rotary positions by section, if not `positions`
    ends: Int32s | None = None  # [rows]: the first position that each does not see, if not the next
    adapters: Int32s | None = None  # [rows]: the slot of each one's, or 0
    fed: Int32s | None = None  # [rows]: the last queued draw that gives each one's token
    types: Int32s | None = None  # [rows]: 1 in the second text of a pair


@dataclass(frozen=True)
class Draws:
    """How to pick one token from each of some rows of logits."""

    rows: Int32s
    # [len(rows), 5]: temperature, min_p, top_k (0 for all), top_p, and a number in [0, 1).
    settings: NDArray[np.float32]
    # By row: a bit for each token that may be picked, from the lowest. It may stop short.
    masks: Sequence[bytes | None] = ()


@dataclass(frozen=True)
class WeightSpace:
    """Where matrices go, from `start` on. If `filled`, the same calls have put them there."""

    memory: SharedMemory
    start: int = 0
    filled: bool = False


@dataclass(frozen=True)
class KVCache:
    """Blocks of `block_tokens` positions, `block_stride` bytes apart.

    A block is [layer of its group][KV head][keys, values]. The order of the numbers inside each of
    those pieces is the back end's own.
    """

    memory: torch.Tensor  # bytes
    blocks: int
    block_stride: int
    block_tokens: int


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True)
class Attention:
    """One layer's attention: what it computes and where its keys and values live."""

    heads: int
    kv_heads: int
    head_size: int  # of queries and keys
    value_size: int
    scale: float
    window: int | None  # positions seen, the token's own included
    rotary: torch.Tensor  # [positions, cosines or sines, pairs]: the two halves of a head's end
    query_norm: Norm | None
    key_norm: Norm | None
    cache: KVCache
    group: int  # its row of the block tables
    slot: int  # its place among the layers of a block
    cap: float | None = None  # scaled scores become `cap * tanh(score / cap)`
    sections: tuple[int, int] = (0, 0)  # the pairs at which a row's second and third `turns` begin

    @classmethod
    def unturned(
        cls, heads: int, kv_heads: int, size: int, scale: float, context: int, cache: KVCache
    ) -> Self:
        """With no rotary positions, norms or window, and first in its cache."""
        rotary = torch.empty(context, 2, 0)
        return cls(heads, kv_heads, size, size, scale, None, rotary, None, None, cache, 0, 0)


@dataclass(frozen=True)
class LatentAttention:
    """All heads attend to one small vector a token, which is key and value at once.

    What would expand it to each head's key and value is applied to the queries and results instead.
    """

    attention: Attention  # of one KV head: the latent vector, and in keys the turning part after it
    norm: Norm  # of the latent vector
    plain_size: int  # of a query head, before its turning part
    into_latent: Matrix  # these two are from `head_matrix`
    out_of_latent: Matrix


@dataclass(frozen=True)
class Mixture:
    """Gated MLPs of one shape and with no biases, of which each row takes a few."""

    router: Matrix
    preferences: torch.Tensor  # added to the affinities for choosing, but not for weighing
    routing: ExpertRouting
    gate_ups: Sequence[Matrix]
    downs: Sequence[Matrix]
    activation: Activation


type Forward = Callable[[Batch], torch.Tensor]
type Function = Callable[[torch.Tensor, Batch | None], torch.Tensor]


class Ops(Protocol):
    """Sums and the residual stream are fp32. Weights and the KV cache are `dtype`."""

    dtype: torch.dtype
    version: str  # changes whenever the order of the numbers in a KV block may change
    rounding: str  # changes whenever their last bits may

    def use_threads(self, count: int) -> None:
        """For any thread: how many of the host's cores later runs may take."""

    def progress(self) -> int:
        """For any thread: a number that keeps changing while a run is getting anywhere."""

    def cache_memory(self, size: int) -> torch.Tensor:
        """For a `KVCache` that no other process reads."""

    def matrix(self, parts: Sequence[Rows], bias: torch.Tensor | None = None) -> Matrix:
        """Load one linear layer whose outputs are those of `parts`, side by side."""

    def gated_matrix(self, gate: Rows, up: Rows, bias: torch.Tensor | None = None) -> Matrix:
        """Load the weights of `gated_linear`. The bias is the gate's, then the other's."""

    def head_matrix(self, heads: Sequence[torch.Tensor]) -> Matrix:
        """Load a linear layer for each head."""

    def adaptable(self, matrix: Matrix) -> Matrix:
        """The same, but each row's adapter may change it."""

    def set_adapter(self, slot: int, deltas: Sequence[Delta]) -> None:
        """Between runs: replace all that is in a slot above 0."""

    def capture(self, model: Callable[[Batch], Activations]) -> Forward:
        """Make `model` runnable. Its fp32 result is only valid until the next run."""

    def function(
        self, operation: Callable[[Activations, Batch], Activations], width: int, feeds_linear: bool
    ) -> Function:
        """For a model that is written in PyTorch: some operations, from a tensor to a new one.

        It takes no more rows than a step has. Only attention needs the batch.
        """

    def join(self, x: torch.Tensor, first: int, width: int) -> torch.Tensor:
        """For such a model: every rank's columns, side by side. Ours begin at `first`."""

    def embed(self, table: Matrix, batch: Batch, first: int = 0, scale: float = 1) -> Activations:
        """This rank's `table` begins at the token `first`."""

    def carried(self, batch: Batch, width: int) -> Activations:
        """What the stage before has handed over."""

    def rms_norm(self, x: Activations, norm: Norm) -> Activations:
        """The result can only feed a linear layer."""

    def layer_norm(
        self, x: Activations, norm: Norm, bias: torch.Tensor
    ) -> tuple[Activations, Activations]:
        """It may overwrite `x`. The result comes twice: to add to, and to feed linear layers."""

    def linear(self, x: Activations, matrix: Matrix) -> Activations:
        """`x @ matrix.T`."""

    def activated_linear(
        self, x: Activations, matrix: Matrix, activation: Activation
    ) -> Activations:
        """`activation(x @ matrix.T)`. The result can only feed a linear layer."""

    def add_linear(
        self, total: Activations, x: Activations, matrix: Matrix, norm: Norm | None = None
    ) -> Activations:
        """`total`, which it may overwrite, plus the sum of every rank's `linear`, under `norm`."""

    def add_mixture(self, total: Activations, x: Activations, mixture: Mixture) -> Activations:
        """As `add_linear`. Each rank has a share of every expert."""

    def joined_linear(
        self, x: Activations, matrix: Matrix, first: int, width: int, cap: float | None = None
    ) -> Activations:
        """Every rank's `linear`, side by side. Ours begins at `first`, a multiple of 64.

        Each result becomes `cap * tanh(result / cap)`.
        """

    def gated_linear(
        self, x: Activations, matrix: Matrix, activation: Activation = "silu"
    ) -> Activations:
        """`activation(x @ gate.T) * (x @ up.T)`. The result can only feed a linear layer."""

    def attention(self, qkv: Activations, layer: Attention, batch: Batch) -> Activations:
        """Norm, rotate, write to the cache, and attend. The result can only feed a linear layer."""

    def latent_attention(
        self, queries: Activations, latents: Activations, layer: LatentAttention, batch: Batch
    ) -> Activations:
        """As `attention`, from each row's query heads and its one key. It may overwrite those."""

    def output_rows(self, x: Activations, batch: Batch) -> Activations:
        """Keep the rows whose logits are wanted."""

    def sample(self, logits: torch.Tensor, draws: Draws) -> list[int]:
        """Pick tokens from fp32 logits, which it may overwrite: -1 for a row with no distribution.

        The filters apply in the order min_p, top_k, top_p, and keep ties. The number then
        picks from what is left, cumulated in the order of the vocabulary.
        """


@runtime_checkable
class QueuedOps(Protocol):
    """A back end whose runs return before they are done, and are done in order."""

    def wait(self) -> None:
        """For all that is queued."""

    def queue_sample(self, logits: torch.Tensor, draws: Draws) -> Callable[[], list[int]]:
        """As `sample`. The next batch may be `fed` with its tokens before they are read."""
