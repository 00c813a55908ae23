"""The limit on a body's depth. Python parses more levels than it can then print or indent."""

from typing import Any

from fastapi import Request

from paceline.errors import RequestError

MAX_DEPTH = 200


def too_deep() -> RequestError:
    return RequestError(f"the request's body is nested more than {MAX_DEPTH} levels deep")


async def require_shallow(request: Request) -> None:
    """As a dependency, it runs once the body is parsed and before any of it is validated."""
    if request.scope["brackets"] <= MAX_DEPTH:
        return
    level: list[Any] = [[await request.json()]]
    for _ in range(MAX_DEPTH + 1):
        inside = (it.values() if isinstance(it, dict) else it for it in level)
        level = [it for items in inside for it in items if isinstance(it, (dict, list))]
    if level:
        raise too_deep()
