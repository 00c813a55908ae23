"""All that loading does differently on a CPU and on an accelerator."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch

from paceline.engine import room
from paceline.engine.shared_weights import SharedWeights
from paceline.kernels.device import Device
from paceline.kernels.ops import Ops
from paceline.kernels.reference import ReferenceOps
from paceline.kv.device_store import DeviceStore
from paceline.kv.store import BlockStore, Store, stride_of
from paceline.memory import anonymous_file
from paceline.models.architecture import Architecture
from paceline.models.sharding import Shard
from paceline.protocol import MAX_CHUNK, Part
from paceline.settings import EngineOptions


class CpuBackEnd:
    name, chunk = "cpu", MAX_CHUNK

    def __init__(
        self,
        options: EngineOptions,
        weight_bytes: int,
        weights_file: BinaryIO,
        exchange_file: BinaryIO,
    ) -> None:
        self._options, self._weight_bytes, self._exchange_file = (
            options,
            weight_bytes,
            exchange_file,
        )
        self._shared = SharedWeights(weights_file, weight_bytes)

    def most_blocks(self, model: Architecture, shard: Shard, parts: list[Part]) -> int:
        return room.host_pool_bytes(self._options, self._weight_bytes) // sum(map(stride_of, parts))

    def store(self, blocks: int, part: Part) -> Store:
        return BlockStore(anonymous_file("kv"), blocks, part)

    @contextlib.contextmanager
    def loading(self, dtype: torch.dtype, rows: int, layer_groups: int) -> Iterator[Ops]:
        from paceline.kernels.cpu.exchange import Exchange
        from paceline.kernels.cpu.ops import CpuOps

        options, tp = self._options, self._options.shape.tp
        exchange = Exchange(self._exchange_file, options.rank % tp, tp, rows) if tp > 1 else None
        with self._shared as space:
            yield CpuOps(dtype, options.threads, rows, space, exchange)

    def seal(self, fingerprint: bytes) -> None:
        """While it is still loading."""
        self._shared.seal(fingerprint)


@dataclass(frozen=True)
class DeviceBackEnd:
    options: EngineOptions
    weight_bytes: int
    device: Device
    ranks: Any  # the stage's process group
    chunk = 2048  # with fewer rows, cuBLAS falls well short of its peak

    @property
    def name(self) -> str:
        return self.device.name

    def most_blocks(self, model: Architecture, shard: Shard, parts: list[Part]) -> int:
        options, stride = self.options, stride_of(parts[self.options.rank])
        rows, size = options.max_num_seqs + self.chunk, options.kv_cache_bytes
        fixed = room.rank_bytes(model, shard, options, self.weight_bytes, rows)
        asked = size and size * stride // sum(map(stride_of, parts))
        return room.device_bytes(options, self.device, fixed, asked) // stride

    def store(self, blocks: int, part: Part) -> Store:
        return DeviceStore(self.device, blocks, part)

    @contextlib.contextmanager
    def loading(self, dtype: torch.dtype, rows: int, layer_groups: int) -> Iterator[Ops]:
        if not self.device.runs_triton:
            yield ReferenceOps(dtype, self.ranks, self.device.place)
            return
        from paceline.kernels.cuda.ops import CudaOps

        yield CudaOps(dtype, self.device, rows, self.options.max_num_seqs, layer_groups, self.ranks)

    def seal(self, fingerprint: bytes) -> None:
        """Its weights are its own."""


type BackEnd = CpuBackEnd | DeviceBackEnd
