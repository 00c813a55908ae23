"""Look up, pull, else compute: what happens to a request before the scheduler sees it.

Whatever goes wrong with a pull, the request goes on to the scheduler, and computes what is missing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from paceline.engine.sequence import Sequence
from paceline.kv.groups import Window, names_needed, resume_point
from paceline.kv.keys import BLOCK_TOKENS
from paceline.kv.pool import BlockPool
from paceline.protocol import Fetch, Name, Output, Peer

LEASE_SECONDS = 10.0
_PULLING_SHARE, _LEASED_SHARE = 0.5, 0.25  # of the pool, at most

type Origin = Peer | None  # None is the disk


@dataclass(eq=False)
class Pull:
    """Its blocks are its writer's until it comes back, however late that is."""

    origin: Origin
    names: list[Name]
    blocks: list[int]
    deadline: float
    arrived: list[bool] = field(default_factory=list)  # it may stop short
    seconds: float = 0.0


class Puller(Protocol):
    def allowance(self, origin: Origin, blocks: int) -> float | None:
        """The seconds that such a pull may take, or None if computing would be faster."""

    def start(self, pull: Pull) -> None: ...


class Scheduler(Protocol):
    pool: BlockPool
    windows: list[Window]
    running: dict[int, Sequence]  # that take their blocks from the pool

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence_id: int) -> None: ...


@dataclass(eq=False)
class _Lease:
    """What this replica keeps for one attempt, outside the scheduler."""

    expires: float = 0.0
    held: dict[Name, int] = field(default_factory=dict)
    awaited: dict[Pull, list[Name]] = field(default_factory=dict)
    backlog: list[tuple[list[Name], Origin]] = field(default_factory=list)  # awaiting room
    pulled: dict[bytes, Origin] = field(default_factory=dict)
    sequence: Sequence | None = None  # once it is submitted
    renew: bool = False  # when its prompt is computed
    tried_disk: bool = False


