"""One model as the gateway sees it: its replica, and the requests that are under way."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from paceline.cluster.metrics import Metrics
from paceline.cluster.process import ReplicaProcess
from paceline.cluster.quota import Quota
from paceline.cluster.record import Record
from paceline.errors import RequestError, StartupError
from paceline.kv.keys import chain_root
from paceline.protocol import (
    Cancel,
    EngineOptions,
    Failed,
    Load,
    Loading,
    Output,
    Ready,
    Report,
    Status,
    Submit,
)

_REPLICA = "replica-0"


class Deployment:
    def __init__(self, name: str, options: EngineOptions, quota: Quota) -> None:
        self.name, self.quota, self.metrics = name, quota, Metrics(name)
        self.facts: Ready | None = None
        self._options, self._status = options, Status()
        self._records: dict[int, Record] = {}
        self._process = ReplicaProcess()  # it imports while the model is being found

    async def start(self, folder: Path, on_progress: Callable[[int, int], None]) -> Ready:
        await self._process.connect()
        self._process.send(Load(str(folder), self._options))
        async for message in self._process.messages():
            match message:
                case Loading():
                    on_progress(message.done_bytes, message.total_bytes)
                case Failed():
                    raise StartupError(message.reason)
                case Ready():
                    self.facts = message
                    return message
        raise StartupError(f"the replica ended while loading, with status {self._process.kill()}")

    async def run(self) -> None:
        async for message in self._process.messages():
            assert isinstance(message, Report)
            self._on_report(message)
        raise StartupError(f"the replica ended, with status {self._process.kill()}")

    def close(self) -> None:
        self._process.kill()
        for record in list(self._records.values()):
            self._on_output(record, Output(record.id, [], error="the server is shutting down"))

    def submit(self, records: Sequence[Record]) -> None:
        """Start all the choices of one request, or none."""
        if not self.facts:
            raise RequestError("the model is still loading", status=503)
        self.quota.take(records[0].tenant, len(records))
        for record in records:
            self._records[record.id], record.replica = record, _REPLICA
            root = chain_root(self.facts.fingerprint, record.tenant, record.salt)
            tokens, length = record.prompt.tobytes(), len(record.prompt)
            self._process.send(
                Submit(
                    record.id, tokens, length, record.sampling, record.choice, root, record.tenant
                )
            )

    def cancel(self, record: Record, reason: str = "abort") -> None:
        """End a choice, if it has not ended."""
        if record.id in self._records:
            self._process.send(Cancel(record.id))
            self._forget(record, reason)

    def describe_replicas(self) -> list[dict[str, Any]]:
        return [
            {
                "id": _REPLICA,
                "model": self.name,
                "role": "both",
                "state": "ready" if self.facts else "loading",
                "pids": [self._process.pid],
                "threads": self._options.threads,
                "blocks_total": self.facts.blocks if self.facts else 0,
                "blocks_in_use": self._status.blocks_in_use,
                "running": self._status.running,
                "waiting": self._status.waiting,
            }
        ]

    def _on_report(self, report: Report) -> None:
        assert self.facts
        self._status = status = report.status
        self.metrics.running.set(status.running)
        self.metrics.waiting.set(status.waiting)
        self.metrics.cache_usage.set(status.blocks_in_use / self.facts.blocks)
        self.metrics.computed_tokens.inc(report.computed_tokens)
        self.metrics.preemptions.inc(report.preemptions)
        for output in report.outputs:
            if record := self._records.get(output.id):
                self._on_output(record, output)

    def _on_output(self, record: Record, output: Output) -> None:
        now, metrics = time.monotonic(), self.metrics
        if record.last_output is None:
            record.cached_tokens = output.cached_tokens
            metrics.first_token.observe(now - record.created)
            metrics.prompt_tokens.inc(len(record.prompt))
            metrics.cache_hits.inc(output.cached_tokens)
        else:
            metrics.token_gap.observe(now - record.last_output)
        record.last_output = now
        record.output.extend(output.tokens)
        metrics.generated_tokens.inc(len(output.tokens))
        if output.finish or output.error:
            self._forget(record, output.finish or "error")
        record.deliver(record, output)

    def _forget(self, record: Record, reason: str) -> None:
        del self._records[record.id]
        self.quota.give_back(record.tenant)
        self.metrics.finished[reason].inc()
        self.metrics.latency.observe(time.monotonic() - record.created)
