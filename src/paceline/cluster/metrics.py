"""One model's Prometheus metrics. Where vLLM has the same name, it has the same meaning."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.registry import Collector

from paceline.cluster.record import Record
from paceline.protocol import DISK, Output, Report

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Metrics:
    def __init__(self, model: str) -> None:
        self.registry, self._model = CollectorRegistry(), model
        gauge, counter = partial(self._add, Gauge), partial(self._add, Counter)
        histogram = partial(self._add, Histogram, buckets=_SECONDS)
        self.running = gauge("num_requests_running", "Choices in the replicas' batches.")()
        self.waiting = gauge("num_requests_waiting", "Choices waiting for a place.")()
        self.cache_usage = gauge("kv_cache_usage_perc", "Share of blocks in use, 0 to 1.")()
        self.migrations = counter("migrations", "Choices moved off a replica.")()
        self.restarts = counter("replica_restarts", "Replicas started again.")()
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached or not.")()
        self._queried = counter("prefix_cache_queries", "Prompt tokens looked up.")()
        self._cached = counter("prefix_cache_hits", "Prompt tokens that others had computed.")()
        self._generated = counter("generation_tokens", "Tokens generated.")()
        self._guessed = counter("spec_decode_num_accepted_tokens", "Tokens guessed rightly.")()
        self._preemptions = counter("num_preemptions", "Choices set back by a full pool.")()
        self._fallbacks = counter("kv_pull_fallbacks", "Pulls that left blocks to be computed.")()
        self._computed = counter("computed_tokens", "Tokens run through the model.", "replica")
        self._encoded = counter("images_encoded", "Images run through the vision tower.")()
        self._pictures = counter("images_generated", "Pictures made.")()
        self._prompts = counter("prompts_encoded", "Prompts run through text encoders.")()
        self._ended = counter("request_success", "Choices ended.", "finished_reason")
        self._hits = counter("kv_hit_tokens", "Tokens whose KV was not computed.", "source")
        self._bytes = counter("kv_pulled_bytes", "Bytes pulled.", "replica", "source")
        self._seconds = counter("kv_pull_seconds", "Time spent pulling.", "replica", "source")
        self._first_token = histogram("time_to_first_token_seconds", "Wait for a first token.")()
        self._token_gap = histogram("inter_token_latency_seconds", "Wait for a later token.")()
        self._latency = histogram("e2e_request_latency_seconds", "Time to a choice's end.")()
        self._pace = histogram("request_time_per_output_token_seconds", "A choice's mean gap.")()
        sizes = partial(self._add, Histogram, buckets=_TOKENS)
        self._prompt_size = sizes("request_prompt_tokens", "A choice's prompt.")()
        self._answer_size = sizes("request_generation_tokens", "A choice's answer.")()
        for reason in ("stop", "length", "abort", "error"):
            self._ended(reason)
        for source in ("local", "peer", DISK):
            self._hits(source)

    def note_join(self, replica: str) -> None:
        """A series that is there from zero can be watched for its first rise."""
        self._computed(replica)
        self._bytes(replica, DISK)
        self._seconds(replica, DISK)

    def note_report(self, replica: str, report: Report) -> None:
        self._computed(replica).inc(report.computed_tokens)
        self._preemptions.inc(report.preemptions)
        self._guessed.inc(report.guessed_tokens)
        self._encoded.inc(len(report.encoded))
        self._prompts.inc(report.encoded_prompts)
        for pull in report.pulls:
            self._bytes(replica, pull.source).inc(pull.size)
            self._seconds(replica, pull.source).inc(pull.seconds)
            self._fallbacks.inc(not pull.complete)
        for output in report.outputs:
            if output.cached_tokens:
                self._hits("local").inc(output.cached_tokens - output.pulled_tokens)
                self._hits("peer").inc(output.pulled_tokens - output.disk_tokens)
                self._hits(DISK).inc(output.disk_tokens)

    def note_output(self, record: Record, output: Output) -> None:
        self._generated.inc(len(output.tokens))
        if output.picture:
            self._pictures.inc()
        elif record.last_output is None:
            self._first_token.observe(time.monotonic() - record.created)
            self._prompt.inc(len(record.prompt.tokens))
            self._queried.inc(len(record.prompt.tokens))
            self._cached.inc(record.cached_tokens)
        else:
            self._token_gap.observe(time.monotonic() - record.last_output)

    def note_end(self, record: Record, reason: str) -> None:
        self._ended(reason).inc()
        self._latency.observe(time.monotonic() - record.created)
        if record.output and record.first_output and record.last_output:
            self._prompt_size.observe(len(record.prompt.tokens))
            self._answer_size.observe(len(record.output))
            if gaps := len(record.output) - 1:
                self._pace.observe((record.last_output - record.first_output) / gaps)

    def _add(self, kind: type, name: str, meaning: str, *labels: str, **settings: Any) -> Any:
        """A function from the values of `labels` to their series."""
        metric = kind(
            f"paceline:{name}", meaning, ["model_name", *labels], registry=self.registry, **settings
        )
        return partial(metric.labels, self._model)


class AllMetrics(Collector):
    """Those of several models. The format wants each name's series together."""

    def __init__(self, models: Iterable[Metrics]) -> None:
        self._models = models

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for family in (it for model in self._models for it in model.registry.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return families.values()
