"""Keeps work on text off the event loop, and large texts out of the way of small ones."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from fastapi import Request

from paceline.cluster.quota import Quota

_LARGE_BODY_BYTES = 64 << 10


@cache
def _lane(tenant: str, kind: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2, kind)


async def off_loop[Result](
    request: Request, quota: Quota, places: int, work: Callable[[], Result], lane: str | None = None
) -> Result:
    """Run `work` on a thread, holding `places` in the queue meanwhile."""
    tenant = request.scope["tenant"]
    lane = lane or ("large" if len(await request.body()) > _LARGE_BODY_BYTES else "small")
    quota.take(tenant, places)
    try:
        return await asyncio.get_running_loop().run_in_executor(_lane(tenant, lane), work)
    finally:
        quota.give_back(tenant, places)
