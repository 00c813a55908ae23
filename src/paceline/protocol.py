"""The typed messages between the gateway and its replicas, and how they are framed."""

import struct
from typing import Literal, TypeAlias

import msgspec

FRAME_HEADER = struct.Struct("<I")  # the length of the MessagePack that follows

DType: TypeAlias = Literal["auto", "bfloat16", "float16", "float32"]
Finish: TypeAlias = Literal["stop", "length"]


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class EngineOptions(msgspec.Struct, frozen=True):
    dtype: DType = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 256
    kv_cache_bytes: int | None = None
    threads: int = 1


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


class Submit(Message):
    """One choice of one prompt."""

    id: int
    tokens: bytes  # int32s: the prompt, then any output so far
    prompt_length: int
    sampling: Sampling
    choice: int = 0
    root: bytes = b""  # of its block keys
    tenant: str = ""


class Cancel(Message):
    id: int


# From a replica.


class Loading(Message):
    done_bytes: int
    total_bytes: int


class Failed(Message):
    reason: str


class Ready(Message):
    fingerprint: bytes  # covers all that decides the bytes of a KV block, but its tokens
    vocabulary: int
    max_model_len: int
    dtype: str
    blocks: int
    kv_cache_bytes: int


class Logprobs(msgspec.Struct, array_like=True):
    """Under the model's own distribution, before any penalty, temperature or filter."""

    chosen: float
    top: list[tuple[int, float]]


class Output(msgspec.Struct, array_like=True):
    id: int
    tokens: list[int]
    logprobs: list[Logprobs] = []
    prompt_logprobs: list[Logprobs] = []  # for each prompt token but the first
    cached_tokens: int = 0
    finish: Finish | None = None
    error: str | None = None


class Status(msgspec.Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    blocks_in_use: int = 0


class Report(Message):
    """What one step did."""

    outputs: list[Output]
    status: Status
    computed_tokens: int = 0
    preemptions: int = 0


ToReplica: TypeAlias = Load | Submit | Cancel
FromReplica: TypeAlias = Loading | Failed | Ready | Report

_encoder = msgspec.msgpack.Encoder()
decode_to_replica = msgspec.msgpack.Decoder(ToReplica).decode
decode_from_replica = msgspec.msgpack.Decoder(FromReplica).decode


def frame(message: Message) -> bytes:
    body = _encoder.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
