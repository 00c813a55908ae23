"""Block keys: a chain of hashes, so that a key names a block's tokens and all before them."""

from array import array
from hashlib import sha256

import msgspec

BLOCK_TOKENS = 32


def digest(*parts: object) -> bytes:
    """One hash of several values, which no other way of splitting their bytes can give."""
    return sha256(msgspec.msgpack.encode(parts, order="sorted")).digest()


def chain_root(fingerprint: bytes, tenant: str, salt: str | None) -> bytes:
    """Requests share blocks only if they agree on all of these."""
    return digest(fingerprint, tenant, salt)


def extend_keys(keys: list[bytes], root: bytes, tokens: "array[int]") -> None:
    """Append the keys of the full blocks that `keys` lacks."""
    key = keys[-1] if keys else root
    for start in range(len(keys) * BLOCK_TOKENS, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        key = sha256(key + tokens[start : start + BLOCK_TOKENS].tobytes()).digest()
        keys.append(key)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
