"""A model's tokenizer and chat template."""

import os
import re
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paceline.errors import RequestError, StartupError
from paceline.models.folder import VOCABULARIES, is_there, library_folder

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


class Frame(NamedTuple):
    gaps: list[list[int]]  # before, between and after the texts
    second_type: int | None  # plus the first text's length: where tokens of the second type begin

    @property
    def size(self) -> int:
        return sum(map(len, self.gaps))

    def around(self, texts: Sequence[list[int]], limit: int) -> tuple[list[int], int | None]:
        """The tokens, and where the second type begins. The longer text is cut first."""
        room, lengths = limit - self.size, list(map(len, texts))
        for done, index in enumerate(sorted(range(len(texts)), key=lengths.__getitem__)):
            lengths[index] = min(lengths[index], room // (len(texts) - done))
            room -= lengths[index]
        tokens = list(self.gaps[0])
        for text, length, gap in zip(texts, lengths, self.gaps[1:], strict=True):
            tokens += text[:length] + gap
        return tokens, None if self.second_type is None else self.second_type + lengths[0]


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

    def encode(self, text: str, add_special_tokens: bool) -> array[int]:
        # Of the library's calls, only those for batches release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return array("i", encoding.ids)

    def frame(self, texts: int) -> Frame:
        """The special tokens around one text or a pair, as seen on a trial."""
        trial = self._backend.encode(*["a"] * texts)
        gaps: list[list[int]] = [[] for _ in range(texts + 1)]
        seen = 0
        for token, text in zip(trial.ids, trial.sequence_ids, strict=True):
            if text is None:
                gaps[seen].append(token)
            else:
                seen = text + 1
        if 1 not in trial.type_ids or "token_type_ids" not in self.library.model_input_names:
            return Frame(gaps, None)
        return Frame(gaps, trial.type_ids.index(1) - trial.sequence_ids.count(0))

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
    from transformers import AutoTokenizer, PreTrainedConfig

    if not any(is_there(folder / name) for name in VOCABULARIES):
        raise StartupError(f"{folder} has no tokenizer.json")
    with library_folder(
        folder, _FILES, f"can't load the tokenizer or config.json in {folder}"
    ) as clean:
        # The code of its own configuration may import PyTorch, which the gateway can't.
        own = {"config": PreTrainedConfig()} if trust_remote_code else {}
        tokenizer = AutoTokenizer.from_pretrained(clean, trust_remote_code=trust_remote_code, **own)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartupError("it is written in Python alone, and needs a tokenizer.json")
    return tokenizer
