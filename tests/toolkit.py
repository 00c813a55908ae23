"""Tools and templates for tests of chat."""

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"type": "string", "enum": ["C", "F", "1"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "where": {"$ref": "#/$defs/place"},
        "until": {"type": "array", "items": {"$ref": "#/properties/days"}, "maxItems": 1},
    },
    "required": ["city", "days"],
    "$defs": {
        "place": {
            "type": "object",
            "properties": {"path": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
            "additionalProperties": False,
        }
    },
}
SCHEMAS = {"get": {"type": "object", "properties": {}}, "get_weather": WEATHER}


def tool(name, parameters=None, **more):
    function = {"name": name, "description": f"Does {name}", "parameters": parameters, **more}
    return {"type": "function", "function": function}


TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]


def template(call, listing="{{ tools | tojson }}", ending="[assistant]"):
    """`call` spells each `c` of a message's calls."""
    return (
        "{% if tools %}" + listing + "{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}"
        "{% for t in m.tool_calls or [] %}{% set c = t.function %}" + call + "{% endfor %};"
        "{% endfor %}{% if add_generation_prompt %}" + ending + "{% endif %}"
    )


HERMES_CALL = "<tool_call>\n{{ c | tojson }}\n</tool_call>"
