"""The limit on requests in flight, and each key's share of it."""

from collections.abc import Iterable

from paceline.errors import RequestError


class Quota:
    """Half of the places are kept for tenants in equal parts. The rest go to whoever comes."""

    def __init__(self, limit: int, tenants: Iterable[str]) -> None:
        self._limit = limit
        self._used = dict.fromkeys(tenants, 0)

    def take(self, tenant: str, count: int) -> None:
        others = [used for name, used in self._used.items() if name != tenant]
        if count > (most := self._limit - self._kept * len(others)):
            raise RequestError(
                f"the request asks for {count} choices; the limit is {most}", param="n"
            )
        if self._used[tenant] + count + sum(max(used, self._kept) for used in others) > self._limit:
            message = "the queue is full; try again shortly"
            raise RequestError(message, status=429, code="rate_limit_exceeded")
        self._used[tenant] += count

    def lower(self, limit: int) -> None:
        self._limit = min(self._limit, limit)

    @property
    def _kept(self) -> int:
        tenants = len(self._used)
        return max(self._limit // (2 * tenants), int(self._limit >= tenants))

    def give_back(self, tenant: str, count: int = 1) -> None:
        self._used[tenant] -= count
