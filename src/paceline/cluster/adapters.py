"""Keeps every member supplied with the adapters that are listed or still in use."""

from collections import Counter
from collections.abc import Sequence

from paceline.cluster.member import Member
from paceline.errors import RequestError
from paceline.models.peft import Adapter
from paceline.protocol import MAX_ADAPTERS, SetAdapter


class LiveAdapters:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._live: dict[bytes, SetAdapter] = {}
        self._holders: Counter[bytes] = Counter()
        self._free = list(range(MAX_ADAPTERS, 0, -1))

    def slot_of(self, adapter: Adapter | None) -> int:
        return self._live[adapter.key].slot if adapter else 0

    def hold(self, adapter: Adapter) -> None:
        if adapter.key not in self._live:
            if not self._free:
                raise RequestError(
                    f"{MAX_ADAPTERS} adapters are loaded or in use, which is the limit"
                )
            self._live[adapter.key] = order = SetAdapter(self._free.pop(), adapter.modules)
            self._tell(order)
        self._holders[adapter.key] += 1

    def release(self, adapter: Adapter) -> None:
        """After the attempts that used it have been cancelled."""
        self._holders[adapter.key] -= 1
        if not self._holders[adapter.key]:
            del self._holders[adapter.key]
            self._free.append(slot := self._live.pop(adapter.key).slot)
            self._tell(SetAdapter(slot, {}))

    def supply(self, newcomer: Member) -> None:
        for order in self._live.values():
            newcomer.send(order)

    def _tell(self, order: SetAdapter) -> None:
        for member in self._members:
            member.send(order)
