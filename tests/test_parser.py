"""Every format's parser and grammar, with no model."""

import itertools
import json
import random

import jsonschema
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from toolkit import SCHEMAS

from paceline.chat.answer import Answer, TextOptions
from paceline.chat.bare_values import as_json
from paceline.chat.grammar import Grammar, choice_content, json_content, regex_content
from paceline.chat.markup import Markup, Thinking, ToolUse, words
from paceline.chat.parser import Parser
from paceline.chat.tokenizer import Tokenizer
from paceline.chat.tool_formats import FORMATS, Call
from paceline.engine.guide import Guide
from paceline.matchers import load_lexicon, new_matcher
from paceline.protocol import Lexicon, Output

MAY_THINK, THINKS = (Thinking("<think>", "</think>", is_open) for is_open in (False, True))
ARGUMENTS = {
    "city": '7 "a"\n\\ }] 語',
    "days": 2,
    "code": "123",
    "note": None,
    "where": {"path": [True]},
}
CALLS = [Call("abcdefghi", "get_weather", ARGUMENTS), Call("123456789", "get", {})]
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


def parse(markup, pieces):
    """A list of what was found, with each call's arguments as an object if they are one."""
    events = []
    parser = Parser(markup, lambda kind, text: text and events.append((kind, text)))
    for piece in pieces:
        parser.feed(piece)
    parser.end()
    found = []
    for kind, run in itertools.groupby(events, lambda event: event[0]):
        texts = [text for _, text in run]
        found += [(kind, it) for it in texts] if kind == "call" else [(kind, "".join(texts))]
    return found


def calls_in(found):
    names = [text for kind, text in found if kind == "call"]
    return list(
        zip(names, (json.loads(it) for kind, it in found if kind == "arguments"), strict=True)
    )


def markup_of(form, thinking=MAY_THINK, is_enforced=False, **use):
    return Markup(thinking, ToolUse(form, SCHEMAS, **use), is_enforced)


def markers_of(form):
    texts = [
        form.lead,
        form.joint,
        form.tail,
        form.middle or "",
        form.id_marker,
        *(form.pair or ()),
    ]
    return [word for text in texts for word in words(text)]


@every_format
@pytest.mark.parametrize("is_enforced", [False, True])
def test_what_a_format_writes_is_read_back(form, is_enforced):
    text = f"<think>\nHm. \n</think>\n\n{form.write(CALLS)}\n"
    found = parse(markup_of(form, is_enforced=is_enforced), text)
    assert [it for it in found if it[0] in ("reasoning", "content")] == [("reasoning", "Hm.")]
    assert calls_in(found) == [(call.name, call.arguments) for call in CALLS]


@every_format
@settings(max_examples=150)
@given(data=st.data())
def test_any_way_of_cutting_an_output_parses_the_same(form, data):
    whole = form.write(CALLS)
    fragments = st.one_of(
        st.sampled_from([whole, form.write(CALLS[1:]), "<think>", "</think>", *markers_of(form)]),
        st.integers(0, len(whole)).map(lambda length: whole[:length]),
        st.integers(0, len(whole)).map(lambda start: whole[start:]),
        st.text(' \n<{}[]",:\\a', max_size=4),
    )
    text = "".join(data.draw(st.lists(fragments, max_size=6)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    markup = markup_of(
        form,
        data.draw(st.sampled_from([None, MAY_THINK, THINKS])),
        data.draw(st.booleans()),
        parallel=data.draw(st.booleans()),
    )
    found = parse(markup, [text])
    assert parse(markup, text) == found
    assert parse(markup, [text[a:b] for a, b in itertools.pairwise([0, *cuts, None])]) == found
    if not markup.is_enforced:
        assert all(name in SCHEMAS and isinstance(it, dict) for name, it in calls_in(found))
    if not markup.thinking and all(kind == "content" for kind, _ in found):
        assert "".join(it for _, it in found) == text


@every_format
def test_a_call_that_fails_to_parse_is_content(form):
    whole = form.write(CALLS[:1])
    for text in (whole[: whole.index("days")], whole.replace("get_weather", "unknown")):
        assert parse(markup_of(form), text) == [("content", text)]


def call(name="get", arguments="{}"):
    return [("call", name), ("arguments", arguments)]


@pytest.mark.parametrize(
    ("name", "text", "found"),
    [
        ("hermes", 'So:\n<tool_call>{"arguments":{},"name":"get"}', [("content", "So:"), *call()]),
        (
            "hermes",
            '<tool_call>{"name": "get"}</tool_call>\n Done ',
            [*call(), ("content", "Done")],
        ),
        (
            "hermes",
            '<tool_call>{"name": "get", "arguments": "{\\"a\\": 1}"}',
            call("get", '{"a": 1}'),
        ),
        (
            "hermes",
            '<tool_call>{"name": "get", "arguments": {"a": "</tool_call>\n"}}</tool_call>',
            call("get", '{"a": "</tool_call>\\n"}'),
        ),
        (
            "hermes",
            '<tool_call>{"name": "get", "arguments": {oops</tool_call><tool_call>{"name": "get"}',
            [("content", '<tool_call>{"name": "get", "arguments": {oops</tool_call>'), *call()],
        ),
        ("smollm2", '<tool_call>[\n{"name": "get"},\n{"name": "get"}\n]</tool_call>', call() * 2),
        ("smollm2", '<tool_call>{"name": "get"}</tool_call>', call()),
        ("mistral", '[TOOL_CALLS] [{"name": "get", "arguments": {}, "id": "abcdefghi"}]', call()),
        ("llama-3", '{"type": "function", "name": "get", "parameters": {}}', call()),
        ("llama-3", '{"name": "Bob", "age": 3}', [("content", '{"name": "Bob", "age": 3}')]),
        ("llama-3", '{"name": "get"}', [("content", '{"name": "get"}')]),
        ("glm-4", "get well soon", [("content", "get well soon")]),
        ("glm-4", "One moment.<|assistant|>get\n{}", [("content", "One moment."), *call()]),
        (
            "qwen3-coder",
            "<tool_call><function=get_weather><parameter=city>\n\n 1 \n\n</parameter>"
            "<parameter=note>7</parameter><parameter=x>\nTrue\n</parameter></function>",
            call("get_weather", '{"city": "\\n 1 \\n", "note": "7", "x": true}'),
        ),
        ("hermes", " a <think>b</think> ", [("content", " a <think>b</think> ")]),
        ("hermes", "\n<think>unfinished </thi", [("reasoning", "unfinished </thi")]),
    ],
)
def test_outputs_as_models_really_write_them(name, text, found):
    assert parse(markup_of(FORMATS[name]), text) == found


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"allOf": [{"type": "string"}]}, "123", "123"),
        ({"type": ["string", "null"]}, '"hello"', '"hello"'),
        ({"type": ["string", "number"]}, "1", 1),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    root = {"properties": {"a": schema}, "$defs": {"digit": {"type": "string", "enum": ["1"]}}}
    assert json.loads(as_json(text, "a", root, is_enforced=False)) == value


