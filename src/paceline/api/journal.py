"""Recent requests, for the log and the dashboard. It holds none of their text."""

import logging
import re
import secrets
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from starlette.types import Scope

from paceline.cluster.record import Record

log = logging.getLogger("paceline")

_KEPT = 200
_ENDINGS = (
    None,
    "error",
    "abort",
    "length",
    "stop",
)  # the first that any choice has is the request's
_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Entry:
    def __init__(self, given_id: str) -> None:
        self.id = given_id if _SAFE_ID.fullmatch(given_id) else f"req_{secrets.token_hex(8)}"
        self.tenant, self.route, self.status = "", "", 500
        self.model: str | None = None
        self.records: Sequence[Record] = ()
        self._time, self._began = time.time(), time.monotonic()
        self._final: dict[str, Any] | None = None

    def describe(self) -> dict[str, Any]:
        return self._final or self._summary()

    def close(self) -> dict[str, Any]:
        self._final, self.records = self._summary(), ()
        return self._final

    def _summary(self) -> dict[str, Any]:
        records = self.records
        # As in the usage, a prompt counts once, as the choice that came to it first found it.
        firsts = {
            id(it.prompt): it for it in sorted(records, key=lambda it: -it.cached_tokens)
        }.values()
        endings = {it.ending for it in records if it.route or it.ending}
        first = min((it.first_output for it in records if it.first_output), default=None)
        return {
            "id": self.id,
            "time": self._time,
            "route": self.route,
            "model": self.model,
            "state": next((it or "running" for it in _ENDINGS if it in endings), "running"),
            "replica": records[0].replica if records else None,
            "migrations": next((it.route for it in records if len(it.route) > 1), [])[:16],
            "prompt_tokens": sum(len(it.prompt.tokens) for it in firsts),
            "cached_tokens": sum(it.cached_tokens for it in firsts),
            "pulled_tokens": sum(it.pulled_tokens for it in firsts),
            "disk_tokens": sum(it.disk_tokens for it in firsts),
            "output_tokens": sum(len(it.output) for it in records),
            "first_token_seconds": first and first - self._began,
            "seconds": time.monotonic() - self._began,
        }


class Journal:
    def __init__(self) -> None:
        self._entries: deque[Entry] = deque(maxlen=_KEPT)

    def recent(self, tenant: str | None) -> list[dict[str, Any]]:
        """Newest first. None gives everyone's."""
        return [it.describe() for it in reversed(self._entries) if tenant in (None, it.tenant)]

    def begin(self, scope: Scope, model: str, records: Sequence[Record]) -> None:
        entry: Entry = scope["entry"]
        entry.tenant, entry.route = scope["tenant"], scope["route"].path
        entry.model, entry.records = model, records
        self._entries.append(entry)


def track(scope: Scope, model: str, records: Sequence[Record]) -> None:
    """Once they have been submitted."""
    scope["app"].state.journal.begin(scope, model, records)


def log_end(scope: Scope) -> None:
    """Only our own words go there: the route's pattern, and not the path that was asked for."""
    entry: Entry = scope["entry"]
    route = getattr(scope.get("route"), "path", "-")
    line = f"{entry.id} {scope['method']} {route} {entry.status}"
    if entry.model:
        it = entry.close()
        replicas = ">".join(it["migrations"]) or it["replica"]
        line += (
            f" {it['state']} model={it['model']} replica={replicas}"
            f" prompt={it['prompt_tokens']} cached={it['cached_tokens']}"
            f" pulled={it['pulled_tokens']} output={it['output_tokens']} {it['seconds']:.2f}s"
        )
    log.info("%s", line)
