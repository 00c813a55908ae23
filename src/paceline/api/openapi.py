"""What the OpenAPI schema says beyond what FastAPI can tell from the routes."""

import json
from typing import Any

from pydantic import BaseModel

from paceline.chat.tool_formats import Json

_TEXT = {"type": "string"}
_FAULT = {"type": "object", "properties": {"message": _TEXT, "type": _TEXT}}
_REFUSAL = {
    "type": "object",
    "properties": {"error": _FAULT | {"required": ["message", "type"]}, "detail": _TEXT},
    "required": ["error", "detail"],
}

REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"description": meaning, "content": {"application/json": {"schema": _REFUSAL}}}
    for status, meaning in {"4XX": "A bad request", "5XX": "The server can't answer"}.items()
}
MAY_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


def request_body(model: type[BaseModel], media_type: str, **required: Json) -> Json:
    """For a route that reads its own body: `model`, and any further fields."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})  # in the whole document, nothing could refer to them

    def inlined(node: Json) -> Json:
        return definitions.get(node.pop("$ref", "").removeprefix("#/$defs/"), {}) | node

    schema = json.loads(json.dumps(schema), object_hook=inlined)
    schema["properties"] |= required
    schema["required"] += required
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}
