"""The checks that every request passes before its body is read, and its id."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.api.access import ANONYMOUS, Access
from paceline.api.errors import error_response
from paceline.api.journal import Entry, log_end
from paceline.cluster.quota import Quota
from paceline.errors import RequestError

MAX_BODY_BYTES = 16 << 20
MAX_BRACKETS = 1 << 20  # each may become an object, at 20 times its size and with the loop held up
MAX_HELD_BYTES = 2 << 30  # for the bodies of all open requests
ITEM_BYTES = 60  # that each item of a list or an object may take once it is parsed
_TOO_NESTED = f"the request's body has over {MAX_BRACKETS} opening brackets and braces"
_TOO_LARGE = f"the request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB"


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._held = Quota(MAX_HELD_BYTES, access.tenants | {ANONYMOUS})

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
            response = error_response(error, scope)
            if "expect" in headers:  # or the next request may be taken for its body
                response.headers["connection"] = "close"
            return await response(scope, receive, send)

        # Others are JSON, whatever `curl -d` calls them. Other sites' forms were refused above.
        is_form = headers.get("content-type", "").lower().startswith("multipart/form-data")
        if is_json := not (is_form and scope["path"].startswith("/v1/images/")):
            scope["headers"] = [(b"content-type", b"application/json"), *scope["headers"]]
        tenant, received, held, scope["brackets"] = scope["tenant"], 0, 0, 0

        async def receive_within_limits() -> Message:
            nonlocal received, held
            message = await receive()
            if body := message.get("body"):
                opened = is_json and body.count(b"[") + body.count(b"{")
                size = len(body) + ITEM_BYTES * (is_json and opened + body.count(b","))
                received += len(body)
                scope["brackets"] += opened
                if received > MAX_BODY_BYTES:
                    raise HTTPException(413, _TOO_LARGE)
                if scope["brackets"] > MAX_BRACKETS:
                    raise HTTPException(413, _TOO_NESTED)
                try:
                    self._held.take(tenant, size)
                except RequestError as error:  # FastAPI lets only its own kind through
                    raise HTTPException(error.status, str(error)) from None
                held += size
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._held.give_back(tenant, held)
