"""Who may call the server: keys, and with no key, only this machine's own programs and pages."""

import ipaddress
from collections.abc import Iterable
from hashlib import sha256
from urllib.parse import urlsplit

from fastapi import Depends, Request
from starlette.datastructures import Headers

from paceline.errors import RequestError

ANONYMOUS = ""
_OPEN_PATHS = frozenset({"/", "/health", "/live", "/docs", "/openapi.json", "/v1/cluster/auth"})
PAGE_FILES = "/dashboard/"


class Access:
    def __init__(
        self, keys: Iterable[str], admin_key: str | None, allowed_origins: Iterable[str]
    ) -> None:
        """`keys` include the admin's."""
        # Looking up digests, not keys, leaves nothing to learn from the time that it takes.
        self._tenants = {_tenant(key.encode()) for key in keys}
        self._admin = admin_key and _tenant(admin_key.encode())
        self.allowed_origins = list(allowed_origins)

    @property
    def tenants(self) -> set[str]:
        return self._tenants or {ANONYMOUS}

    @property
    def has_keys(self) -> bool:
        return bool(self._tenants)

    def is_admin(self, tenant: str) -> bool:
        return not self.has_keys or tenant == self._admin

    def identify(self, path: str, headers: Headers) -> str:
        """Return the caller's tenant, or refuse the request."""
        if not self._tenants:
            self._require_local(headers)
            return ANONYMOUS
        if path in _OPEN_PATHS or path.startswith(PAGE_FILES):
            return ANONYMOUS
        scheme, _, key = headers.get("authorization", "").partition(" ")
        for given in (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if (tenant := _tenant(given.strip().encode("latin-1"))) in self._tenants:
                return tenant
        message = "a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise RequestError(message, status=401, code="invalid_api_key")

    def _require_local(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        # Another name here is how a page that rebinds its DNS name to this machine would look.
        if not is_loopback(name):
            message = f"the Host {host!r} is not this machine's; set --api-key to serve other names"
            raise RequestError(message, status=403)
        allowed = {None, f"http://{host}", f"https://{host}", *self.allowed_origins}
        if origin not in allowed and "*" not in allowed:
            message = f"pages from {origin!r} may not call this server; see --allowed-origins"
            raise RequestError(message, status=403)


def is_admin(request: Request) -> bool:
    return request.app.state.access.is_admin(request.scope["tenant"])


async def _require_admin(request: Request) -> None:
    if not is_admin(request):
        message = "this route needs the key that the server was given as --admin-key"
        raise RequestError(f"{message}, if it was given one", status=403)


ADMIN_ONLY = [Depends(_require_admin)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tenant(key: bytes) -> str:
    return sha256(key).hexdigest()
