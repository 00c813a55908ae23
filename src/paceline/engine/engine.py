"""The step: schedule, run, sample, and report."""

import time
from array import array
from collections.abc import Callable

import torch

from paceline.engine.pacer import MIN_BUDGET, Pacer
from paceline.engine.runner import Runner
from paceline.engine.sampler import draw_tokens, score_prompt
from paceline.engine.scheduler import Scheduler
from paceline.engine.sequence import Sequence
from paceline.kernels.ops import Ops
from paceline.kv.store import BlockStore
from paceline.protocol import Facts, Output, Report, Sampling, Status, Submit


class Engine:
    def __init__(
        self,
        ops: Ops,
        runner: Runner,
        scheduler: Scheduler,
        pacer: Pacer,
        store: BlockStore,
        facts: Facts,
    ) -> None:
        self.ops, self.runner, self.scheduler = ops, runner, scheduler
        self.pacer, self.store, self.facts = pacer, store, facts
        # Told the id of a sequence that is about to have a step to itself.
        self.on_trial: Callable[[int], None] = lambda sequence_id: None

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def warm_up(self) -> None:
        """Run whatever is compiled or could fail on first use, and measure the pace."""
        for number, length in enumerate([1, min(MIN_BUDGET, self.facts.max_model_len)]):
            tokens = array("i", [0] * length).tobytes()
            self.scheduler.add(Sequence(Submit(number, tokens, length, Sampling(max_tokens=1))))
            started = time.perf_counter()
            self.step(length)
            self.pacer.tokens_per_second = length / (time.perf_counter() - started)

    def use_idle_moment(self) -> bool:
        """Do a few milliseconds of work that a later step is spared. False if there is none."""
        return self.runner.prepare(self.scheduler.pool.touched)

    def step(self, budget: int | None = None) -> Report:
        """Compute `budget` tokens of prompts or, by default, as many as fit a step's time."""
        scheduler, started = self.scheduler, time.perf_counter()
        preemptions, outputs = scheduler.preemptions, []
        plan = scheduler.schedule(budget or self.pacer.budget(scheduler))
        if plan:
            if (first := next(iter(plan))).alone:
                self.on_trial(first.id)
            logits, rows = self.runner.run(plan, scheduler.pool.touched)
            for sequence, count in plan.items():
                scheduler.advance(sequence, count)
            outputs = self._conclude(logits, rows)
            self.pacer.observe(plan, time.perf_counter() - started)
        status = Status(len(scheduler.running), len(scheduler.waiting), scheduler.pool.in_use)
        preempted = scheduler.preemptions - preemptions
        return Report(
            outputs, status, sum(plan.values()), preempted, *scheduler.pool.take_changes()
        )

    def _conclude(self, logits: torch.Tensor, rows: dict[Sequence, range]) -> list[Output]:
        outputs: dict[Sequence, Output] = {}
        drawing: dict[Sequence, int] = {}
        for sequence, own in rows.items():
            caught_up = not sequence.uncomputed
            if len(own) > caught_up:
                score_prompt(sequence, logits[own.start : own.stop - caught_up])
            if not caught_up:
                continue
            output = outputs[sequence] = Output(sequence.id, [])
            if not sequence.has_output:
                sequence.has_output = True
                output.prompt_logprobs = sequence.prompt_logprobs
                output.cached_tokens = sequence.cached_tokens or 0
            if sequence.sampling.max_tokens:
                drawing[sequence] = own[-1]
            else:
                output.finish = "length"

        drawn = draw_tokens(self.ops, logits, drawing) if drawing else []
        for sequence, (token, logprobs) in zip(drawing, drawn, strict=True):
            output = outputs[sequence]
            if token < 0:
                output.error = "the model's logits are not finite, so no token can be drawn"
            else:
                output.tokens, output.logprobs = [token], logprobs
                output.finish = sequence.append(token)
        for output in outputs.values():
            if output.finish or output.error:
                self.scheduler.remove(output.id)
        return list(outputs.values())
