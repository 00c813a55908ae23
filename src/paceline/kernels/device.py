"""A rank's accelerator: all that depends on whether there really is one.

Under Triton's interpreter (TRITON_INTERPRET=1), `cuda` is the host's memory with no queue.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.errors import StartupError, one_line
from paceline.host import available_memory

type Work = Callable[[], torch.Tensor]
_AMPERE = (8, 0)


class Device:
    """Any that PyTorch has."""

    runs_triton = False
    tiles = 12  # that a kernel should have, to keep it busy

    def __init__(self, place: torch.device, count: int = 1) -> None:
        self.place, self.count = place, count  # of its kind, on this host

    @property
    def name(self) -> str:
        return self.place.type

    def memory(self) -> tuple[int, int]:
        """Its free bytes, and all of them."""
        own = getattr(torch.get_device_module(self.place), "mem_get_info", None)
        return own(self.place) if own else (available_memory(),) * 2

    def upload(self, array: NDArray[Any], destination: torch.Tensor | None = None) -> torch.Tensor:
        """The array may change at once."""
        source = self.host_buffer(array.nbytes)
        source.numpy()[:] = array.reshape(-1).view(np.uint8)
        source = source.view(getattr(torch, array.dtype.name)).view(array.shape)
        if destination is None:
            destination = torch.empty_like(source, device=self.place)
        return destination.copy_(source, non_blocking=self.place.type == "cuda")

    def download(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return what waits for the copy, and for nothing that is queued after it."""
        copy = x.to("cpu", copy=True)
        return lambda: copy

    def host_buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def wait(self) -> None:
        torch.get_device_module(self.place).synchronize()

    def record(self, works: list[Work]) -> list[Work]:
        """Return what does each again, on the same memory. One may overwrite another's result."""
        return works

    def enter(self) -> None:
        """Make it the calling thread's own."""

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """What is queued in here does not wait for the model's steps, and is done afterwards."""
        yield
        self.wait()


class Interpreter(Device):
    runs_triton, name = True, "Triton's interpreter"


class Cuda(Device):
    runs_triton = True

    def __init__(self, place: torch.device, count: int) -> None:
        super().__init__(place, count)
        self.enter()
        self._own = threading.local()
        self.tiles = 4 * torch.cuda.get_device_properties(place).multi_processor_count

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.place)

    def download(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        copy, done = torch.empty_like(x, device="cpu", pin_memory=True), torch.cuda.Event()
        copy.copy_(x, non_blocking=True)
        done.record()

        def wait() -> torch.Tensor:
            done.synchronize()
            return copy

        return wait

    def host_buffer(self, size: int) -> torch.Tensor:
        """PyTorch does not reuse it before the copies from it are done."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def wait(self) -> None:
        torch.cuda.current_stream(self.place).synchronize()

    def record(self, works: list[Work]) -> list[Work]:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.place)

        def record_one(work: Work) -> Work:
            torch.cuda.synchronize(self.place)
            with torch.cuda.stream(stream):
                work()  # which compiles kernels, opens links and takes cuBLAS's workspace
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = work()

            def replay() -> torch.Tensor:
                graph.replay()
                return result

            return replay

        return list(map(record_one, works))

    def enter(self) -> None:
        torch.cuda.set_device(self.place)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        self.enter()
        if not hasattr(self._own, "stream"):
            self._own.stream = torch.cuda.Stream(self.place)
        with torch.cuda.stream(self._own.stream):
            try:
                yield
            finally:
                self.wait()


def open_device(kind: str, seat: int) -> Device | None:
    """For the host's `seat`th rank. None is the CPU's own back end."""
    if kind == "auto":
        has_gpu = torch.version.cuda and torch.cuda.is_available()
        kind = "cuda" if has_gpu and not _old_gpus() else "cpu"
    if kind == "cpu":
        return None
    if kind == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        return Interpreter(torch.device("cpu"), 256)
    try:
        count = (module := torch.get_device_module(kind)).is_available() and module.device_count()
    except RuntimeError as error:
        raise StartupError(f"PyTorch has no device {kind!r}: {one_line(error)}") from error
    if not count:
        raise StartupError(f"PyTorch {torch.__version__} finds no {kind} device on this host")
    place = torch.device(kind, seat % count)
    if kind != "cuda" or not torch.version.cuda:
        return Device(place, count)
    if old := _old_gpus():
        raise StartupError(f"the {old[0]} is older than Ampere: hide it with CUDA_VISIBLE_DEVICES")
    return Cuda(place, count)


def _old_gpus() -> list[str]:
    """Of all the host's, so that its ranks decide alike."""
    every = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [it.name for it in every if (it.major, it.minor) < _AMPERE]
