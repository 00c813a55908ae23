"""Finds stop strings in a text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopFilter:
    """Holds back only what could still become a stop string."""

    def __init__(self, stops: Iterable[str], keep_stop: bool = False) -> None:
        self._stops, self._keep_stop = sorted(stops), keep_stop
        self._held = ""
        self.stop: str | None = None  # that was found

    def feed(self, piece: str, armed: bool = True) -> str:
        """Return the text that is now safe to show. Unless `armed`, no stop can end here."""
        if not self._stops:
            return piece
        text, old = self._held + piece, len(self._held)
        if armed:
            starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
            # The stop that ends first, since that is where generation would have ended.
            if matches := [(start + len(stop), start) for start, stop in starts if start >= 0]:
                end, start = min(matches)
                self._held, self.stop = "", text[start:end]
                return text[: end if self._keep_stop else start]
        safe = next((i for i in range(len(text)) if self._begins_a_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
