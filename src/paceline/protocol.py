"""The typed messages between processes, and how they are framed."""

import struct
from typing import Literal

import msgspec

from paceline.settings import (
    DiskOptions,
    EngineOptions,
    Network,
    Role,
)

FRAME_HEADER = struct.Struct("<I")  # the length of the MessagePack that follows

type Finish = Literal["stop", "length"]
type Mode = Literal["generate", "edit", "inpaint"]  # from text, an image, or that and a mask
type Name = tuple[int, bytes]  # of a full block: its layer group and its key
type Place = tuple[int, int]  # in a pool: a block, and the generation of its content
type Span = tuple[int, int]  # a start and a stop

MAX_CHUNK = 576  # the most prompt tokens in a step, on a CPU
MAX_ADAPTERS = 1024
MAX_ADAPTER_RANK = 512
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
HEARTBEAT_SECONDS = 0.5
DISK = "disk"  # as the source of a pull


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Address(msgspec.Struct, frozen=True, array_like=True):
    host: str
    port: int | None
    unix: str | None


class Part(msgspec.Struct, frozen=True, array_like=True):
    """What one rank holds of every block."""

    slots: tuple[Span, ...]  # by layer group: which of its layers
    heads: Span  # of keys and values
    head_bytes: int  # that one head of one layer takes


class Holding(msgspec.Struct, frozen=True, array_like=True):
    address: Address
    part: Part


class Peer(msgspec.Struct, frozen=True, array_like=True):
    """A replica that blocks can be pulled from."""

    name: str
    holdings: tuple[Holding, ...]  # that make up whole blocks. The first knows their places


class ThinkingLimit(msgspec.Struct, frozen=True):
    tokens: int
    opener: bytes  # empty if the prompt has opened the block
    closer: bytes
    closing_tokens: tuple[int, ...]


class Reading(msgspec.Struct, frozen=True):
    """For a model that makes one vector of a text, and no tokens."""

    every_row: bool  # is pooled, and not just the last. No cache hit can give those
    is_mutual: bool  # all tokens see each other, so the text takes one step and is not cached
    second_text: int | None = None  # of a pair: the position at which it begins


class Pixels(msgspec.Struct, frozen=True, array_like=True):
    mode: str  # as Pillow names it
    size: tuple[int, int]
    data: bytes


class Painting(msgspec.Struct, frozen=True):
    """For a model that makes a picture of a text."""

    mode: Mode
    settings: dict[str, int | float]  # by the pipeline's own names. A batch has the same
    texts: dict[str, str]  # the prompt, and any negative one
    sources: dict[str, Pixels] = {}  # the image to edit, and its mask


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    seed: int = 0
    is_seeded: bool = False  # by its client, who may ask again
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report
    prompt_logprobs: int | None = None
    grammar: str | None = None  # llguidance's, for the whole output
    thinking_limit: ThinkingLimit | None = None
    reading: Reading | None = None
    painting: Painting | None = None

    @property
    def remembers_output(self) -> bool:
        """Its next token depends on where in its text the output began."""
        return bool(self.grammar or self.presence_penalty or self.frequency_penalty)


