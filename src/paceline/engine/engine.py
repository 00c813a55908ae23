"""The step: schedule, run, sample, and report."""

import time

import torch

from paceline.engine.runner import Runner
from paceline.engine.sampler import draw_tokens, score_prompt
from paceline.engine.scheduler import MAX_CHUNK, Scheduler
from paceline.engine.sequence import Sequence
from paceline.kernels.ops import Ops
from paceline.protocol import Output, Ready, Report, Status, Submit

_STEP_SECONDS = 0.25  # what a prompt may add to a running stream's wait for its next token
_UNWATCHED_STEP_SECONDS = 0.75  # with no stream running, only newcomers wait
_MIN_BUDGET = 48  # below this, reading the weights takes longer than computing with them


class Engine:
    def __init__(self, ops: Ops, runner: Runner, scheduler: Scheduler, facts: Ready) -> None:
        self.ops, self.runner, self.scheduler, self.facts = ops, runner, scheduler, facts
        self._tokens_per_second = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def submit(self, request: Submit) -> None:
        self.scheduler.add(Sequence(request))

    def cancel(self, sequence_id: int) -> None:
        self.scheduler.remove(sequence_id)

    def use_idle_moment(self) -> bool:
        """Do a few milliseconds of work that a later step is spared. False if there is none."""
        return self.runner.prepare(self.scheduler.pool.touched)

    def step(self, budget: int | None = None) -> Report:
        """Compute `budget` tokens or, by default, as many as fit a step's time."""
        scheduler, started = self.scheduler, time.perf_counter()
        preemptions = scheduler.preemptions
        plan = scheduler.schedule(budget or self._budget())
        outputs, computed = [], sum(plan.values())
        if plan:
            logits, rows = self.runner.run(plan, scheduler.pool.touched)
            for sequence, count in plan.items():
                scheduler.advance(sequence, count)
            outputs = self._conclude(logits, rows)
        if computed >= _MIN_BUDGET and computed > len(plan):
            self._tokens_per_second = computed / (time.perf_counter() - started)
        status = Status(len(scheduler.running), len(scheduler.waiting), scheduler.pool.in_use)
        return Report(outputs, status, computed, scheduler.preemptions - preemptions)

    def _budget(self) -> int:
        if not self._tokens_per_second:
            return 2 * _MIN_BUDGET
        streaming = any(sequence.generated for sequence in self.scheduler.running.values())
        seconds = _STEP_SECONDS if streaming else _UNWATCHED_STEP_SECONDS
        steps = int(self._tokens_per_second * seconds) // _MIN_BUDGET
        return min(MAX_CHUNK, max(1, steps) * _MIN_BUDGET)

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
            if not sequence.generated:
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
