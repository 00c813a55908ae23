"""Moves blocks through NIXL, which finds RDMA or NVLink where there is any.

Whoever reaches its ports can read and write the store: it has no authentication.
"""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.errors import explained, one_line
from paceline.kv.store import Store, Window, runs_of
from paceline.kv.wire import NixlCard
from paceline.protocol import Move, Part
from paceline.settings import LOOPBACK

_POLL_SECONDS = 0.0002
_IDLE_MICROSECONDS = 10_000  # its thread wakes for any event, and by default would spin


class NixlPort:
    def __init__(self, store: Store, host: str) -> None:
        if host == LOOPBACK:  # by default it listens on every interface
            os.environ["UCX_NET_DEVICES"] = "lo"
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        self.store, self._lock = store, threading.Lock()
        with explained("--kv-transport nixl can't start"):
            import nixl

            settings = nixl.nixl_agent_config(prog_thread_delay_us=_IDLE_MICROSECONDS)
            self._agent = nixl.nixl_agent(secrets.token_hex(8), settings)
            whole = store.address, store.blocks * store.stride, store.gpu or 0, ""
            self._agent.register_memory([whole], _kind(store.gpu))
            self.card = NixlCard(self._agent.get_agent_metadata(), store.address, store.gpu)

    def open(self, card: NixlCard, part: Part) -> Window:
        return _NixlWindow(self, self.call("add_remote_agent", card.metadata), card, part)

    def call(self, method: str, *arguments: object) -> Any:
        try:
            with self._lock:
                return getattr(self._agent, method)(*arguments)
        except Exception as error:  # its errors have no common class
            raise ConnectionError(f"NIXL: {one_line(error)}") from error


class _NixlWindow(NamedTuple):
    port: NixlPort
    name: str
    card: NixlCard
    part: Part

    def copy(self, moves: list[Move], part: Part) -> Iterator[None]:
        call, ours = self.port.call, self.port.store
        sources, destinations, size = runs_of(moves, part, self.part, ours.part)

        def describe(addresses: NDArray[np.int64], gpu: int | None) -> object:
            rows = np.stack(np.broadcast_arrays(addresses, size, gpu or 0), 1).astype(np.uint64)
            return call("get_xfer_descs", rows, _kind(gpu))

        here = describe(ours.address + destinations, ours.gpu)
        there = describe(self.card.address + sources, self.card.gpu)
        transfer = call("initialize_xfer", "READ", here, there, self.name)
        try:
            # With no deadline, since it could go on writing. A frozen peer is soon killed.
            state = call("transfer", transfer)
            while state == "PROC":
                time.sleep(_POLL_SECONDS)
                state = call("check_xfer_state", transfer)
        finally:
            call("release_xfer_handle", transfer)
        if state != "DONE":
            raise ConnectionError("a NIXL transfer failed")
        yield from [None] * len(moves)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.port.call("remove_remote_agent", self.name)


def _kind(gpu: int | None) -> str:
    return "DRAM" if gpu is None else "VRAM"
