"""A model's tokenizer and chat template."""

import os
import re
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.errors import RequestError, StartupError
from paceline.models.folder import VOCABULARIES, library_folder

_FILES = (
    *VOCABULARIES,
    "*.py",
    "merges.txt",
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(0x100 + index): bytes([byte])
    for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.library = _load(folder, trust_remote_code)
        self._backend = backend = self.library.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        added = backend.get_added_tokens_decoder()
        self.special_tokens = frozenset(key for key, token in added.items() if token.special)
        self.added_tokens: dict[str, int] = {token.content: key for key, token in added.items()}
        self.size: int = backend.get_vocab_size()
        self.longest_token = max(map(len, backend.get_vocab()))  # in characters, at most
        decode = backend.decoder.decode if backend.decoder else " ".join
        self._decode_pieces = decode
        self._byte_level = decode(["Ġ"]) == " "
        # SentencePiece models put a space before a text, and take it off again.
        self.drops_first_space = decode(["▁a"]) == "a"
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool) -> "array[int]":
        # Of the library's calls, only those for batches release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return array("i", encoding.ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode_batch([list(tokens)], skip_special_tokens=False)[0]

    def to_json(self) -> str:
        return self._backend.to_str()

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it. A model may have more rows than it has tokens."""
        return self._backend.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which need not be whole characters."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def check_tokens(self, tokens: Sequence[int], limit: int, param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < limit:
            wrong = min(tokens) if min(tokens) < 0 else max(tokens)
            raise RequestError(f"token id {wrong} is not between 0 and {limit - 1}", param=param)

    def _find_bytes(self, token: int) -> bytes:
        piece = self.piece(token)
        if self._byte_level:
            spelled = all(character in _BYTE_OF for character in piece)
            return b"".join(map(_BYTE_OF.__getitem__, piece)) if spelled else piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self._decode_pieces(["a", piece])[1:].encode()


def _load(folder: Path, trust_remote_code: bool) -> Any:
    # The gateway's threads are its only parallelism: the cores belong to the replicas.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in VOCABULARIES):
        raise StartupError(f"{folder} has no tokenizer.json")
    with library_folder(folder, _FILES, f"can't load the tokenizer in {folder}") as clean:
        tokenizer = AutoTokenizer.from_pretrained(clean, trust_remote_code=trust_remote_code)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartupError("it is written in Python alone, and needs a tokenizer.json")
    return tokenizer
