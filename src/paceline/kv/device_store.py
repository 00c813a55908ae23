"""A pool's bytes on an accelerator. They move beside its steps, and never wait for those."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from paceline.kernels.device import Cuda, Device, Interpreter
from paceline.kv.store import Bytes, Offer, Store, Window, runs_of, stride_of
from paceline.memory import SharedMemory, anonymous_file
from paceline.protocol import Move, Part

_INTERPRETED = b"interpreted"  # as a handle, beside a file


class DeviceStore(Store):
    def __init__(self, device: Device, blocks: int, part: Part) -> None:
        self.device, self._shared, size = device, None, (blocks + 1) * stride_of(part)
        if isinstance(device, Interpreter):
            self._shared = SharedMemory(anonymous_file("kv"), size)
            memory = torch.from_numpy(self._shared.bytes)
        else:
            memory = torch.empty(size, dtype=torch.uint8, device=device.place)
        super().__init__(memory, memory.data_ptr(), blocks, part)
        self.gpu = device.place.index
        if isinstance(device, Cuda):  # or the first pull would compile it, and seem slow
            spare = [Move(group, blocks, blocks) for group in range(len(part.slots))]
            list(_GpuWindow(self.address, part, self, lambda: None).copy(spare, part))

    def read(self, block: int, group: int, part: Part) -> Bytes:
        with self.device.aside():
            return self.device.download(self.piece(block, group, part).contiguous())().numpy()

    def write(self, block: int, group: int, part: Part, data: Bytes) -> None:
        with self.writing(block, group, part) as staging:
            np.copyto(staging, data)

    @contextlib.contextmanager
    def writing(self, block: int, group: int, part: Part) -> Iterator[Bytes]:
        ours = self.piece(block, group, part)
        with self.device.aside():
            staging = self.device.host_buffer(ours.numel()).view(ours.shape)
            yield staging.numpy()
            ours.copy_(staging)

    def offer(self) -> Offer:
        if self._shared:
            return Offer(self.blocks, self._shared.file.fileno(), _INTERPRETED)
        if isinstance(self.device, Cuda):
            from paceline.kernels.cuda.peers import export

            with contextlib.suppress(OSError, ImportError):  # some allocators' memory has no handle
                return Offer(self.blocks, gpu_handle=export(self.bytes))
        return Offer(self.blocks)

    def open(self, offer: Offer, part: Part) -> Window | None:
        if self._shared and offer.gpu_handle and offer.file is not None:
            memory = SharedMemory(os.fdopen(offer.file, "rb"), offer.blocks * stride_of(part))
            return _GpuWindow(memory.address, part, self, lambda: memory.file.close())
        if isinstance(self.device, Cuda) and offer.gpu_handle:
            from paceline.kernels.cuda.peers import Mapping

            with contextlib.suppress(OSError, ImportError):  # its GPU may be out of reach
                mapping = Mapping(offer.gpu_handle, self.device.place)
                return _GpuWindow(mapping.address, part, self, mapping.close)
        return super().open(offer, part)


class _GpuWindow(NamedTuple):
    address: int
    part: Part
    ours: DeviceStore
    release: Callable[[], None]

    def copy(self, moves: list[Move], part: Part) -> Iterator[None]:
        from paceline.kernels.cuda.peers import copy_runs

        ours = self.ours
        sources, destinations, size = runs_of(moves, part, self.part, ours.part)
        with ours.device.aside():
            copy_runs(ours.address + destinations, self.address + sources, size, ours.device)
        yield from [None] * len(moves)

    def close(self) -> None:
        self.release()
