"""Arguments in formats that leave strings unquoted, so that only a schema tells 7 from "7"."""

from typing import Any

import msgspec

from paceline.chat.tool_formats import Json, to_json

_REMARKS = {"description", "title", "default", "examples"}
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates write them
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def is_bare(schema: Any) -> bool:
    """Whether a grammar has the value unquoted. Strings with rules of their own stay JSON."""
    if not isinstance(schema, dict) or not schema.keys() <= {"type", "enum", *_REMARKS}:
        return False
    choices = schema.get("enum", [""])
    are_strings = isinstance(choices, list) and all(isinstance(it, str) for it in choices)
    return schema.get("type") == "string" and bool(choices) and are_strings


def as_json(text: str, schema: Any) -> str:
    if is_bare(schema):
        return to_json(text)
    spelled = _PYTHON.get(text.strip(), text.strip())
    try:
        value = msgspec.json.decode(spelled)
    except (msgspec.DecodeError, RecursionError):
        return to_json(text)
    if isinstance(value, str):
        return spelled
    types, kind = _declared_types(schema), _TYPES.get(type(value), "null")
    fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return spelled if fits else to_json(text)


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _declared_types(schema: Any) -> list[Any]:
    """Empty if any of its branches leaves the type open."""
    if not isinstance(schema, dict):
        return []
    if isinstance(branches := schema.get("anyOf") or schema.get("oneOf"), list):
        types = list(map(_declared_types, branches))
        return [kind for kinds in types for kind in kinds] if all(types) else []
    kind = schema.get("type", [])
    return kind if isinstance(kind, list) else [kind]
