"""Writes the llguidance grammar of a whole answer: its thinking, then its calls or its content."""

import json
import re
from collections.abc import Collection
from typing import Any

from llguidance import regex_to_lark

from paceline.chat.bare_values import is_bare, properties_of
from paceline.chat.markup import Markup, Thinking, ToolUse, words
from paceline.chat.tool_formats import Json, Pair, ToolFormat, to_json
from paceline.errors import RequestError

MAX_GRAMMAR_BYTES = 1 << 20
_ANY_TEXT, _GAP = "/(?s:.*)/", r"/\n{1,2}/?"
# One way to space JSON: given the choice, a model can write white space for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_FORCING = '%llguidance {"no_forcing": true}'
_TOKEN_LIKE = re.compile(r"(?=(<[^<>]{1,64}>|\[[^][]{1,64}\]))")
# The keywords that say more about an object's keys than `properties` and `required` do.
_BEYOND_PROPERTIES = {
    *("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}


def json_content(schema: Json) -> str:
    return f"start: {_json_rule(schema)}"


def regex_content(pattern: str) -> str:
    return f"start: /{regex_to_lark(pattern)}/" if pattern else 'start: ""'


def choice_content(choices: list[str]) -> str:
    return f"start: CHOICE\nCHOICE: {' | '.join(map(_quoted, choices))}"


class Grammar:
    def __init__(self, added_tokens: dict[str, int], end_tokens: Collection[int]) -> None:
        self._added, self._end_tokens = added_tokens, end_tokens
        self._rules: list[str] = []
        self._size = 0

    def write(self, markup: Markup, content: str | None) -> str:
        """`content` is a Lark grammar for the text. With none, any text will do."""
        branches = ["@content"] if content else []
        if tools := markup.tools:
            branches = self._tool_branches(tools, branches)
        thought = self._thought(markup.thinking) if markup.thinking else ""
        start = f"start: {thought} ({' | '.join(branches)})"
        # The library would force such a text as its special token, and then refuse that token.
        asked = f"{content} {tools and tools.schemas}"
        options = [_NO_FORCING] * any(
            it in self._added for it in _TOKEN_LIKE.findall(asked.replace("\\", ""))
        )
        grammars = [{"lark_grammar": "\n".join([*options, start, *self._rules])}]
        if "@content" in branches and content:
            grammars.append({"name": "content", "lark_grammar": self._counted(content)})
        return json.dumps({"grammars": grammars})

    def _thought(self, thinking: Thinking) -> str:
        ends = " | ".join(f"<[{token}]>" for token in self._end_tokens)
        cut_short = f" | {self._text_without(thinking.closer)} ({ends})" if ends else ""
        rest = f"({self._text_through(thinking.closer)}{cut_short}) {_GAP}"
        opener = self._literal(thinking.opener)
        return rest if thinking.is_open else f"({_GAP} {opener} {rest})?"

    def _tool_branches(self, tools: ToolUse, content: list[str]) -> list[str]:
        form = tools.form
        call = self._rule(
            " | ".join(
                self._call(form, name, _closed(schema) if name in tools.strict else None)
                for name, schema in tools.schemas.items()
            )
        )
        # The part that the joint and the tail share comes first, since the lexer can't go back.
        end = "" if form.listed else form.after
        joint, tail = (self._literal(it.removeprefix(end)) for it in (form.joint, form.tail))
        call = f"{call} {self._literal(end)}"
        rest = f"{call} ({joint} {call})* {tail}" if tools.parallel else f"{call} {tail}"
        at_once = f"{_GAP} {self._literal(form.lead)} {rest}"
        if tools.instead_of_text:
            return [at_once] if tools.required else [at_once, *content]
        branches = [self._text_without(form.trigger, _unmarked_start(tools))]
        if form.trigger:
            lead = self._literal(form.lead.removeprefix(form.trigger))
            branches.append(
                f"{self._text_through(form.trigger, _unmarked_start(tools))} {lead} {rest}"
            )
        return [*branches, at_once] if form.is_unmarked else branches

    def _call(self, form: ToolFormat, name: str, schema: Json | None) -> str:
        if form.pair:
            arguments = self._pairs(form.pair, name, schema)
        else:
            arguments = self._rule(_json_rule(schema or {"type": "object"}))
        if form.middle is None:
            # In JSON's own lexemes, so that an answer in JSON can begin in the same way.
            named = _quoted(f'"{name}", "{form.arguments_key}": ')
            return rf'"{{" "\"name\"" ": " {named} {arguments} "}}"'
        if form.id_marker:
            head = f"{self._literal(name + form.id_marker)} /[a-zA-Z0-9]{{9}}/"
            return f"{head} {self._literal(form.middle)} {arguments}"
        return f"{self._literal(name + form.middle)} {arguments}"

    def _pairs(self, pair: Pair, name: str, schema: Json | None) -> str:
        end = words(pair.after)[0]
        any_value = f"{self._text_through(end)} {self._literal(pair.after.partition(end)[2])}"
        if schema is None:
            any_key = rf"{self._literal(pair.before)} /[^<>\n]+/ {self._literal(pair.middle)}"
            return f"({any_key} {any_value})*"
        properties, required = properties_of(schema), schema.get("required", [])
        if not _is_flat(schema) or any(re.search(r"[<>\n]|^\s|\s$", key) for key in properties):
            raise RequestError(
                f"this model writes each argument by itself, so the parameters of {name!r} must "
                "be a plain object whose properties are all listed, with plain names",
                param="tools",
            )
        pairs = []
        for key, own in properties.items():
            if not is_bare(own):
                rule = self._rule(_json_rule(_standalone(own, schema)))
                value = f"{rule} {self._literal(pair.after)}"
            elif "enum" in own:
                value = f"({' | '.join(self._literal(it + pair.after) for it in own['enum'])})"
            else:
                value = any_value
            pairs.append(
                f"({self._literal(pair.before + key + pair.middle)} {value})"
                + "?" * (key not in required)
            )
        return self._rule(" ".join(pairs) or '""')

    def _literal(self, text: str) -> str:
        """A marker that is a token of its own must be written as that token."""
        markers = [
            re.escape(word) for word in words(text) if word in self._added and word[0] in "<["
        ]
        parts = re.split(f"({'|'.join(markers)})", text) if markers else [text]
        spelled = (
            f"<[{self._added[it]}]>" if index % 2 else it and _quoted(it)
            for index, it in enumerate(parts)
        )
        return " ".join(spelled)

    def _text_without(self, marker: str, start: str = "") -> str:
        """Any text that has no such marker, and does not begin with the pattern `start`."""
        terms = [_ANY_TEXT]
        terms += [f"~({_ANY_TEXT} {_quoted(marker)} {_ANY_TEXT})"] * bool(marker)
        terms += [f"~({start} {_ANY_TEXT})"] * bool(start)
        return self._rule(" & ".join(terms), "TEXT")

    def _text_through(self, marker: str, start: str = "") -> str:
        if marker in self._added:
            return f"{self._text_without(marker, start)} <[{self._added[marker]}]>"
        text = self._text_without("", start)
        return self._rule(f"{text} {_quoted(marker)}", options="[lazy]")

    def _rule(self, body: str, stem: str = "rule", options: str = "") -> str:
        name = f"{stem}_{len(self._rules)}"
        self._rules.append(self._counted(f"{name}{options}: {body}"))
        return name

    def _counted(self, text: str) -> str:
        self._size += len(text)
        if self._size > MAX_GRAMMAR_BYTES:
            raise RequestError(
                f"the schema or grammar is over the limit of {MAX_GRAMMAR_BYTES >> 20} MiB"
            )
        return text


def _json_rule(schema: Any) -> str:
    whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
    own = whole.get("x-guidance")
    options = (own if isinstance(own, dict) else {}) | _SPACING
    text = json.dumps(whole | {"x-guidance": options})
    if len(text) <= MAX_GRAMMAR_BYTES:  # a larger one is about to be refused
        _require_exact(whole)
    return f"%json {text}"


def _require_exact(part: Any, is_value: bool = False) -> None:
    """The library holds numbers as doubles, so the model would be made to write another."""
    if isinstance(part, dict):
        for key, it in part.items():
            inner = [*it.values()] if key == "properties" and isinstance(it, dict) else it
            _require_exact(inner, is_value or key in ("const", "enum"))
    elif isinstance(part, list):
        for it in part:
            _require_exact(it, is_value)
    elif is_value and isinstance(part, int) and abs(part) > 2**53:
        raise RequestError(f"the schema's {part} is past 2^53: give it as a string")


def _standalone(part: Any, root: Json) -> Any:
    """A part of a schema, with its references still leading where they did."""
    if '"$ref"' not in json.dumps(part):
        return part
    moved = json.dumps({"allOf": [part], "$defs": {"root": root}})
    return json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _quoted(text: str) -> str:
    return to_json(text).replace("\x7f", "\\u007f")


def _is_flat(schema: Json) -> bool:
    """Whether its properties say all that there is to say about its keys."""
    required, properties = schema.get("required", []), schema.get("properties", {})
    if not isinstance(required, list) or not isinstance(properties, dict):
        return False
    is_listed = all(isinstance(key, str) and key in properties for key in required)
    return is_listed and not schema.keys() & _BEYOND_PROPERTIES


def _closed(schema: Json) -> Json:
    """JSON Schema lets in any other key by default, but a function has no use for one."""
    closed = {"additionalProperties": False} if "properties" in schema and _is_flat(schema) else {}
    return closed | schema | {"type": "object"}


def _unmarked_start(tools: ToolUse) -> str:
    """What would be taken for a call at the start of a text."""
    if not tools.form.is_unmarked:
        return ""
    names = "" if tools.form.middle is None else f"({' | '.join(map(to_json, tools.schemas))})"
    return rf"/\s*/ {names} /\s*\{{/"
