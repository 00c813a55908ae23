"""Digests of weight files, remembered so that each file is hashed once."""

import contextlib
import fcntl
import hashlib
import time
from pathlib import Path

from paceline.host import cache_folder

_DIGEST_BYTES = 32
_SETTLED_NS = 2 * 10**9  # a file this fresh could change again within its timestamp's grain


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        with contextlib.suppress(OSError):  # a network file system may have no such locks
            fcntl.flock(file, fcntl.LOCK_EX)  # of a host's ranks, only the first need read it all
        stat = path.stat()
        # Any write moves ctime, which no program can set back.
        identity = f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}"
        memo = cache_folder() / "digests-v1" / identity
        if memo.exists() and len(digest := memo.read_bytes()) == _DIGEST_BYTES:
            return digest
        settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
        digest = hashlib.file_digest(file, "sha256").digest()
        if settled:
            with contextlib.suppress(OSError):  # with a read-only cache, each start hashes again
                memo.parent.mkdir(parents=True, exist_ok=True)
                memo.write_bytes(digest)
        return digest
