"""Decides which tokens each step computes, and which blocks they go to. It holds no tensors."""

from array import array
from collections import deque
from itertools import islice

from paceline.engine.sequence import Sequence
from paceline.engine.speculation import MAX_GUESSES
from paceline.fairness import in_turns
from paceline.kv.groups import Window, first_needed, names_needed, peak_blocks, resume_point
from paceline.kv.keys import BLOCK_TOKENS, blocks_for
from paceline.kv.pool import BlockPool
from paceline.protocol import MAX_CHUNK, Name

type Plan = dict[Sequence, int]  # how many tokens of each

_MAX_OVERTAKES = 32  # after so many, a sequence that waits for blocks holds up the queue
_MAX_MISFITS = 16  # looked at in a step


class Scheduler:
    """A step is in flight from `schedule` to `land`, and its blocks stay held that long."""

    def __init__(
        self,
        pool: BlockPool,
        windows: list[Window],
        max_running: int,
        stages: int = 1,
        largest_chunk: int = MAX_CHUNK,
        chunk: int = MAX_CHUNK,
    ) -> None:
        self.pool, self.windows, self._max_running = pool, windows, max_running
        self.stages, self._largest_chunk, self._chunk = stages, largest_chunk, chunk
        self.in_flight: deque[Plan] = deque()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: dict[int, Sequence] = {}
        self.preemptions = 0
        self._trial_turn = False

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence

    def remove(self, sequence_id: int) -> None:
        """Finish or cancel a sequence, if it is still here."""
        self.waiting.pop(sequence_id, None)
        if (sequence := self.running.pop(sequence_id, None)) and not sequence.in_flight:
            self._release(sequence)

    def schedule(self, budget: int, least_chance: float = 1) -> Plan:
        """Plan a step: streams' next tokens, and up to `budget` tokens of prompts.

        A step of streams alone also gets the guesses that have `least_chance` of being right.
        """
        if len(self.in_flight) >= self.stages or any(next(iter(it)).alone for it in self.in_flight):
            return {}
        self._admit()
        plan = self._choose(min(budget, self._chunk))
        self._commit(plan)
        if least_chance < 1 and all(it.has_output and it.uncomputed == 1 for it in plan):
            self._add_guesses(plan, least_chance)
        return plan

    def schedule_ahead(self) -> Plan:
        """Behind one step of streams in flight, plan a step of the tokens that it will give them.

        It plans none if anything else could run, since that would then have to wait longer.
        """
        (before,) = self.in_flight
        self._admit()
        if any(sequence not in before for sequence in self.running.values()):
            return {}
        plan = {it: 1 for it in self.running.values() if it.generated + 1 < it.sampling.max_tokens}
        self._commit(plan)
        return plan

    def land(self) -> list[Sequence]:
        """Record that the oldest step is computed. Return those in it that are still running."""
        running = []
        for sequence, count in self.in_flight.popleft().items():
            sequence.in_flight -= count
            if self.running.get(sequence.id) is sequence:
                self._advance(sequence, count)
                running.append(sequence)
            elif not sequence.in_flight:
                self._release(sequence)
        return running

    def confirm(self, sequence: Sequence) -> None:
        """Record that its newest token was guessed in the step that has just landed."""
        self._advance(sequence, 1)

    def _commit(self, plan: Plan) -> None:
        """Put in flight as much of it as there is room for."""
        for sequence in list(self.running.values()):
            if sequence in plan:
                self._make_room(sequence, plan)
        for sequence, count in plan.items():
            sequence.in_flight += count
            sequence.guesses = []
        if plan:
            self.in_flight.append(plan)

    def _add_guesses(self, plan: Plan, least_chance: float) -> None:
        """They take no block that another sequence may need."""
        left = MAX_GUESSES
        spare = self.pool.available // len(self.windows) - len(self.running)
        if any(it.uncomputed > 1 for it in self.running.values()) or self.waiting:
            spare = 0
        for sequence in plan:
            blocks, length = len(sequence.tables[0]), len(sequence.tokens)
            room = (blocks + (spare > 0)) * BLOCK_TOKENS - length
            most = min(left, room, sequence.sampling.max_tokens - sequence.generated - 1)
            sequence.guesses = list(
                islice(sequence.guesser.guesses(sequence.tokens, least_chance), most)
            )
            left -= len(sequence.guesses)
            if blocks_for(length + len(sequence.guesses)) > blocks:
                spare -= 1
                for table in sequence.tables:
                    table.append(self.pool.allocate())

    def _choose(self, budget: int) -> Plan:
        together = [it for it in self.running.values() if not it.alone]
        suspect = next((it for it in self.running.values() if it.alone and it.unplanned), None)
        is_trial = suspect is not None and not (self._trial_turn and together)
        if is_trial and self.in_flight:
            return {}
        self._trial_turn = is_trial
        if suspect and is_trial:
            return self._share([suspect], budget)
        # Streams are spread over as many steps as there are stages, which keeps all of those busy.
        streams = [it for it in together if it.uncomputed == 1]
        due = [it for it in streams if it.unplanned][: -(-len(streams) // self.stages)]
        prompts = [it for it in together if it.uncomputed > 1 and it.unplanned]
        return dict.fromkeys(due, 1) | self._share(prompts, budget)

    def _share(self, prompts: list[Sequence], budget: int) -> Plan:
        """Tokens that see each other may take a step past its budget, up to the largest chunk."""
        plan: Plan = {}
        taken = scored = 0
        for sequence, wanted in _divide(prompts, budget).items():
            # Each such row takes a vocabulary of logits, so no step has more than a CPU's would.
            is_scored = sequence.sampling.prompt_logprobs is not None
            if is_scored and (wanted := min(wanted, MAX_CHUNK - scored)) <= 0:
                continue
            count = sequence.whole_count(wanted)
            if taken < budget and taken + count <= self._largest_chunk:
                plan[sequence], taken, scored = count, taken + count, scored + count * is_scored
        return plan

    def _advance(self, sequence: Sequence, count: int) -> None:
        before, after = sequence.computed, sequence.computed + count
        sequence.computed = after
        for group, (window, table) in enumerate(zip(self.windows, sequence.tables, strict=True)):
            for index in range(
                before // BLOCK_TOKENS, min(after // BLOCK_TOKENS, len(sequence.keys))
            ):
                name = group, sequence.keys[index]
                # A step in flight reads this very block, so it can't be given up for a twin.
                if not (sequence.in_flight and name in self.pool):
                    table[index] = self.pool.publish(table[index], name)
            if window:
                self.pool.release(table[first_needed(window, before) : first_needed(window, after)])

    def _admit(self) -> None:
        if not self.waiting or len(self.running) >= self._max_running:
            return
        promised = sum(self._still_needs(sequence) for sequence in self.running.values())
        coming = {key for sequence in self.running.values() for key in _unfinished_keys(sequence)}
        misfits: list[Sequence] = []
        for sequence in in_turns(self.waiting.values(), self.running.values()):
            if len(self.running) >= self._max_running or len(misfits) >= _MAX_MISFITS:
                return
            if sequence.awaited_key in coming or not sequence.is_ready:
                continue
            hit, names = self._look_up(sequence)
            if hit < sequence.reusable_blocks and sequence.keys[hit] in coming:
                sequence.awaited_key = sequence.keys[hit]
                continue
            shared = sum(self.pool.is_held(name) for name in names)
            if promised + self._peak(sequence) - shared > self.pool.available:
                if sequence.overtaken >= _MAX_OVERTAKES:
                    return
                misfits.append(sequence)
                continue
            self._start(sequence, hit)
            promised += self._still_needs(sequence)
            coming.update(_unfinished_keys(sequence))
            for misfit in misfits:
                misfit.overtaken += 1

    def _look_up(self, sequence: Sequence) -> tuple[int, list[Name]]:
        """How many blocks it can skip, and the cached blocks that it would then hold."""
        keys = sequence.keys
        hit = resume_point(
            self.windows,
            sequence.reusable_blocks,
            lambda group, index: (group, keys[index]) in self.pool,
        )
        return hit, names_needed(self.windows, keys, hit)

    def _start(self, sequence: Sequence, hit: int) -> None:
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        sequence.computed, sequence.overtaken = hit * BLOCK_TOKENS, 0
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        for group, window in enumerate(self.windows):
            first = first_needed(window, sequence.computed)
            held = [self.pool.hold((group, key)) for key in sequence.keys[first:hit]]
            sequence.tables.append(array("i", [0] * first + held))

    def _make_room(self, sequence: Sequence, plan: Plan) -> None:
        """Give it blocks for its planned tokens, preempting the youngest: itself, in the end."""
        end = sequence.planned + plan[sequence]
        missing = blocks_for(end) - len(sequence.tables[0])
        while missing * len(self.windows) > self.pool.available:
            if next(reversed(self.running.values())).in_flight:
                del plan[sequence]  # until that has landed
                return
            _, youngest = self.running.popitem()
            self._release(youngest)
            self.waiting = {youngest.id: youngest} | self.waiting
            self.preemptions += 1
            plan.pop(youngest, None)
            if youngest is sequence:
                return
        for table in sequence.tables:
            table.extend(self.pool.allocate() for _ in range(missing))

    def _release(self, sequence: Sequence) -> None:
        # Last blocks first: a prefix is of no use without its beginning.
        firsts = [first_needed(window, sequence.computed) for window in self.windows]
        self.pool.release(
            table[index]
            for index in reversed(range(min(firsts), len(sequence.tables[0])))
            for table, first in zip(sequence.tables, firsts, strict=True)
            if index >= first
        )
        sequence.tables, sequence.computed = [], 0

    def _peak(self, sequence: Sequence) -> int:
        return peak_blocks(self.windows, len(sequence.tokens), self._chunk)

    def _still_needs(self, sequence: Sequence) -> int:
        """Blocks that a running sequence will take to compute the tokens that it knows."""
        length = len(sequence.tables[0])
        held = sum(length - first_needed(window, sequence.computed) for window in self.windows)
        unallocated = max(0, blocks_for(len(sequence.tokens)) - length) * len(self.windows)
        return min(unallocated, max(0, self._peak(sequence) - held))


def _divide(prompts: list[Sequence], budget: int) -> Plan:
    if not prompts:
        return {}
    # Short prompts go first, but can't starve the oldest.
    oldest = prompts[0]
    plan = {oldest: min(oldest.unplanned, max(1, budget // 4))}
    left = budget - plan[oldest]
    for sequence in sorted(prompts, key=lambda sequence: sequence.unplanned):
        if not left:
            break
        planned = plan.get(sequence, 0)
        plan[sequence] = min(sequence.unplanned, planned + left)
        left -= plan[sequence] - planned
    return plan


def _unfinished_keys(sequence: Sequence) -> list[bytes]:
    return sequence.keys[sequence.computed // BLOCK_TOKENS :]
