"""Anonymous memory that other processes can map, in huge pages where Linux grants them."""

import contextlib
import ctypes
import mmap
import os
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MADV_COLLAPSE = 25
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def private_bytes(size: int) -> NDArray[np.uint8]:
    """Zeroed memory of this process alone, which costs nothing until it is touched."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE
    return whole[start : start + size]


def anonymous_file(name: str) -> BinaryIO:
    """Memory with no path, which is freed with the last process that has it open or mapped."""
    # conda's Python has no os.memfd_create.
    if (descriptor := _libc.memfd_create(f"paceline-{name}".encode(), _MFD_CLOEXEC)) < 0:
        raise _last_error()
    return os.fdopen(descriptor, "r+b", 0)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class SharedMemory:
    """A mapping of an anonymous file, which grows to `size` if it is shorter."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, size = file, round_up(size, HUGE_PAGE)
        if os.fstat(file.fileno()).st_size < size:
            os.posix_fallocate(file.fileno(), size - 1, 1)  # in a race, truncating could shrink it
        # Huge pages need an aligned address, which only a fixed mapping can promise.
        self.bytes = private_bytes(size)
        self.address: int = self.bytes.ctypes.data
        access = mmap.PROT_READ | (mmap.PROT_WRITE if file.writable() else 0)
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(self.address, size, access, flags, file.fileno(), 0) != self.address:
            raise _last_error()
        self.committed = 0

    def commit(self, size: int) -> None:
        """Back the first `size` bytes with huge pages. Call it before first writing to them.

        Most systems give shared memory no huge pages unless asked in this way. A refusal only
        leaves small pages, so the result is not checked. Threads may race here without harm.
        """
        while (start := self.committed) < size:
            self.committed = start + HUGE_PAGE
            self.bytes.item(start)  # the kernel collapses no wholly empty range
            _libc.madvise(self.address + start, HUGE_PAGE, _MADV_COLLAPSE)
