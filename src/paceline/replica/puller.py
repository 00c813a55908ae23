"""Runs pulls beside the engine's steps, on a thread for each source, and learns their speeds."""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from paceline.kv.keys import BLOCK_TOKENS
from paceline.kv.sources import PeerSource, Source, move
from paceline.protocol import DISK, Facts, Peer, Pulled
from paceline.replica.intake import Origin, Pull
from paceline.replica.team import Team
from paceline.settings import Network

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
        self,
        facts: Facts,
        tokens_per_second: Callable[[], float],
        team: Team,
        network: Network,
        disk: Source | None,
        on_done: Callable[[Pull], None],
    ) -> None:
        """`on_done` is called on the pull's thread, once nothing more will be written."""
        self._facts, self._pace = facts, tokens_per_second
        self._team, self._network, self._on_done = team, network, on_done
        self._block_bytes = facts.kv_cache_bytes // facts.blocks
        self._lanes: dict[Origin, _Lane] = {None: _Lane(disk)} if disk else {}

    def allowance(self, origin: Origin, blocks: int) -> float | None:
        tokens = blocks * BLOCK_TOKENS / len(self._facts.windows)
        computing = tokens / self._pace()
        lane = self._lanes.get(origin)
        is_known = lane and time.monotonic() - lane.measured < _MEASURE_LASTS_SECONDS
        if lane and is_known and blocks * lane.block_seconds > computing + _SLACK_SECONDS:
            return None
        return max(_MIN_ALLOWANCE_SECONDS, computing)

    def start(self, pull: Pull) -> None:
        if pull.origin and pull.origin not in self._lanes:
            self._lanes[pull.origin] = _Lane(PeerSource(pull.origin, self._network))
        lane = self._lanes[pull.origin]
        lane.thread.submit(self._run, lane, pull)

    def forget(self, peer: Peer) -> None:
        """Let go of a dead peer's memory."""
        if lane := self._lanes.pop(peer, None):
            lane.thread.submit(lane.source.close)
            lane.thread.submit(self._team.forget, peer)
            lane.thread.shutdown(wait=False)

    def describe(self, pull: Pull) -> Pulled:
        whole, source = sum(pull.arrived), pull.origin.name if pull.origin else DISK
        return Pulled(source, whole * self._block_bytes, pull.seconds, whole == len(pull.names))

    def _run(self, lane: _Lane, pull: Pull) -> None:
        started, source = time.monotonic(), lane.source
        try:
            with contextlib.suppress(OSError):
                while (done := len(pull.arrived)) < len(pull.names):
                    if (seconds := pull.deadline - time.monotonic()) <= 0:
                        break
                    some = slice(done, done + source.at_once)
                    copy = partial(self._team.copy, source.peer, seconds=seconds)
                    pull.arrived += move(source, pull.names[some], pull.blocks[some], copy)
            pull.seconds = time.monotonic() - started
            if (whole_blocks := sum(pull.arrived)) * self._block_bytes >= _MEASURABLE_BYTES:
                lane.block_seconds, lane.measured = pull.seconds / whole_blocks, time.monotonic()
        except Exception:  # which its thread's pool would keep to itself
            logging.getLogger("paceline").exception("A pull failed, so its blocks are computed")
        finally:
            self._on_done(pull)
