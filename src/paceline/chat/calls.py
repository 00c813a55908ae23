"""Finds the tool calls in an answer. What turns out to be none is content."""

import contextlib
import re
from collections.abc import Callable
from functools import partial

import msgspec

from paceline.chat.bare_values import as_json
from paceline.chat.cursor import SPACE, Cursor, MismatchError, Step
from paceline.chat.markup import ToolUse, words
from paceline.chat.pieces import Emit, Trimmer
from paceline.chat.tool_formats import Pair, to_json

_NAME, _KEY = re.compile(r"[\w.:-]*"), re.compile(r"[^<>\n]*")


class CallReader:
    """A call is passed on once it is whole or, if a grammar vouches for it, as it comes."""

    def __init__(self, cursor: Cursor, tools: ToolUse, is_enforced: bool, emit: Emit) -> None:
        self._cursor, self._tools, self._form = cursor, tools, tools.form
        self._is_enforced, self._emit = is_enforced, emit
        self._content = Trimmer(self._say, has_begun=True)
        self._has_said = self._has_called = False
        self._name: str | None = None  # of the call that is being passed on as it comes

    def read(self) -> Step[None]:
        cursor, form = self._cursor, self._form
        trigger = "" if self._tools.instead_of_text else form.trigger
        while True:
            with contextlib.suppress(MismatchError):
                if (yield from self._run_of_calls()):
                    return
            unparsed = cursor.release()
            self._content.add("" if self._name else unparsed)
            self._name = None
            if not (yield from cursor.until(trigger, self._content.add)):
                break
            if form.is_unmarked:
                yield from cursor.accept(trigger)
        if not self._has_called:
            self._content.flush()

    def _say(self, text: str) -> None:
        self._has_said |= bool(text)
        self._emit("content", text)

    def _run_of_calls(self) -> Step[bool]:
        """Whether no more may come."""
        cursor, form = self._cursor, self._form
        yield from cursor.expect(form.opening)
        while True:
            yield from cursor.expect(form.before)
            is_listed = (
                form.middle is None and not form.is_unmarked and (yield from cursor.accept("["))
            )
            while True:
                yield from self._enveloped() if form.middle is None else self._named(form.middle)
                cursor.release()
                self._name = None
                if not self._tools.parallel:
                    return True
                if not is_listed or not (yield from cursor.accept(",")):
                    break
            if is_listed:
                yield from cursor.accept("]")
            yield from cursor.accept(" ".join(words(form.after)[bool(form.pair) :]))
            cursor.release()
            if form.closing and (yield from cursor.accept(form.closing)):
                cursor.release()
                return False
            yield from cursor.accept(form.separator)

    def _enveloped(self) -> Step[None]:
        cursor, fields = self._cursor, dict[str, str]()
        yield from cursor.expect("{")
        while True:
            key = _decode((yield from self._json()), str)
            yield from cursor.expect(":")
            if key in ("arguments", "parameters"):
                fields["arguments"] = yield from self._arguments(fields.get("name"))
            elif key in ("name", "id", "type"):
                fields[key] = _decode((yield from self._json()), str)
            else:
                raise MismatchError
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect("}")
        if self._form.is_unmarked and "arguments" not in fields:
            raise MismatchError  # it is only an answer with a "name"
        self._finish(fields.get("name"), fields.get("arguments", "{}"))

    def _named(self, middle: str) -> Step[None]:
        cursor, form = self._cursor, self._form
        yield from cursor.run(SPACE)
        name = yield from cursor.run(_NAME)
        if name not in self._tools.schemas:
            raise MismatchError
        if form.id_marker and (yield from cursor.accept(form.id_marker)):
            yield from cursor.run(_NAME)
        yield from cursor.expect(middle)
        reading = self._pairs(name, form.pair) if form.pair else self._arguments(name)
        self._finish(name, (yield from reading))

    def _arguments(self, name: str | None) -> Step[str]:
        cursor, pieces = self._cursor, list[str]()
        yield from cursor.run(SPACE)
        is_object = yield from cursor.sees("{")
        if not is_object and self._form.is_unmarked:
            raise MismatchError  # it is prose, which must not be held up
        yield from cursor.json_value(self._begin(name, pieces) if is_object else pieces.append)
        text = "".join(pieces)
        return text if is_object else _decode(text, str)  # some models quote the object

    def _pairs(self, name: str, pair: Pair) -> Step[str]:
        cursor, pieces = self._cursor, list[str]()
        schema, end = self._tools.schemas[name], words(pair.after)[0]
        sink, comma = self._begin(name, pieces), ""
        sink("{")
        while (yield from cursor.accept(pair.before)):
            key, parts = (yield from cursor.run(_KEY)).strip(), list[str]()
            yield from cursor.expect(pair.middle)
            yield from cursor.until(end, parts.append, keep=True)
            yield from cursor.expect(end)
            value = "".join(parts)
            if pair.middle.endswith("\n"):
                value = value.removeprefix("\n").removesuffix("\n")
            value = as_json(value, key, schema, self._is_enforced and name in self._tools.strict)
            sink(f"{comma}{to_json(key)}: {value}")
            comma = ", "
        yield from cursor.expect(words(self._form.after)[0])
        sink("}")
        return "".join(pieces)

    def _json(self) -> Step[str]:
        pieces: list[str] = []
        yield from self._cursor.json_value(pieces.append)
        return "".join(pieces)

    def _begin(self, name: str | None, pieces: list[str]) -> Callable[[str], None]:
        """Where a call's arguments go."""
        if not self._is_enforced or name not in self._tools.schemas:
            return pieces.append
        self._announce(name)
        self._name = name
        return partial(self._emit, "arguments")

    def _finish(self, name: str | None, arguments: str) -> None:
        if not self._name:
            if name not in self._tools.schemas:
                raise MismatchError
            _decode(arguments, dict)
            self._announce(name)
            self._emit("arguments", arguments)

    def _announce(self, name: str) -> None:
        self._emit("call", name)
        self._has_called = True
        if not self._has_said:
            self._content = Trimmer(self._say)


def _decode[Value](text: str, kind: type[Value]) -> Value:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MismatchError from error
