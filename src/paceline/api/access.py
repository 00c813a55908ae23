"""Who may call the server: keys, and with no key, only this machine's own programs and pages."""

import ipaddress
import os
import secrets
import tempfile
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from paceline.errors import RequestError, StartupError

ANONYMOUS = ""
_OPEN_PATHS = frozenset({"/health", "/live", "/docs", "/openapi.json"})
_ADMIN_PATHS = frozenset({"/v1/load_lora_adapter", "/v1/unload_lora_adapter"})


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

    def identify(self, path: str, headers: Headers) -> str:
        """Return the caller's tenant, or refuse the request."""
        if not self._tenants:
            self._require_local(headers)
            return ANONYMOUS
        if path in _OPEN_PATHS:
            return ANONYMOUS
        scheme, _, key = headers.get("authorization", "").partition(" ")
        for given in (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if (tenant := _tenant(given.strip().encode("latin-1"))) in self._tenants:
                if path in _ADMIN_PATHS and tenant != self._admin:
                    raise RequestError("this route needs the key of --admin-key", status=403)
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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def stored_key(path: Path) -> str:
    """The key in an owner-only file, which is made on first use."""
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(dir=path.parent)
            with os.fdopen(descriptor, "w") as file:
                file.write(f"pl1-{secrets.token_urlsafe(32)}\n")
            Path(name).replace(path)
        path.chmod(0o600)
        key = path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"can't keep an API key in {path}: {error}") from error
    if not key:
        raise StartupError(f"{path} is empty: delete it to get a new key")
    return key


def _tenant(key: bytes) -> str:
    return sha256(key).hexdigest()
