"""Runs vLLM's async engine on a thread of its own, and posts what it says."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm import AsyncEngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from paceline.errors import RequestError, one_line
from paceline.protocol import Output, Submit
from paceline.vllm_engine.requests import engine_input, output_of, sampling_params

_PACE_TOKENS = 64


class Runner:
    def __init__(self, arguments: AsyncEngineArgs, post: Callable[[object], None]) -> None:
        """`post` gets each `Output`, on that thread."""
        self._post, self._loop = post, asyncio.new_event_loop()
        self.running = self.preemptions = 0
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        self.engine = asyncio.run_coroutine_threadsafe(self._open(arguments), self._loop).result()
        measuring = asyncio.run_coroutine_threadsafe(self._measure_pace(), self._loop)
        self.tokens_per_second = measuring.result()  # of a prompt

    def start(self, request: Submit, ticket: bytes | None, adapter: Any) -> Future[None]:
        """Cancelling the result ends the request."""
        return asyncio.run_coroutine_threadsafe(self._answer(request, ticket, adapter), self._loop)

    async def _open(self, arguments: AsyncEngineArgs) -> Any:
        runner = self

        class Counts(StatLoggerBase):
            def __init__(self, *_: Any, **__: Any) -> None:
                pass

            def record(self, scheduler_stats: Any, iteration_stats: Any, **_: Any) -> None:
                runner.running = (
                    scheduler_stats.num_running_reqs if scheduler_stats else runner.running
                )
                runner.preemptions += iteration_stats.num_preempted_reqs if iteration_stats else 0

            def log_engine_initialized(self) -> None:
                pass

        return AsyncLLM.from_engine_args(arguments, stat_loggers=[Counts])

    async def _measure_pace(self) -> float:
        length = min(_PACE_TOKENS, self.engine.model_config.max_model_len - 1)
        for turn in ("first", "second"):  # the first compiles whatever is left to
            started, prompt = time.perf_counter(), tokens_input([0] * length, cache_salt=turn)
            async for _ in self.engine.generate(prompt, SamplingParams(max_tokens=1), turn):
                pass
        return length / (time.perf_counter() - started)

    async def _answer(self, request: Submit, ticket: bytes | None, adapter: Any) -> None:
        engine, is_first = self.engine, True
        try:
            params, prompt = sampling_params(request, ticket), await engine_input(engine, request)
            async for result in engine.generate(
                prompt, params, str(request.id), lora_request=adapter
            ):
                self._post(output_of(request, result, is_first))
                is_first = False
        except Exception as error:  # noqa: BLE001
            if engine.errored:  # the replica ends, and the request goes on elsewhere
                return self._post(None)
            self._post(_failure(request, error))


def _failure(request: Submit, error: Exception) -> Output:
    if isinstance(error, RequestError):
        return Output(request.id, [], error=str(error), error_status=error.status)
    status = 400 if isinstance(error, VLLMValidationError | ValueError) else 500
    return Output(
        request.id, [], error=f"vLLM: {one_line(error.__cause__ or error)}", error_status=status
    )
