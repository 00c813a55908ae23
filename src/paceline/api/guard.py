"""The checks that every request passes before its body is read, and its id."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.api.access import Access
from paceline.api.errors import error_response
from paceline.api.journal import Entry, log_end
from paceline.errors import RequestError

MAX_BODY_BYTES = 16 << 20
_TOO_LARGE = f"the request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB"


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["entry"] = entry = Entry(headers.get("x-request-id", ""))

        async def send_with_id(message: Message) -> None:
            if "status" in message:
                entry.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", entry.id.encode())]
            await send(message)

        try:
            await self._admit(scope, headers, receive, send_with_id)
        finally:
            if scope["method"] in ("POST", "DELETE"):
                log_end(scope)

    async def _admit(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        try:
            scope["tenant"] = self._access.identify(scope["path"], headers)
            if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
                raise RequestError(_TOO_LARGE, status=413)
        except RequestError as error:
            return await error_response(error, scope)(scope, receive, send)

        # Others are JSON, whatever `curl -d` calls them. Other sites' forms were refused above.
        is_upload = headers.get("content-type", "").lower().startswith("multipart/form-data")
        if not (is_upload and scope["path"].startswith("/v1/images/")):
            scope["headers"] = [(b"content-type", b"application/json"), *scope["headers"]]
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        await self._app(scope, receive_within_limit, send)