class Embeddings(msgspec.Struct, frozen=True, array_like=True):
    """What a vision tower makes of an image, or the last `rows` of that."""

    key: bytes
    rows: int = 0
    data: bytes = b""  # in the model's dtype

    def last(self, rows: int) -> Embeddings:
        return Embeddings(
            self.key, rows, self.data[len(self.data) * (self.rows - rows) // self.rows :]
        )


class Image(msgspec.Struct, frozen=True):
    """One image of a prompt."""

    key: bytes  # covers its content, and all that the root of a block's key does
    file: bytes
    is_small: bool  # it is shrunk before the model's own processor sees it
    runs: tuple[Span, ...]  # the positions of its tokens
    columns: int = 0  # if rotary positions follow the grid of those
    is_mutual: bool = False  # the tokens of a run all see each other

    def rows_from(self, position: int) -> int:
        return sum(max(0, stop - max(start, position)) for start, stop in self.runs)


# From the gateway.


class Lexicon(Message):
    """What grammars need to know about tokens."""

    tokenizer: str  # as in tokenizer.json
    end_tokens: list[int]


class Load(Message):
    folder: str
    options: EngineOptions
    network: Network
    disk: DiskOptions | None
    lexicon: Lexicon | None  # for rank 0


class Notice(Message):
    """From a rank that is starting, for all of its replica's ranks. The gateway passes it on."""

    key: str
    value: bytes


class Tensor(msgspec.Struct, frozen=True, array_like=True):
    dtype: str  # as safetensors names it
    shape: tuple[int, int]
    data: bytes


class Factors(msgspec.Struct, frozen=True, array_like=True):
    """They add `scale * up @ down` to a linear layer's weights."""

    down: Tensor
    up: Tensor
    scale: float


class SetAdapter(Message):
    """With no modules, it empties the slot."""

    slot: int
    modules: dict[str, Factors]


class Tune(Message):
    """For every rank, while it serves."""

    role: Role
    threads: int


class Fetch(Message):
    """Bring these blocks here and lease them to a request, which will be submitted later."""

    id: int
    names: list[Name]
    peer: Peer | None  # None: only lease those that are here


class Forget(Message):
    peer: Peer


class Submit(Message):
    """One attempt at one choice of a prompt. It starts when its fetches have ended."""

    id: int
    tokens: bytes  # int32s: the prompt, then any output so far
    prompt_length: int
    sampling: Sampling
    choice: int = 0
    root: bytes = b""  # of its block keys
    tenant: str = ""
    lease: bool = False  # keep its blocks afterwards, for another replica to pull
    alone: bool = False  # until its next token, put nothing else in its steps
    images: tuple[Image, ...] = ()
    embeddings: list[Embeddings] = []  # as many as the gateway has, and expects to be needed
    adapter: int = 0  # its slot


class Cancel(Message):
    """End an attempt, and its lease."""

    id: int


# From a replica.


class Heartbeat(Message):
    progress: int = 0  # a replica hangs if this stays the same on all of its ranks


class Trial(Message):
    """Until the next report or trial, the replica works on this attempt alone."""

    id: int | None


class Loading(Message):
    done_bytes: int
    total_bytes: int


class Failed(Message):
    reason: str


class Easel(msgspec.Struct, frozen=True):
    """What an image pipeline takes."""

    modes: dict[Mode, dict[str, int | float | str | None]]  # each one's arguments and defaults
    size_step: int  # that sides are multiples of
    longest_side: int | None
    ignores_guidance: bool
    denoiser_bytes: list[int] = []  # that each rank holds


class Facts(msgspec.Struct, frozen=True):
    identity: bytes  # covers all that decides the bytes of a KV block, but tokens and rounding
    fingerprint: bytes  # covers the kind of processor too
    dtype: str
    vocabulary: int = 0
    max_model_len: int = 0
    blocks: int = 0
    kv_cache_bytes: int = 0
    windows: list[int | None] = msgspec.field(default_factory=lambda: [None])  # by layer group
    device: str = "cpu"
    spill_bytes: int = 0
    shared_bytes: int = 0  # of the host's memory, with the replicas of its shape
    own_bytes: int = 0  # of the host's memory, once its caches are full
    chunk: int = MAX_CHUNK
    largest_chunk: int = MAX_CHUNK  # for tokens that see each other
    adaptable: dict[str, tuple[int, ...]] = {}  # the shapes of linear layers, by module
    max_adapter_rank: int = MAX_ADAPTER_RANK
    replays_output: bool = True  # so that it can go on with any request of another replica's
    reading: Reading | None = None
    vector_size: int = 0
    easel: Easel | None = None


class Ready(Message):
    facts: Facts
    holdings: tuple[Holding, ...]
    tokens_per_second: float


class Logprobs(msgspec.Struct, array_like=True):
    """Under the model's own distribution, before any penalty, temperature or filter."""

    chosen: float
    top: list[tuple[int, float]]


class Output(msgspec.Struct, array_like=True):
    id: int
    tokens: list[int]
    logprobs: list[Logprobs] = []
    prompt_logprobs: list[Logprobs] = []  # for each prompt token but the first
    cached_tokens: int = 0  # that were not computed for this attempt
    pulled_tokens: int = 0  # of those, from a peer or the disk
    disk_tokens: int = 0  # of those, from the disk
    finish: Finish | None = None
    error: str | None = None
    error_status: int = 500
    vector: bytes = b""  # in fp32
    steps: tuple[int, int] | None = None  # of denoising: those done, and all
    picture: Pixels | None = None


class Status(msgspec.Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    blocks_in_use: int = 0


class Pulled(msgspec.Struct, array_like=True):
    source: str  # a peer's name, or DISK
    size: int  # the bytes that arrived
    seconds: float
    complete: bool


class Report(Message):
    """What has happened since the last one."""

    outputs: list[Output]
    status: Status
    computed_tokens: int = 0
    preemptions: int = 0
    stored: list[Name] = []
    evicted: list[Name] = []
    pulls: list[Pulled] = []
    encoded: list[Embeddings] = []
    encoded_prompts: int = 0
    guessed_tokens: int = 0  # that were right


# Between a replica's ranks.


class Step(Message):
    arrays: dict[str, bytes]  # a batch's fields, as int32s
    touched_blocks: int
    embeddings: bytes = b""


class Move(msgspec.Struct, frozen=True, array_like=True):
    group: int
    source: int
    destination: int


class Copy(Message):
    """Copy your part of these blocks, and begin none after so many seconds."""

    id: int
    source: Peer
    moves: list[Move]
    seconds: float


class Copied(Message):
    """Nothing more will be written."""

    id: int
    whole: list[bool]


class Paint(Message):
    batch: list[Submit]


class Vote(Message):
    """A rank has come to a meeting. Rank 0's answer says whether all may go on."""

    objection: str | None = None
    gift: bytes = b""  # from rank 0


type ToReplica = Load | Notice | Tune | SetAdapter | Fetch | Submit | Cancel | Forget
type FromReplica = Heartbeat | Notice | Trial | Loading | Failed | Ready | Report
type ToFollower = Step | SetAdapter | Copy | Forget

_encoder = msgspec.msgpack.Encoder()
decode_from_replica = msgspec.msgpack.Decoder(FromReplica).decode


def frame(message: Message) -> bytes:
    body = _encoder.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