def test_a_call_under_a_grammar_is_passed_on_as_it_comes():
    events = []
    parser = Parser(markup_of(FORMATS["hermes"], is_enforced=True), lambda *it: events.append(it))
    parser.feed('<tool_call>\n{"name": "get_weather", "arguments": {"city": "Par')
    assert "".join(text for _, text in events) == 'get_weather{"city": "Par'


@pytest.mark.parametrize(
    "piece", [" ", "<tool_call>", '<tool_call>{"name": "get", "arguments": {"a": "', "[", "<tool_"]
)
def test_nothing_is_read_twice(piece):
    parser, held = Parser(markup_of(FORMATS["hermes"]), lambda *_: None), 0
    parser.feed('<tool_call>{"name": "get", "arguments": ')
    for _ in range(3000):
        parser.feed(piece)
        held = max(held, len(parser._cursor._text))
    assert held < len(piece) + len("<tool_call>")


class Babbler:
    """Says whatever a grammar allows, at random. It is fond of markers and of ending things."""

    def __init__(self, folder, form, has_tokens):
        markers = {
            "<think>",
            "</think>",
            *(it for it in markers_of(form) if len(it) > 2 and it[0] + it[-1] in ("<>", "[]")),
        }
        pieces = sorted({it.encode() for it in [*markers, *markers_of(form)] if len(it) > 1})
        added = sorted(markers) if has_tokens else []
        tiny.save_tokenizer(folder, [it for it in pieces if it.decode() not in added], added=added)
        self.tokenizer = Tokenizer(folder)
        self.lexicon = load_lexicon(Lexicon(self.tokenizer.to_json(), [tiny.EOS]))

    def answer(self, markup, content, rng):
        grammar = Grammar(self.tokenizer.added_tokens, [tiny.EOS]).write(markup, content)
        guide = Guide(self.lexicon, new_matcher(self.lexicon, grammar), None)
        answer = Answer(self.tokenizer, TextOptions(end_tokens=[tiny.EOS], markup=markup))
        fond = {tiny.EOS, *(tiny.token(bytes([byte])) for byte in b'"}]{ge<\n')}
        while not answer.finish:
            mask = int.from_bytes(guide.mask(), "little")
            assert not guide.error
            allowed = [it for it in range(self.tokenizer.size) if mask >> it & 1]
            (token,) = rng.choices(allowed, [50 if it in fond or it > 257 else 1 for it in allowed])
            answer.feed(Output(0, [token], finish="stop" if guide.accept(token, False) else None))
        return answer.take()


@every_format
@pytest.mark.parametrize("has_tokens", [False, True])
def test_whatever_a_grammar_allows_parses_to_calls_that_fit(form, has_tokens, tmp_path):
    babbler, rng, kinds = Babbler(tmp_path, form, has_tokens), random.Random(0), set()
    person = {"type": "object", "properties": {"name": {"const": "g"}}, "required": ["name"]}
    person["additionalProperties"] = False
    for turn in range(90):
        mode, thinking = (
            ("required", "auto", "or JSON")[turn % 3],
            rng.choice([None, MAY_THINK, THINKS]),
        )
        use = {"required": mode == "required", "instead_of_text": mode != "auto"}
        markup = markup_of(form, thinking, True, strict=frozenset(SCHEMAS), **use)
        delta = babbler.answer(markup, json_content(person) if mode == "or JSON" else None, rng)
        calls = [part for part in delta.parts if part.kind == "call"]
        for part in calls:
            jsonschema.validate(json.loads(part.text), SCHEMAS[part.name])
        assert delta.finish == ("tool_calls" if calls else "stop")
        if mode == "or JSON" and not calls:
            assert json.loads(delta.joined("content")) == {"name": "g"}
        elif mode != "auto":
            assert calls
            assert not delta.joined("content").strip()
        kinds.add((mode, bool(calls)))
    assert {("or JSON", False), ("or JSON", True), ("auto", False)} <= kinds


@pytest.mark.parametrize(
    "rule", [choice_content(["a</think>[ARGS]"]), regex_content(r"a</think>\[ARGS\]")]
)
def test_a_grammar_may_spell_a_special_token_as_text(rule, tmp_path):
    babbler = Babbler(tmp_path, FORMATS["ministral-3"], has_tokens=True)
    delta = babbler.answer(Markup(is_enforced=True), rule, random.Random(0))
    assert delta.joined("content") == "a</think>[ARGS]"
