"""The step: schedule, run, sample, and report."""

import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from paceline.engine.batching import flatten
from paceline.engine.encoder import ImageEncoder
from paceline.engine.pacer import MIN_BUDGET, STEP_SECONDS, Pacer
from paceline.engine.sampler import can_draw_ahead, draw_tokens, queue_tokens, score_prompt
from paceline.engine.scheduler import Plan, Scheduler
from paceline.engine.sequence import Sequence
from paceline.engine.sights import Sight, Sights
from paceline.engine.stage import Stage
from paceline.kernels.ops import QueuedOps
from paceline.kv.pool import BlockPool
from paceline.protocol import Embeddings, Facts, Output, Report, Sampling, Status, Step, Submit
from paceline.settings import EngineOptions

_LIKELY = 0.5  # a guess that is worth giving up a step ahead for


@dataclass
class _Flight:
    rows: dict[Sequence, range]  # of its logits
    logits: torch.Tensor | None = None  # once it has been run, or queued
    began: float = 0
    drawn: Callable[[], list[int]] | None = None  # if its draws are queued too


class Engine:
    """Rank 0, which is in the last stage."""

    def __init__(self, stage: Stage, facts: Facts, options: EngineOptions) -> None:
        self.stage, self.facts = stage, facts
        pool = BlockPool(facts.blocks)
        self.scheduler = Scheduler(
            pool,
            facts.windows,
            options.max_num_seqs,
            options.shape.pp,
            facts.largest_chunk,
            facts.chunk,
        )
        self.pacer = Pacer(gentle=options.role == "decode")
        self._speculates = options.speculate
        self.sights, self.encoder = Sights(), ImageEncoder(stage.tower)
        self._flights: deque[_Flight] = deque()
        self._queue = stage.ops if isinstance(stage.ops, QueuedOps) else None
        self._landed = 0.0  # the last step
        # Told of each step that the other ranks must run.
        self.on_step: Callable[[Step], None] = lambda step: None
        # Told the id of a sequence that is about to have the replica to itself, or None afterwards.
        self.on_trial: Callable[[int | None], None] = lambda sequence_id: None

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._flights)

    def warm_up(self) -> None:
        """Run whatever is compiled or could fail on first use, and measure the pace."""
        for number, length in enumerate([1, min(MIN_BUDGET, self.facts.max_model_len)]):
            tokens = array("i", [0] * length).tobytes()
            sampling = Sampling(0 if self.facts.reading else 1, reading=self.facts.reading)
            self.scheduler.add(Sequence(Submit(number, tokens, length, sampling)))
            self.step(length)
            self.pacer.tokens_per_second = length / (time.perf_counter() - self.stage.began)

    def step(self, budget: int | None = None) -> Report:
        """Fill the pipeline, and finish its oldest step.

        Each has `budget` tokens of prompts or, by default, as many as fit a step's time.
        """
        scheduler, preemptions = self.scheduler, self.scheduler.preemptions
        encoded, refusals = self._encode() if self.stage.tower else ([], [])
        least_chance = self.pacer.least_chance(len(scheduler.running)) if self._speculates else 1
        least_chance = max(least_chance, _LIKELY) if self._queue else least_chance
        while plan := scheduler.schedule(budget or self.pacer.budget(scheduler), least_chance):
            self._launch(plan)
        if self.stage.tower:
            self._want_images()  # those of newcomers
        outputs, computed, guessed = [], 0, 0
        if scheduler.in_flight:
            plan, flight = scheduler.in_flight[0], self._flights[0]
            outputs = self._land(plan, flight, least_chance)
            guessed = sum(len(it.tokens) - 1 for it in outputs if it.tokens)
            computed, began = sum(plan.values()) + guessed, max(flight.began, self._landed)
            self._landed = time.perf_counter()
            self.pacer.observe(plan, guessed, self._landed - began)
        status = Status(len(scheduler.running), len(scheduler.waiting), scheduler.pool.in_use)
        preempted = scheduler.preemptions - preemptions
        changes = scheduler.pool.take_changes()
        return Report(
            outputs + refusals,
            status,
            computed,
            preempted,
            *changes,
            encoded=encoded,
            guessed_tokens=guessed,
        )

    def _encode(self) -> tuple[list[Embeddings], list[Output]]:
        """Spend a slice of time on an image. Return what is finished, and whom it has failed."""
        unseen, encoded = self._want_images(), []
        if sight := self.encoder.current:
            suspect = next((it.id for it in unseen if it.alone and unseen[it] is sight), None)
            if suspect is not None:
                self.on_trial(suspect)
            encoded = self.encoder.work(sight, STEP_SECONDS)
            if suspect is not None:
                self.on_trial(None)
        failed = {it.id: error for it in unseen if (error := unseen[it].error)}
        for sequence_id in failed:
            self.scheduler.remove(sequence_id)
        return encoded, [Output(it, [], error=failed[it], error_status=400) for it in failed]

    def _want_images(self) -> dict[Sequence, Sight]:
        unseen = {it: run.sight for it in self.scheduler.running.values() if (run := it.unseen)}
        self.encoder.want(unseen.values())
        return unseen

    def _launch(self, plan: Plan, draws: dict[Sequence, int] | None = None) -> _Flight:
        if (first := next(iter(plan))).alone:
            self.on_trial(first.id)
        step, rows = flatten(plan, self.scheduler.pool.touched, draws)
        self._flights.append(flight := _Flight(rows))
        self.on_step(step)
        self.stage.expect(step)
        return flight

    def _run(self, plan: Plan, flight: _Flight) -> None:
        flight.logits, flight.began = self.stage.run(), self.stage.began
        can_feed = self.stage.is_captured and self.scheduler.stages == 1
        if self._queue and can_feed and all(map(_is_plain_stream, plan)):
            rows = {sequence: own[0] for sequence, own in flight.rows.items()}
            flight.drawn = queue_tokens(self._queue, flight.logits, rows)

    def _land(self, plan: Plan, flight: _Flight, least_chance: float) -> list[Output]:
        """On a device, the next step is queued before this one's tokens are read."""
        scheduler, rows = self.scheduler, flight.rows
        if flight.logits is None:
            self._run(plan, flight)
        if (
            flight.drawn
            and not _would_guess(plan, least_chance)
            and (ahead := scheduler.schedule_ahead())
        ):
            self._run(ahead, self._launch(ahead, {it: draw for draw, it in enumerate(rows)}))
        self._flights.popleft()
        # Landing shows its blocks to others, so it must have ended.
        if flight.drawn:
            tokens = dict(zip(rows, flight.drawn(), strict=True))
            outputs = {it: Output(it.id, []) for it in scheduler.land()}
            for sequence, output in outputs.items():
                _accept(sequence, tokens[sequence], output)
        else:
            assert flight.logits is not None
            if self._queue:
                self._queue.wait()
            outputs = self._conclude(
                flight.logits, {it: rows[it] for it in scheduler.land() if it in rows}
            )
        for output in outputs.values():
            if output.finish or output.error:
                scheduler.remove(output.id)
        return list(outputs.values())

    def _conclude(
        self, logits: torch.Tensor, rows: dict[Sequence, range]
    ) -> dict[Sequence, Output]:
        outputs: dict[Sequence, Output] = {}
        drawing: dict[Sequence, int] = {}
        for sequence, own in rows.items():
            caught_up = not sequence.uncomputed
            if sequence.sampling.reading:
                sequence.pooled_rows.append(logits[own.start : own.stop].to("cpu", copy=True))
            elif len(own) - len(sequence.guesses) > caught_up:
                score_prompt(sequence, logits[own.start : own.stop - caught_up])
            if not caught_up:
                continue
            output = outputs[sequence] = Output(sequence.id, [])
            if not sequence.has_output:
                sequence.has_output = True
                output.prompt_logprobs = sequence.prompt_logprobs
                output.cached_tokens = sequence.cached_tokens or 0
            if sequence.sampling.max_tokens:
                drawing[sequence] = own[-1] - len(sequence.guesses)
            elif sequence.sampling.reading:
                self._pool(sequence, output)
            else:
                output.finish = "length"

        while drawing:
            drawing = self._draw(logits, drawing, outputs)
        return outputs

    def _draw(
        self, logits: torch.Tensor, rows: dict[Sequence, int], outputs: dict[Sequence, Output]
    ) -> dict[Sequence, int]:
        """Add a token to each output. Return the next rows of those whose token was guessed."""
        following = {}
        drawn = draw_tokens(self.stage.ops, logits, rows)
        for sequence, (token, logprobs) in zip(rows, drawn, strict=True):
            output = outputs[sequence]
            guessed = sequence.guesses[len(output.tokens) :][:1]
            if _accept(sequence, token, output):
                output.logprobs += logprobs
                if guessed == [token] and not output.finish:
                    self.scheduler.confirm(sequence)
                    following[sequence] = rows[sequence] + 1
        return following

    def _pool(self, sequence: Sequence, output: Output) -> None:
        assert self.stage.pooler
        first, *more = sequence.pooled_rows
        vector = self.stage.pooler(torch.cat([first, *more]) if more else first).numpy()
        if np.isfinite(vector).all():
            output.vector, output.finish = vector.tobytes(), "stop"
        else:
            output.error = "the model's results are not finite"


def _accept(sequence: Sequence, token: int, output: Output) -> bool:
    if sequence.guide and (problem := sequence.guide.error):
        output.error = f"the schema or grammar can't be followed: {problem}"
        output.error_status = 400
    elif token < 0:
        output.error = "the model's logits are not finite, so no token can be drawn"
    else:
        output.tokens.append(token)
        output.finish = sequence.append(token)
    return not output.error


def _is_plain_stream(sequence: Sequence) -> bool:
    is_stream = sequence.has_output and sequence.uncomputed == 1 and not sequence.guesses
    return is_stream and can_draw_ahead(sequence)


def _would_guess(plan: Plan, least_chance: float) -> bool:
    """For enough of its streams to repay a step that waits for their tokens."""
    if least_chance >= 1:
        return False
    guesses = (next(it.guesser.guesses(it.tokens, least_chance), None) for it in plan)
    return 4 * sum(it is not None for it in guesses) >= len(plan)
