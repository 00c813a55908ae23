"""One model's Prometheus metrics. Where vLLM has the same name, it has the same meaning."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600)


class Metrics:
    def __init__(self, model: str) -> None:
        self.registry, self._model = CollectorRegistry(), model
        self.running = self._gauge("num_requests_running", "Choices in the engine's batches.")
        self.waiting = self._gauge("num_requests_waiting", "Choices waiting for a place.")
        self.cache_usage = self._gauge("kv_cache_usage_perc", "Share of blocks in use, 0 to 1.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self.computed_tokens = self._counter("computed_tokens", "Tokens run through the model.")
        self.generated_tokens = self._counter("generation_tokens", "Tokens generated.")
        self.preemptions = self._counter("num_preemptions", "Choices set back by a full pool.")
        self.first_token = self._histogram("time_to_first_token_seconds", "Wait for a first token.")
        self.token_gap = self._histogram("inter_token_latency_seconds", "Wait for a later token.")
        self.latency = self._histogram("e2e_request_latency_seconds", "Time to a choice's end.")
        self.finished = self._labelled(
            "request_success",
            "Choices ended.",
            "finished_reason",
            "stop",
            "length",
            "abort",
            "error",
        )

    def _gauge(self, name: str, meaning: str) -> Gauge:
        metric = Gauge(f"paceline:{name}", meaning, ["model_name"], registry=self.registry)
        return metric.labels(self._model)

    def _counter(self, name: str, meaning: str) -> Counter:
        metric = Counter(f"paceline:{name}", meaning, ["model_name"], registry=self.registry)
        return metric.labels(self._model)

    def _labelled(self, name: str, meaning: str, label: str, *values: str) -> dict[str, Counter]:
        metric = Counter(f"paceline:{name}", meaning, ["model_name", label], registry=self.registry)
        return {value: metric.labels(self._model, value) for value in values}

    def _histogram(self, name: str, meaning: str) -> Histogram:
        metric = Histogram(
            f"paceline:{name}", meaning, ["model_name"], registry=self.registry, buckets=_SECONDS
        )
        return metric.labels(self._model)
