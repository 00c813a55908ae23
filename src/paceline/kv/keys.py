"""Block keys: a chain of hashes, so that a key names a block's tokens and all before them."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

import msgspec

from paceline.protocol import Image

BLOCK_TOKENS = 32


def digest(*parts: object) -> bytes:
    """One hash of several values, which no other way of splitting their bytes can give."""
    return sha256(msgspec.msgpack.encode(parts, order="sorted")).digest()


def chain_root(fingerprint: bytes, tenant: str, salt: str | None, adapter: bytes | None) -> bytes:
    """Requests share blocks only if they agree on all of these."""
    return digest(fingerprint, tenant, salt, adapter)


def extend_keys(
    keys: list[bytes], root: bytes, tokens: array[int], images: Sequence[Image] = ()
) -> None:
    """Append the keys of the full blocks that `keys` lacks."""
    key = keys[-1] if keys else root
    for start in range(len(keys) * BLOCK_TOKENS, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        content = tokens[start : start + BLOCK_TOKENS].tobytes()
        for image in images:
            if 0 <= image.runs[0][0] - start < BLOCK_TOKENS:
                content += digest(image.key, image.runs)
        keys.append(key := sha256(key + content).digest())


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
