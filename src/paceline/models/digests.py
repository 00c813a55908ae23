"""Digests of weight files, remembered so that each file is hashed once."""

import hashlib
import time
from pathlib import Path

from paceline.host import cache_folder

_DIGEST_BYTES = 32
_SETTLED_NS = 2 * 10**9  # a file this fresh could change again within its timestamp's grain


def file_digest(path: Path) -> bytes:
    stat = path.stat()
    # Any write moves ctime, which no program can set back.
    identity = f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}"
    memo = cache_folder() / "digests-v1" / identity
    if memo.exists() and len(digest := memo.read_bytes()) == _DIGEST_BYTES:
        return digest
    settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if settled:
        try:
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_bytes(digest)
        except OSError:
            pass  # with a read-only cache, the next start hashes again
    return digest
