"""The dashboard's files. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from paceline.api.access import PAGE_FILES
from paceline.errors import RequestError

_FILES = {it.name: it for it in Path(__file__).with_name("page").iterdir()}
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Whatever a model writes, no script but ours runs, and ours can't make HTML of a string.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def index() -> FileResponse:
    return await file("index.html")


@router.get(PAGE_FILES + "{name}")
async def file(name: str) -> FileResponse:
    if not (path := _FILES.get(name)):
        raise RequestError("the dashboard has no such file", status=404)
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES.get(path.suffix))
