"""An engine with no weights: a block's content is a hash of the tokens that made it."""

from engines import request

from paceline.engine.scheduler import Scheduler
from paceline.engine.sequence import Sequence
from paceline.kv.groups import first_needed
from paceline.kv.keys import BLOCK_TOKENS
from paceline.kv.pool import BlockPool
from paceline.protocol import Output


def next_token(tokens):
    return sum(tokens) % 7


class Simulation:
    def __init__(self, blocks, windows=(None,), max_running=64, stages=1, goes_ahead=False):
        self.scheduler = Scheduler(BlockPool(blocks), list(windows), max_running, stages)
        self.windows, self.memory, self.finished, self.computed = windows, {}, [], 0
        self.outputs, self._launched, self._goes_ahead = [], [], goes_ahead

    def add(self, *arguments, **keywords):
        self.scheduler.add(Sequence(request(*arguments, **keywords)))

    def step(self, budget=128):
        """Fill the pipeline, and land its oldest step."""
        scheduler = self.scheduler
        while plan := scheduler.schedule(budget):
            self._launch(plan)
        if not scheduler.in_flight:
            return {}
        are_streams = all(it.generated and it.uncomputed == 1 for it in scheduler.in_flight[0])
        if self._goes_ahead and are_streams and (plan := scheduler.schedule_ahead()):
            self._launch(plan)
        self._scribble()
        for work in self._launched.pop(0):
            self._compute(*work)
        plan = scheduler.in_flight[0]
        for sequence in scheduler.land():
            if not sequence.uncomputed:
                self._conclude(sequence)
        self.computed += sum(plan.values())
        return plan

    def drain(self):
        for _ in range(100_000):
            if not self.step():
                assert self.scheduler.pool.in_use == 0
                assert not self.scheduler.waiting
                return
        raise AssertionError("it never ends")

    def _launch(self, plan):
        assert all(plan.values())
        self._launched.append(
            [(it, it.planned - count, count, [*map(list, it.tables)]) for it, count in plan.items()]
        )

    def _conclude(self, sequence):
        output = Output(sequence.id, [], cached_tokens=sequence.cached_tokens, finish="length")
        if sequence.sampling.max_tokens:
            output.tokens = [next_token(sequence.tokens)]
            output.finish = sequence.append(output.tokens[0])
        self.outputs.append(output)
        if output.finish:
            self.scheduler.remove(sequence.id)
            self.finished.append(sequence)

    def _scribble(self):
        """A pull may write to any block that nobody holds, while steps are in flight."""
        for block in (
            self.scheduler.pool._free if self.scheduler.stages > 1 or self._goes_ahead else []
        ):
            self.memory.update({(block, slot): "junk" for slot in range(BLOCK_TOKENS)})

    def _compute(self, sequence, start, count, tables):
        count = min(
            count, len(sequence.tokens) - start
        )  # one that was ahead may have been cancelled
        prefixes = [hash(sequence.root)]
        for token in sequence.tokens[: start + count]:
            prefixes.append(hash((prefixes[-1], token)))
        for group, (window, table) in enumerate(zip(self.windows, tables, strict=True)):
            for position in range(first_needed(window, start) * BLOCK_TOKENS, start + count):
                place = table[position // BLOCK_TOKENS], position % BLOCK_TOKENS
                assert place[0] in self.scheduler.pool._holders
                if position >= start:
                    self.memory[place] = group, prefixes[position + 1]
                assert self.memory[place] == (group, prefixes[position + 1])
