"""A run's figures."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from paceline.bench.client import Timing

PERCENTILES = (50, 90, 99)
DELAYS = {
    "first_token": "First token",
    "gap": "Gap in a stream",
    "per_token": "Per later token",
    "latency": "Whole request",
}


@dataclass(frozen=True)
class Result:
    """Failed requests count in its time alone."""

    name: str
    timings: list[Timing]

    @property
    def started(self) -> float:
        return min(it.sent for it in self.timings)

    @property
    def errors(self) -> Counter[str]:
        return Counter(it.error for it in self.timings if it.error)

    def delays(self) -> dict[str, list[float]]:
        """In seconds, by the names of DELAYS."""
        answered = [(it, it.usage) for it in self.timings if it.usage and not it.error]
        return {
            "first_token": [it.first_token for it, _ in answered],
            "gap": [gap for it, _ in answered for gap in it.gaps],
            "per_token": [
                (it.ended - it.sent - it.first_token) / (usage.completion_tokens / it.choices - 1)
                for it, usage in answered
                if usage.completion_tokens > it.choices
            ],
            "latency": [it.ended - it.sent for it, _ in answered],
        }

    def figures(self) -> dict[str, float]:
        usages = [it.usage for it in self.timings if it.usage and not it.error]
        details = [it.prompt_tokens_details for it in usages if it.prompt_tokens_details]
        seconds = max(it.ended for it in self.timings) - self.started
        output = sum(it.completion_tokens for it in usages)
        return {
            "requests": len(self.timings),
            "failed": len(self.timings) - len(usages),
            "seconds": seconds,
            "prompt_tokens": sum(it.prompt_tokens for it in usages),
            "cached_tokens": sum(it.cached_tokens or 0 for it in details),
            "output_tokens": output,
            "output_tokens_per_second": output / seconds,
            "requests_per_second": len(usages) / seconds,
        } | {
            f"{name}_p{rank}": float(np.percentile(values, rank))
            for name, values in self.delays().items()
            for rank in (PERCENTILES if values else ())
        }
