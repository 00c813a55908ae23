"""Reads another process's GPU memory, through CUDA's IPC handles."""

import ctypes
import struct
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from paceline.kernels.device import Device

_HANDLE_BYTES = 64
_EXPORT = struct.Struct(f"<{_HANDLE_BYTES}sQ")  # and the offset within what it stands for
_BLOCK_WORDS = 4096


def export(memory: torch.Tensor) -> bytes:
    """It may raise OSError, as all here may."""
    driver = _driver(memory.device)
    start, _ = _checked(driver.cuMemGetAddressRange(memory.data_ptr()))
    (handle,) = _checked(driver.cuIpcGetMemHandle(start))
    opaque = ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)
    return _EXPORT.pack(opaque, memory.data_ptr() - int(start))


class Mapping:
    """It keeps the memory alive, even if its owner dies."""

    def __init__(self, exported: bytes, place: torch.device) -> None:
        (opaque, offset), self._place, driver = _EXPORT.unpack(exported), place, _driver(place)
        handle, flags = driver.CUipcMemHandle(), driver.CUipcMem_flags
        ctypes.memmove(handle.getPtr(), opaque, _HANDLE_BYTES)
        lazily = flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        (self._start,) = _checked(driver.cuIpcOpenMemHandle(handle, lazily))
        self.address = int(self._start) + offset

    def close(self) -> None:
        _driver(self._place).cuIpcCloseMemHandle(self._start)


def copy_runs(
    destinations: NDArray[np.int64], sources: NDArray[np.int64], size: int, device: Device
) -> None:
    """From each address to its counterpart. Those and `size` are multiples of 16 bytes."""
    addresses, words = device.upload(np.stack([destinations, sources], 1)), size // 4
    _copy_runs[len(sources), triton.cdiv(words, _BLOCK_WORDS)](addresses, words, _BLOCK_WORDS)


@triton.jit
def _copy_runs(addresses: tl.tensor, words: tl.tensor, block: tl.constexpr) -> None:
    own, some = addresses + 2 * tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    destination = tl.multiple_of(tl.load(own).to(tl.pointer_type(tl.int32)), 16)
    source = tl.multiple_of(tl.load(own + 1).to(tl.pointer_type(tl.int32)), 16)
    tl.store(destination + some, tl.load(source + some, some < words), some < words)


def _driver(place: torch.device) -> Any:
    """With PyTorch's context as this thread's."""
    from cuda.bindings import driver  # which only PyTorch's CUDA builds bring

    (device,) = _checked(driver.cuDeviceGet(place.index))
    _checked(driver.cuCtxSetCurrent(*_checked(driver.cuDevicePrimaryCtxRetain(device))))
    return driver


def _checked(results: tuple[Any, ...]) -> tuple[Any, ...]:
    if results[0].value:
        raise OSError(results[0].name)
    return results[1:]
