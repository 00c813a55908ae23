"""An engine with no weights: a block's content is a hash of the tokens that made it."""

from array import array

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
    def __init__(self, blocks, windows=(None,), max_running=64):
        self.scheduler = Scheduler(
            BlockPool(memoryview(array("q", [0] * blocks))), list(windows), max_running
        )
        self.windows, self.memory, self.finished, self.computed = windows, {}, [], 0
        self.outputs = []

    def add(self, *arguments, **keywords):
        self.scheduler.add(Sequence(request(*arguments, **keywords)))

    def step(self, budget=128):
        plan = self.scheduler.schedule(budget)
        for sequence, count in plan.items():
            assert count > 0
            self._compute(sequence, count)
        for sequence, count in plan.items():
            self.scheduler.advance(sequence, count)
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

    def _conclude(self, sequence):
        output = Output(sequence.id, [], cached_tokens=sequence.cached_tokens, finish="length")
        if sequence.sampling.max_tokens:
            output.tokens = [next_token(sequence.tokens)]
            output.finish = sequence.append(output.tokens[0])
        self.outputs.append(output)
        if output.finish:
            self.scheduler.remove(sequence.id)
            self.finished.append(sequence)

    def _compute(self, sequence, count):
        start, prefixes = sequence.computed, [hash(sequence.root)]
        for token in sequence.tokens[: start + count]:
            prefixes.append(hash((prefixes[-1], token)))
        for group, (window, table) in enumerate(zip(self.windows, sequence.tables, strict=True)):
            for position in range(first_needed(window, start) * BLOCK_TOKENS, start + count):
                place = table[position // BLOCK_TOKENS], position % BLOCK_TOKENS
                if position >= start:
                    self.memory[place] = group, prefixes[position + 1]
                assert self.memory[place] == (group, prefixes[position + 1])
