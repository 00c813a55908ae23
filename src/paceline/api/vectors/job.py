"""One request's texts, each of which becomes a vector or a score."""

import asyncio
import contextlib
from collections.abc import Sequence

from fastapi import Request

from paceline.api.errors import hung_up
from paceline.api.hosting.served import ServedModel
from paceline.api.journal import track
from paceline.cluster.record import Record, TokenChain
from paceline.errors import RequestError
from paceline.protocol import Output, Sampling

_AT_ONCE = 64  # for each replica: enough to fill its steps, and few enough to let others in


class VectorJob:
    def __init__(
        self, model: ServedModel, texts: Sequence[tuple[TokenChain, Sampling]], tenant: str
    ) -> None:
        self._deployment, self._dispatcher = model.deployment, model.deployment.dispatcher
        self.records = [Record(*text, 0, tenant, self) for text in texts]
        self._unsent = self.records[::-1]
        self._vectors: dict[Record, bytes] = {}
        self._ended = asyncio.get_running_loop().create_future()

    async def run(self, request: Request) -> list[bytes]:
        # The body has been read, so the only message left to come is the disconnection.
        hang_up = asyncio.ensure_future(request.receive())
        hang_up.add_done_callback(lambda _: self.abort(hung_up()))
        try:
            self._send_next()
            track(request.scope, self._deployment.name, self.records)
            with contextlib.suppress(RequestError):  # a queue with little room only slows it down
                for _ in range(_AT_ONCE * len(self._deployment.replicas) - 1):
                    self._send_next()
            if error := await self._ended:
                raise error
        finally:
            hang_up.cancel()
        return [self._vectors[record] for record in self.records]

    def on_placed(self) -> None:
        pass

    def on_output(self, record: Record, output: Output) -> None:
        self._vectors[record] = output.vector
        if len(self._vectors) == len(self.records) and not self._ended.done():
            self._ended.set_result(None)
        self._send_next()  # into the place that has just been given back

    def abort(self, error: RequestError) -> None:
        self._unsent.clear()
        self._dispatcher.cancel(self.records, "abort")
        if not self._ended.done():
            self._ended.set_result(error)

    def _send_next(self) -> None:
        if self._unsent:
            self._dispatcher.submit(self._unsent[-1:])
            self._unsent.pop()
