"""Tokens to text, and stop strings."""

import json
import shutil
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from servers import SMOL_135M
from tokenizers import decoders, normalizers

from paceline.api.hosting.text_side import TextSide
from paceline.chat.detokenizer import Detokenizer
from paceline.chat.stops import StopFilter
from paceline.chat.tokenizer import Tokenizer
from paceline.models.hub import locate
from paceline.settings import EngineOptions


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(locate(SMOL_135M, None, 1))


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    """As Llama 2 and Mistral have: a mark for spaces, and bytes for what it can't spell."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    backend.decoder = decoders.Sequence(list(steps))
    folder = tmp_path_factory.mktemp("tokenizer")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return Tokenizer(folder)


def detokenize(tokenizer, tokens, skip_special=False, starts_text=True):
    detokenizer = Detokenizer(tokenizer, skip_special, starts_text)
    return "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()


@given(st.lists(st.integers(0, 49151) | st.integers(0, 300), max_size=30), st.booleans())
def test_any_tokens_read_as_the_library_reads_them(byte_level, tokens, skip_special):
    expected = byte_level.library.decode(tokens, skip_special_tokens=skip_special)
    assert detokenize(byte_level, tokens, skip_special) == expected


@given(st.text("ab \n🦉é語", min_size=1))
def test_only_a_continuation_keeps_sentence_pieces_first_space(sentence_piece, text):
    tokens = sentence_piece.encode(text, False)
    assert detokenize(sentence_piece, tokens) == text
    assert detokenize(sentence_piece, tokens, starts_text=False) == f" {text}"


def test_the_class_in_the_tokenizers_config_decides_the_ids(sentence_piece, tmp_path):
    sentence_piece.library.save_pretrained(tmp_path)
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    reference, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), Tokenizer(tmp_path)
    for text in (" a", "a</s>\nb"):
        assert ours.encode(text, True).tolist() == reference.encode(text)


def test_a_model_that_does_not_sample_defaults_to_greedy(random_model, tmp_path):
    folder = shutil.copytree(random_model, tmp_path / "copy")
    (folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.7}')
    assert TextSide(folder, None).defaults == {"temperature": 0}


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=4),
    st.booleans(),
)
def test_stops_do_not_depend_on_how_the_text_is_cut(pieces, stops, keep_stop):
    text = expected = "".join(pieces)
    for end in reversed(range(len(text) + 1)):
        if found := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep_stop else end - max(found)]
    stop_filter, shown = StopFilter(stops, keep_stop), ""
    for piece in pieces:
        if not stop_filter.stop:
            shown += stop_filter.feed(piece)
    assert shown + stop_filter.flush() == expected
    assert bool(stop_filter.stop) == any(stop in text for stop in stops)


def test_only_what_could_become_a_stop_is_held_back():
    stop_filter = StopFilter(["HALT"])
    assert [stop_filter.feed(piece) for piece in ("go H", "A", "M H")] == ["go ", "", "HAM "]


def test_internlm3s_sentencepiece_tokenizer_needs_no_remote_code(tmp_path):
    tiny.build("internlm3").config.save_pretrained(tmp_path)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["types"].splitlines()),
        model_prefix=tmp_path / "tokenizer",
        vocab_size=600,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    settings = {"tokenizer_class": "InternLM3Tokenizer", "add_bos_token": True, "bos_token": "<s>"}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_internlm3.InternLM3Tokenizer", None]}
    settings["added_tokens_decoder"] = {"600": {"content": "<|im_end|>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode
    first, second = "The  standard type 語", "\nof 12 objects"
    ours = TextSide(tmp_path, None, EngineOptions(trust_remote_code=True)).tokenizer.encode
    assert ours(f"{first}<|im_end|>{second}", True).tolist() == [1, *own(first), 600, *own(second)]
