"""One request's work at the replicas, whatever kind of answer it makes."""

import asyncio
from abc import ABC, abstractmethod

from paceline.api.hosting.served import Served
from paceline.cluster.record import Record
from paceline.errors import RequestError


class BaseJob[Part](ABC):
    """The records of one request, and the parts of their answers that have not been sent."""

    def __init__(self, model: Served, records: list[Record]) -> None:
        self.records, self._dispatcher = records, model.deployment.dispatcher
        self.model_name = model.name
        self._indexes = {record: index for index, record in enumerate(records)}
        self._unfinished = len(records)
        self._error: RequestError | None = None
        self.news = asyncio.Event()

    @property
    def ended(self) -> bool:
        return not self._unfinished or self._error is not None

    def start(self) -> None:
        self._dispatcher.submit(self.records)

    def abort(self, error: RequestError) -> None:
        """End whatever is still running."""
        self._dispatcher.cancel(self.records, "abort")
        if not self.ended:
            self._error = error
        self.news.set()

    def take(self) -> list[tuple[int, Part]]:
        """What is new in each choice, by its index."""
        self.news.clear()
        if self._error:
            raise self._error
        return self._take_new()

    def on_placed(self) -> None:
        self.news.set()

    @abstractmethod
    def is_slow_to_spell(self, parts: list[tuple[int, Part]]) -> bool:
        """Enough to hold up other streams."""

    @abstractmethod
    def _take_new(self) -> list[tuple[int, Part]]: ...