class Intake:
    def __init__(
        self,
        scheduler: Scheduler,
        puller: Puller,
        on_disk: Callable[[Name], bool] | None,
        clock: Callable[[], float],
    ) -> None:
        self._scheduler, self._pool, self._windows = scheduler, scheduler.pool, scheduler.windows
        self._puller, self._on_disk, self._clock = puller, on_disk, clock
        self._leases: dict[int, _Lease] = {}
        self._scheduled: dict[int, _Lease] = {}  # until their first output
        self._in_flight: dict[Name, Pull] = {}
        self._pulling = self._leased = 0  # blocks
        self.dropped: list[Pull] = []  # that there was no room for; the caller clears it

    @property
    def waiting(self) -> int:
        return sum(lease.sequence is not None for lease in self._leases.values())

    def fetch(self, order: Fetch) -> None:
        lease = self._renewed(order.id)
        missing = self._gather(lease, order.names)
        if order.peer:
            self._pull(lease, missing, order.peer)

    def submit(self, sequence: Sequence, renew: bool) -> None:
        lease = self._renewed(sequence.id)
        lease.sequence, lease.renew = sequence, renew
        self._advance(sequence.id, lease)

    def cancel(self, attempt: int) -> None:
        self._scheduler.remove(attempt)
        self._scheduled.pop(attempt, None)
        self._end_lease(attempt)

    def finish_pull(self, pull: Pull) -> None:
        self._pulling -= len(pull.blocks)
        arrived = {name for name, whole in zip(pull.names, pull.arrived, strict=False) if whole}
        blocks = []
        for name, block in zip(pull.names, pull.blocks, strict=True):
            blocks.append(self._pool.publish(block, name) if name in arrived else block)
            if self._in_flight.get(name) is pull:
                del self._in_flight[name]
        self._pool.release(reversed(blocks))
        for attempt, lease in list(self._leases.items()):
            if (wanted := lease.awaited.pop(pull, None)) is not None:
                received = [name for name in wanted if name in arrived]
                self._gather(lease, received)
                lease.pulled.update((key, pull.origin) for _, key in received)
                backlog, lease.backlog = lease.backlog, []
                for names, origin in backlog:
                    if origin != pull.origin or len(arrived) == len(pull.names):
                        self._pull(lease, self._gather(lease, names), origin)
                self._advance(attempt, lease)

    def expire(self) -> None:
        """Stop waiting for late pulls, and end the leases that nobody came for."""
        now = self._clock()
        for attempt, lease in list(self._leases.items()):
            lease.awaited = {
                pull: names for pull, names in lease.awaited.items() if now < pull.deadline
            }
            if lease.sequence:
                self._advance(attempt, lease)
            elif now > lease.expires:
                self._end_lease(attempt)

    def note_output(self, output: Output) -> list[Name]:
        """Call it before the next step. Return the blocks for the disk to keep."""
        lease = self._scheduled.pop(output.id, None)
        if not lease or not lease.sequence:
            return []
        keys = lease.sequence.keys
        hits = keys[: output.cached_tokens // BLOCK_TOKENS]
        origins = [lease.pulled[key] for key in hits if key in lease.pulled]
        output.pulled_tokens = BLOCK_TOKENS * len(origins)
        output.disk_tokens = BLOCK_TOKENS * origins.count(None)
        if not lease.renew and not self._on_disk:
            return []
        names = names_needed(self._windows, keys, lease.sequence.prompt_length // BLOCK_TOKENS)
        if lease.renew:
            self._gather(self._renewed(output.id), names)
        return names

    def _renewed(self, attempt: int) -> _Lease:
        lease = self._leases.setdefault(attempt, _Lease())
        lease.expires = self._clock() + LEASE_SECONDS
        return lease

    def _end_lease(self, attempt: int) -> None:
        if lease := self._leases.pop(attempt, None):
            self._leased -= len(lease.held)
            self._pool.release(reversed(lease.held.values()))

    def _gather(self, lease: _Lease, names: list[Name]) -> list[Name]:
        """Hold the blocks that are here, await those on their way, and return the rest."""
        missing, now = [], self._clock()
        for name in names:
            if name in lease.held:
                continue
            if name in self._pool:
                block = self._pool.hold(name)
                if self._leased < self._pool.size * _LEASED_SHARE:
                    lease.held[name], self._leased = block, self._leased + 1
                else:
                    self._pool.release([block])  # which at least makes it the last to be evicted
            elif (pull := self._in_flight.get(name)) and now < pull.deadline:
                lease.awaited.setdefault(pull, []).append(name)
            else:
                missing.append(name)
        return missing

    def _pull(self, lease: _Lease, names: list[Name], origin: Origin) -> None:
        # Each running sequence may need its next blocks at any moment.
        spare = self._pool.available - len(self._scheduler.running) * len(self._windows)
        room = max(0, min(spare, int(self._pool.size * _PULLING_SHARE) - self._pulling))
        if not names or (seconds := self._puller.allowance(origin, len(names))) is None:
            return
        now, names, rest = self._clock(), names[:room], names[room:]
        if names:
            pull = Pull(origin, names, [self._pool.allocate() for _ in names], now + seconds)
            self._pulling += len(names)
            self._in_flight.update(dict.fromkeys(names, pull))
            lease.awaited[pull] = list(names)
            self._puller.start(pull)
        if not rest:
            return
        if ahead := next((it for it in self._in_flight.values() if now < it.deadline), None):
            lease.awaited.setdefault(ahead, [])  # its end makes room for the rest
            lease.backlog.append((rest, origin))
        else:
            self.dropped.append(Pull(origin, rest, [], now))

    def _advance(self, attempt: int, lease: _Lease) -> None:
        """After its peers comes the disk, and then the scheduler."""
        if not (sequence := lease.sequence) or lease.awaited:
            return
        if (on_disk := self._on_disk) and not lease.tried_disk:
            lease.tried_disk, keys = True, sequence.keys
            point = resume_point(
                self._windows,
                sequence.reusable_blocks,
                lambda group, i: (group, keys[i]) in self._pool or on_disk((group, keys[i])),
            )
            self._pull(lease, self._gather(lease, names_needed(self._windows, keys, point)), None)
        if not lease.awaited:
            self._end_lease(attempt)
            self._scheduled[attempt] = lease
            self._scheduler.add(sequence)
