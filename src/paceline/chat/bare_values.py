"""Arguments in formats that leave strings unquoted, so that only a schema tells 7 from "7"."""

from typing import Any

import msgspec

from paceline.chat.tool_formats import Json, to_json

_REMARKS = {"description", "title", "default", "examples"}
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates write them
_MAX_STEPS = 64
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def is_bare(schema: Any) -> bool:
    """Whether a grammar has the value unquoted. Strings with rules of their own stay JSON."""
    if not isinstance(schema, dict) or not schema.keys() <= {"type", "enum", *_REMARKS}:
        return False
    choices = schema.get("enum", [""])
    are_strings = isinstance(choices, list) and all(isinstance(it, str) for it in choices)
    return schema.get("type") == "string" and bool(choices) and are_strings


def as_json(text: str, key: str, root: Json, is_enforced: bool) -> str:
    """`root` is the schema of all the arguments. `is_enforced` says that a grammar followed it."""
    schema, spelled = properties_of(root).get(key), _PYTHON.get(text.strip(), text.strip())
    if is_bare(schema):
        return to_json(text)
    try:
        value = msgspec.json.decode(spelled)
    except msgspec.DecodeError, RecursionError:
        return to_json(text)
    if is_enforced:
        return spelled
    types, kind = _declared_types(schema, root, _MAX_STEPS), _type_of(value)
    fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return spelled if fits and kind != "string" else to_json(text)


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _declared_types(schema: Any, root: Json, steps: int) -> list[Any]:
    """Empty if the type is left open, or lies further than so many steps."""
    match schema if steps > 0 else None:
        case {"type": kind}:
            return kind if isinstance(kind, list) else [kind]
        case {"enum": [*values]}:
            return list(map(_type_of, values))
        case {"const": value}:
            return [_type_of(value)]
        case {"$ref": str(pointer)}:
            target: Any = root
            for name in pointer.split("/")[1:]:
                target = target.get(name) if isinstance(target, dict) else None
            return _declared_types(target, root, steps - 1)
        case {"anyOf": [*branches]} | {"oneOf": [*branches]} | {"allOf": [*branches]}:
            types = [_declared_types(it, root, (steps - 1) // len(branches)) for it in branches]
            return [kind for kinds in types for kind in kinds] if all(types) else []
    return []
