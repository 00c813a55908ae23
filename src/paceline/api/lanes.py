"""Keeps work on text off the event loop, and large texts out of the way of small ones."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from fastapi import Request

from paceline.cluster.quota import Quota

Result = TypeVar("Result")
_LARGE_BODY_BYTES = 64 << 10


@cache
def _lane(tenant: str, is_large: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2, "text")


async def off_loop(
    request: Request, quota: Quota, places: int, work: Callable[[], Result]
) -> Result:
    """Run `work` on a thread, holding `places` in the queue meanwhile."""
    tenant, is_large = request.scope["tenant"], len(await request.body()) > _LARGE_BODY_BYTES
    quota.take(tenant, places)
    try:
        return await asyncio.get_running_loop().run_in_executor(_lane(tenant, is_large), work)
    finally:
        quota.give_back(tenant, places)
