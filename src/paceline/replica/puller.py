"""Runs pulls beside the engine's steps, on a thread for each source, and learns their speeds."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from paceline.engine.engine import Engine
from paceline.kv.disk import Disk
from paceline.kv.keys import BLOCK_TOKENS
from paceline.kv.peer import PeerSource
from paceline.kv.store import Source
from paceline.protocol import DISK, Peer, Pulled
from paceline.replica.intake import Origin, Pull

_MIN_ALLOWANCE_SECONDS = 3.0
_SLACK_SECONDS = 0.1  # in a pull's favour, since it leaves the cores to other requests
_MEASURE_LASTS_SECONDS = 30  # after which a slow source gets another chance
_MEASURABLE_BYTES = 1 << 20


@dataclass
class _Lane:
    source: Source
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "pull"))
    block_seconds: float = 0.0
    measured: float = 0.0


class ThreadedPuller:
    def __init__(
        self, engine: Engine, secret: bytes, disk: Disk | None, on_done: Callable[[Pull], None]
    ) -> None:
        """`on_done` is called on the pull's thread, once nothing more will be written."""
        self._engine, self._store, self._secret, self._on_done = (
            engine,
            engine.store,
            secret,
            on_done,
        )
        self._lanes: dict[Origin, _Lane] = {None: _Lane(disk)} if disk else {}

    def allowance(self, origin: Origin, blocks: int) -> float | None:
        tokens = blocks * BLOCK_TOKENS / len(self._engine.facts.windows)
        computing = tokens / self._engine.pacer.tokens_per_second
        lane = self._lanes.get(origin)
        is_known = lane and time.monotonic() - lane.measured < _MEASURE_LASTS_SECONDS
        if lane and is_known and blocks * lane.block_seconds > computing + _SLACK_SECONDS:
            return None
        return max(_MIN_ALLOWANCE_SECONDS, computing)

    def start(self, pull: Pull) -> None:
        if pull.origin and pull.origin not in self._lanes:
            self._lanes[pull.origin] = _Lane(PeerSource(pull.origin.address, self._secret))
        lane = self._lanes[pull.origin]
        lane.thread.submit(self._run, lane, pull)

    def forget(self, peer: Peer) -> None:
        """Let go of a dead peer's memory."""
        if lane := self._lanes.pop(peer, None):
            lane.thread.submit(lane.source.close)
            lane.thread.shutdown(wait=False)

    def describe(self, pull: Pull) -> Pulled:
        whole, source = sum(pull.arrived), pull.origin.name if pull.origin else DISK
        return Pulled(source, whole * self._store.stride, pull.seconds, whole == len(pull.names))

    def _run(self, lane: _Lane, pull: Pull) -> None:
        store = self._store
        try:
            store.memory.commit((max(pull.blocks) + 1) * store.stride)
            started = time.monotonic()
            with contextlib.suppress(OSError):
                if started < pull.deadline:
                    for whole in lane.source.read(pull.names, list(map(store.view, pull.blocks))):
                        pull.arrived.append(whole)
                        if time.monotonic() > pull.deadline:
                            break
            pull.seconds = time.monotonic() - started
            if (whole_blocks := sum(pull.arrived)) * store.stride >= _MEASURABLE_BYTES:
                lane.block_seconds, lane.measured = pull.seconds / whole_blocks, time.monotonic()
        finally:
            self._on_done(pull)
