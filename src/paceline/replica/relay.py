"""Activations from one pipeline stage to the next, over `torch.distributed`."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from paceline.kernels.device import Cuda, Device
from paceline.replica.groups import FOR_EVER, Groups
from paceline.settings import Shape


class GroupRelay:
    """Each rank is linked to its counterparts in the other stages."""

    def __init__(self, groups: Groups, shape: Shape, rank: int, device: Device | None) -> None:
        self._stages, self._stage = shape.pp, shape.pp - 1 - rank // shape.tp
        self._gpu = device if isinstance(device, Cuda) else None
        self._group = groups.join(f"relay {rank % shape.tp}", self._stage, shape.pp)
        self._sending: deque[Any] = deque()

    def expect(self, rows: int, width: int) -> Callable[[], torch.Tensor | None]:
        if self._stage == 0:
            return lambda: None
        if gpu := self._gpu:  # NCCL's calls must keep their order, so they wait for the step's turn
            return lambda: self._receive(torch.empty(rows, width, device=gpu.place))()
        # NumPy's memory, since glibc is bad at reusing PyTorch's aligned allocations.
        return self._receive(torch.from_numpy(np.empty((rows, width), np.float32)))

    def hand_over(self, x: torch.Tensor) -> None:
        if self._stage == self._stages - 1:
            return
        # The next run overwrites it.
        copy = x.to(self._gpu.place, copy=True) if self._gpu else torch.from_numpy(x.numpy().copy())
        self._sending.append(_linked(self._group.send, [copy], self._stage + 1, 0))
        if len(self._sending) > self._stages + 1:
            self._await(self._sending.popleft())

    def _receive(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        arrival = _linked(self._group.recv, [x], self._stage - 1, 0)

        def wait() -> torch.Tensor:
            self._await(arrival)
            return x

        return wait

    def _await(self, work: Any) -> None:
        """With no time limit, NCCL makes only the GPU wait."""
        _linked(work.wait, *([] if self._gpu else [FOR_EVER]))


def _linked(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except RuntimeError as error:
        raise ConnectionError("a stage is gone") from error
