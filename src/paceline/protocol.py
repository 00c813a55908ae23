"""The typed messages between the gateway and its replicas, and how they are framed."""

import struct
from typing import Literal, TypeAlias

import msgspec

FRAME_HEADER = struct.Struct("<I")  # the length of the MessagePack that follows

DType: TypeAlias = Literal["auto", "bfloat16", "float16", "float32"]
Finish: TypeAlias = Literal["stop", "length"]
Role: TypeAlias = Literal["both", "prefill", "decode"]
Transport: TypeAlias = Literal["auto", "tcp"]
Name: TypeAlias = tuple[int, bytes]  # of a full block: its layer group and its key
Address: TypeAlias = str | tuple[str, int]  # of a Unix socket, or a host and a port

HEARTBEAT_SECONDS = 0.5
DISK = "disk"  # as the source of a pull


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class EngineOptions(msgspec.Struct, frozen=True):
    dtype: DType = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 256
    kv_cache_bytes: int | None = None
    threads: int = 1
    role: Role = "both"
    replicas: int = 1  # on this host, all within `memory`
    memory: int | None = None  # what was available before any of them started


class SharingOptions(msgspec.Struct, frozen=True):
    secret: bytes  # that peers prove to each other
    transport: Transport = "auto"
    disk_folder: str | None = None
    disk_bytes: int = 0


class Peer(msgspec.Struct, frozen=True, array_like=True):
    """A replica that blocks can be pulled from."""

    name: str
    address: Address


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    seed: int = 0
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


# From the gateway.


class Load(Message):
    folder: str
    options: EngineOptions
    sharing: SharingOptions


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


class Cancel(Message):
    """End an attempt, and its lease."""

    id: int


# From a replica.


class Heartbeat(Message):
    pass


class Trial(Message):
    """Until the next report or trial, the replica works on this attempt alone."""

    id: int | None


class Loading(Message):
    done_bytes: int
    total_bytes: int


class Failed(Message):
    reason: str


class Facts(msgspec.Struct, frozen=True):
    """What is the same for all of a deployment's replicas."""

    fingerprint: bytes  # covers all that decides the bytes of a KV block, but its tokens
    vocabulary: int
    max_model_len: int
    dtype: str
    blocks: int
    kv_cache_bytes: int
    windows: list[int | None]  # by layer group


class Ready(Message):
    facts: Facts
    address: Address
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


ToReplica: TypeAlias = Load | Fetch | Submit | Cancel | Forget
FromReplica: TypeAlias = Heartbeat | Trial | Loading | Failed | Ready | Report

_encoder = msgspec.msgpack.Encoder()
decode_to_replica = msgspec.msgpack.Decoder(ToReplica).decode
decode_from_replica = msgspec.msgpack.Decoder(FromReplica).decode


def frame(message: Message) -> bytes:
    body = _encoder.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
