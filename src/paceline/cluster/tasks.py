"""Running coroutines side by side."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any


async def run_together[Result](*coroutines: Coroutine[Any, Any, Result]) -> list[Result]:
    """The first error cancels the others, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def wait_while(condition: Callable[[], bool], most_seconds: float) -> None:
    deadline = time.monotonic() + most_seconds
    while condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
