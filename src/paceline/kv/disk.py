"""The disk tier: a file a block, in a folder that any number of replicas use at once.

A file is `_HEADER` and then the block. One that is anything else is a miss, and is deleted.
"""

import contextlib
import errno
import fcntl
import os
import re
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_64_intdigest

from paceline.errors import StartupError
from paceline.kv.store import Bytes
from paceline.memory import round_up
from paceline.protocol import Name

_HEADER = struct.Struct("<8sIQ")  # a mark, the format's version, the block's checksum
_MARK, VERSION = b"paceline", 1
_FILE_NAME = re.compile(r"[0-9a-f]{64}-\d+")
_DISK_BLOCK = 4096
_KEPT_SHARE = 0.9  # evicting needs a scan of the folder, so it frees more than it must


class Disk:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder / "paceline-kv", limit

    def require_usable(self) -> None:
        """Check once, at start. Later, a broken disk is only a miss."""
        try:
            os.close(self._open_usage())
        except OSError as error:
            raise StartupError(
                f"can't use {self._folder} for --kv-disk: {error.strerror}"
            ) from error

    def has(self, name: Name) -> bool:
        return os.access(self._path(name), os.R_OK)

    def read(self, name: Name, destination: Bytes) -> bool:
        path, header = self._path(name), bytearray(_HEADER.size)
        try:
            with path.open("rb", 0) as file:
                size = os.readv(file.fileno(), [header, destination.data, bytearray(1)])
        except OSError:
            return False
        whole = size == _HEADER.size + len(destination) and header == _header(name, destination)
        if not whole:
            path.unlink(missing_ok=True)
        return whole

    def refresh(self, name: Name) -> bool:
        """Make a block the last to be evicted. False if it is not here."""
        try:
            os.utime(self._path(name), ns=(time.time_ns(),) * 2)
        except FileNotFoundError:
            return False
        return True

    def write(self, name: Name, data: Bytes) -> None:
        """It may raise OSError, and then leaves nothing behind."""
        size = _footprint(_HEADER.size + len(data))
        if size > self._limit:
            return
        with self._locked() as usage:
            if self.refresh(name):
                return
            counted = os.pread(usage, 32, 0).strip()
            used = int(counted) if counted.isdigit() else self._limit
            if used + size > self._limit:
                used = self._evict(min(self._limit - size, int(self._limit * _KEPT_SHARE)))
            # Counted first: a crash then overcounts, which the next scan puts right.
            os.pwrite(usage, b"%20d" % (used + size), 0)
            incoming = self._folder / "incoming"
            try:
                with os.fdopen(_open_private(incoming, os.O_WRONLY | os.O_TRUNC), "wb") as file:
                    file.writelines([_header(name, data), data.data])
                incoming.replace(self._path(name))
            finally:
                incoming.unlink(missing_ok=True)
            self.refresh(name)

    def recount(self) -> None:
        """Bring the folder within the limit, which may be lower than it was."""
        with self._locked() as usage:
            os.pwrite(usage, b"%20d" % self._evict(self._limit), 0)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """The file that counts the bytes in use. Only its holder adds or evicts blocks."""
        usage = self._open_usage()
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    def _open_usage(self) -> int:
        """The folders are made each time, since anyone may clear a cache."""
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        if self._folder.lstat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        self._folder.chmod(0o700)
        return _open_private(self._folder / "usage", os.O_RDWR)

    def _evict(self, goal: int) -> int:
        """Delete the blocks that were used longest ago. Return the bytes that are left."""
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if _FILE_NAME.fullmatch(entry.name):
                    stat = entry.stat()
                    files.append((stat.st_mtime_ns, _footprint(stat.st_size), entry.path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= goal:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    def _path(self, name: Name) -> Path:
        group, key = name
        return self._folder / f"{key.hex()}-{group}"


def _header(name: Name, data: Bytes) -> bytes:
    group, key = name  # covered too, so that the right bytes of another block don't pass
    checksum = xxh3_64_intdigest(data.data, seed=int.from_bytes(key[:7]) + group)
    return _HEADER.pack(_MARK, VERSION, checksum)


def _footprint(size: int) -> int:
    return round_up(size, _DISK_BLOCK)


def _open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)
