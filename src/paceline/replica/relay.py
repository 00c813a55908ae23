"""Activations from one pipeline stage to the next, over `torch.distributed`."""

from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.distributed import PrefixStore, ProcessGroupGloo, Store, Work  # type: ignore[attr-defined]

from paceline.errors import one_line
from paceline.protocol import Shape
from paceline.replica.board import Board

_CONNECT_TIME = timedelta(seconds=30)
_FOR_EVER = timedelta(days=365)  # the gateway tells a stuck step from a long one, by its progress


class GlooRelay:
    """Each rank is linked to its counterparts in the other stages."""

    def __init__(self, board: Board, shape: Shape, rank: int, host: str) -> None:
        self._stages, self._stage = shape.pp, shape.pp - 1 - rank // shape.tp
        options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [ProcessGroupGloo.create_device(hostname=host)]  # it binds only this
        options._timeout, options._threads = _CONNECT_TIME, 1
        self._store = _BoardStore(board)  # the library keeps only half of it alive
        store = PrefixStore(f"relay {rank % shape.tp}", self._store)
        try:
            self._group: Any = ProcessGroupGloo(store, self._stage, shape.pp, options)
        except RuntimeError as error:
            raise ConnectionError(one_line(error)) from error
        self._sending: deque[Work] = deque()

    def expect(self, rows: int, width: int) -> Callable[[], torch.Tensor | None]:
        if self._stage == 0:
            return lambda: None
        # NumPy's memory, since glibc is bad at reusing PyTorch's aligned allocations.
        x = torch.from_numpy(np.empty((rows, width), np.float32))
        arrival = _linked(self._group.recv, [x], self._stage - 1, 0)

        def wait() -> torch.Tensor:
            _linked(arrival.wait, _FOR_EVER)
            return x

        return wait

    def hand_over(self, x: torch.Tensor) -> None:
        if self._stage == self._stages - 1:
            return
        copy = torch.from_numpy(x.numpy().copy())  # the next run overwrites it
        self._sending.append(_linked(self._group.send, [copy], self._stage + 1, 0))
        if len(self._sending) > self._stages + 1:
            _linked(self._sending.popleft().wait, _FOR_EVER)


def _linked(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except RuntimeError as error:
        raise ConnectionError("a stage is gone") from error


class _BoardStore(Store):
    """The library's own stores would listen on a port, for anyone, or need a shared folder."""

    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board = board

    def set(self, key: str, value: Any) -> None:
        self._board.post(key, value)

    def get(self, key: str) -> bytes:
        return self._board.read(key)

    def wait(self, keys: list[str], *_: object) -> None:
        for key in keys:
            self._board.read(key)
