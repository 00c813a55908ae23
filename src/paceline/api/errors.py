"""Every error, in the shape of the protocol that was called."""

import json
from itertools import groupby
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from paceline.api.nesting import too_deep
from paceline.chat.tool_formats import Json
from paceline.errors import RequestError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "2"},
}
_MAX_MESSAGE = 1000  # a message may quote the request


def hung_up() -> RequestError:
    return RequestError("the client hung up", status=499)


def openai_error(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {
        "message": str(error)[:_MAX_MESSAGE],
        "type": _TYPES.get(error.status, kind),
        "param": error.param and error.param[:_MAX_MESSAGE],
        "code": error.code,
    }
    return {"error": fields}


def anthropic_error(error: RequestError) -> Json:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = (_TYPES | _ANTHROPIC_TYPES).get(error.status, kind)
    return {"type": "error", "error": {"type": kind, "message": str(error)[:_MAX_MESSAGE]}}


def error_response(error: RequestError, scope: Scope) -> Response:
    spell = anthropic_error if scope["path"].startswith("/v1/messages") else openai_error
    body = json.dumps(spell(error) | {"detail": str(error)[:_MAX_MESSAGE]})  # Xinference reads that
    return Response(body, error.status, _HEADERS.get(error.status), "application/json")


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def ours(request: Request, error: RequestError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return error_response(_explain(error.errors()[0]), request.scope)

    @app.exception_handler(HTTPException)
    async def framework(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, RecursionError):  # of the body's parser
            return error_response(too_deep(), request.scope)
        cause = f": {error.__cause__}" if error.__cause__ else ""
        response = error_response(
            RequestError(f"{error.detail}{cause}", status=error.status_code), request.scope
        )
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return error_response(
            RequestError("internal error; see the server's log", status=500), request.scope
        )


def translated[Model: BaseModel](kind: type[Model], fields: Json) -> Model:
    """Validate a body that was made from another protocol's."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _explain({**problem, "loc": ("body", *problem["loc"])}) from error


def _explain(problem: dict[str, Any]) -> RequestError:
    path = problem["loc"][1:]
    if problem["type"] == "json_invalid":
        return RequestError(
            f"the body is not JSON: {problem['ctx']['error']}, at character {path[0]}"
        )
    if not path and problem["type"] == "value_error":
        return RequestError(problem["msg"].removeprefix("Value error, "))
    if not path:
        return RequestError(f"the body must be a JSON object: {problem['msg']}")
    if path[0] == "prompt":  # the rest is a place in its normal form, not in the request
        path = path[:1]
    field = ".".join(str(it) for it, _ in groupby(path))  # a union's tag may be its field's name
    if problem["type"] == "extra_forbidden":
        return RequestError(f"{field} is not supported", code="unsupported_parameter", param=field)
    given = f", not {problem['input']!r}" if problem["type"] == "literal_error" else ""
    return RequestError(
        f"{field}: {problem['msg'].removeprefix('Value error, ')}{given}", param=field
    )
