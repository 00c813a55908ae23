"""One rank's share of each step. Every rank runs the same steps, in the same order."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch

from paceline.kernels.ops import Batch, Forward, Int32s, Ops
from paceline.kv.store import Store
from paceline.models.model import Model
from paceline.protocol import SetAdapter, Step

if TYPE_CHECKING:
    from paceline.models.vision.tower import Tower

_HEADROOM_BLOCKS, _HEADROOM_BYTES = 512, 1 << 30


class Relay(Protocol):
    """Carries activations from the stage before, and to the next."""

    def expect(self, rows: int, width: int) -> Callable[[], torch.Tensor | None]:
        """Begin to receive, and return what waits for the result."""

    def hand_over(self, x: torch.Tensor) -> None: ...


class Stage:
    def __init__(
        self,
        ops: Ops,
        forward: Forward,
        store: Store,
        model: Model,
        relay: Relay | None,
        tower: Tower | None,
    ) -> None:
        self.ops, self.store, self.tower = ops, store, tower
        self._forward, self._width, self._relay = forward, model.architecture.hidden, relay
        self.pooler, self._sites, self.is_captured = model.pooler, model.sites, model.is_captured
        self._coming: deque[tuple[Batch, Callable[[], torch.Tensor | None] | None]] = deque()
        self._touched_blocks = 0
        self._is_silent, self._is_running = model.attends_in_pytorch, False
        self.began = 0.0  # the last run, once it had its input

    def progress(self) -> int:
        """As that of `Ops`."""
        return self.ops.progress() + int(time.process_time()) * (
            self._is_silent and self._is_running
        )

    def expect(self, step: Step) -> None:
        """One thread may call this while another runs the steps before."""
        arrays: dict[str, Int32s] = {
            name: np.frombuffer(data, np.int32) for name, data in step.arrays.items()
        }
        arrays["block_tables"] = arrays["block_tables"].reshape(len(self.store.part.slots), -1)
        embeddings = None
        if step.embeddings:
            embeddings = torch.frombuffer(bytearray(step.embeddings), dtype=self.ops.dtype)
            embeddings = embeddings.view(-1, self._width)
        batch = Batch(**arrays, carried=None, embeddings=embeddings)
        self._touched_blocks = step.touched_blocks
        carried = self._relay.expect(len(batch.tokens), self._width) if self._relay else None
        self._coming.append((batch, carried))

    def run(self) -> torch.Tensor:
        """Run the oldest step that is expected. In the last stage the result is its logits."""
        batch, carried = self._coming.popleft()
        self.store.commit(self._touched_blocks)
        if carried:
            batch = replace(batch, carried=carried())
        self.began, self._is_running = time.perf_counter(), True
        result = self._forward(batch)
        self._is_running = False
        if self._relay:
            self._relay.hand_over(result)
        return result

    def set_adapter(self, order: SetAdapter) -> None:
        assert self._sites
        self._sites.set_adapter(order.slot, order.modules)

    def use_idle_moment(self) -> bool:
        """Take a little of the memory that the next blocks will need. False if none is wanted.

        A virtual machine can take seconds a gigabyte to hand over fresh pages.
        """
        ahead = min(_HEADROOM_BLOCKS, -(-_HEADROOM_BYTES // self.store.stride))
        return self.store.commit_more(self._touched_blocks + ahead)
