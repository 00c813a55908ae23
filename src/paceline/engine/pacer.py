"""Sizes each step's share of prompt tokens by how long steps have been taking."""

import math

from paceline.engine.scheduler import Plan, Scheduler

MIN_BUDGET = 48  # below this, reading the weights takes longer than computing with them
STEP_SECONDS = 0.25  # what a prompt may add to a running stream's wait for its next token
_UNWATCHED_STEP_SECONDS = 0.75  # with no stream running, only newcomers wait
_GENTLE_BACKLOG = 256
_GENTLE_SHARE = 0.4  # of a step of streams alone
_GUESS_COST = 1.2  # in prompt tokens, which need no logits
_HOPELESS = 0.9
_RATE_WEIGHT = 0.2  # of the latest step


class Pacer:
    def __init__(self, gentle: bool) -> None:
        """A `gentle` one is a decode replica's: it spreads the prompts' tails over many steps."""
        self.gentle = gentle
        self.tokens_per_second = 0.0
        self._quiet_seconds = 0.0  # of the last step that held no prompt
        self._stream_rate = 0.0  # tokens a second, in such steps
        self._shortest_seconds = math.inf

    def least_chance(self, streams: int) -> float:
        """A guess pays if it gives tokens faster than the streams are getting them."""
        if not self._stream_rate or not self.tokens_per_second:
            return 1
        # The measured rate lags when many streams have just begun.
        unguessed = streams / (self._shortest_seconds + streams / self.tokens_per_second)
        chance = _GUESS_COST * max(self._stream_rate, unguessed) / self.tokens_per_second
        return chance if chance < _HOPELESS else 1

    def observe(self, plan: Plan, guessed: int, seconds: float) -> None:
        """`guessed` counts the step's guesses that were right."""
        tokens = sum(plan.values())
        if tokens == len(plan):
            self._shortest_seconds = min(self._shortest_seconds, seconds)
            self._quiet_seconds, rate = seconds, (tokens + guessed) / seconds
            self._stream_rate += (
                _RATE_WEIGHT * (rate - self._stream_rate) if self._stream_rate else rate
            )
        elif tokens >= MIN_BUDGET:
            self.tokens_per_second = tokens / seconds

    def budget(self, scheduler: Scheduler) -> int:
        streaming = any(sequence.generated for sequence in scheduler.running.values())
        if streaming and self.gentle and _backlog(scheduler) <= _GENTLE_BACKLOG:
            return max(4, int(self.tokens_per_second * self._quiet_seconds * _GENTLE_SHARE))
        # The pace is one stage's, and a token passes through them all.
        seconds = (STEP_SECONDS if streaming else _UNWATCHED_STEP_SECONDS) / scheduler.stages
        return max(1, int(self.tokens_per_second * seconds) // MIN_BUDGET) * MIN_BUDGET


def _backlog(scheduler: Scheduler) -> int:
    return sum(sequence.uncomputed - 1 for sequence in scheduler.running.values())
