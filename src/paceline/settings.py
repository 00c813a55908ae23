"""How a rank is set up: its engine, its place in a replica, its memory and its network."""

from typing import Any, Literal

import msgspec

type DType = Literal["auto", "bfloat16", "float16", "float32"]
type Rounding = Literal["int8", "int4"] | None
type EngineName = Literal["native", "vllm"]
type Role = Literal["both", "prefill", "decode"]
type Transport = Literal["auto", "tcp", "nixl"]

LOOPBACK = "127.0.0.1"


class Shape(msgspec.Struct, frozen=True):
    """A replica's ranks: `pp` stages, of `tp` each."""

    tp: int = 1
    pp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp


class Budget(msgspec.Struct, frozen=True):
    """Some memory of one host, and all that it has to hold."""

    memory: int
    processes: int = 1
    models: float = 1  # copies of the weights
    caches: float = 1  # replicas' KV caches
    seat: int = 0  # among the host's ranks, which take the GPUs in turn
    first_seat: int = 0  # of these processes
    cache_share: float = 0.5  # of what the weights leave
    usual_cache: int | None = None  # a replica's when it last ran, which goes before that share


class EngineOptions(msgspec.Struct, frozen=True):
    engine: EngineName = "native"
    vllm_arguments: dict[str, str] = {}  # by vLLM's own names, and as on its command line
    ray_address: str | None = None  # if vLLM is to place its own ranks there
    device: str = "cpu"
    dtype: DType = "auto"
    rounding: Rounding = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    kv_cache_bytes: int | None = None
    gpu_share: float = 0.9  # of each one's memory
    spill_bytes: int | None = None  # of the host's memory, for evicted blocks
    speculate: bool = True
    trust_remote_code: bool = False
    image_settings: dict[str, Any] = {}  # over those of preprocessor_config.json
    step_cache: float = 0  # how little the first blocks must change for the others to be skipped
    role: Role = "both"
    shape: Shape = Shape()
    rank: int = 0
    threads: int = 1
    budget: Budget | None = None


class Network(msgspec.Struct, frozen=True):
    """How a process meets others."""

    secret: bytes  # that they prove to each other
    host: str = LOOPBACK  # the only address that it binds
    unix: bool = True  # for those on its own host
    tcp: bool = False
    nixl: bool = False


class DiskOptions(msgspec.Struct, frozen=True):
    folder: str
    size: int
