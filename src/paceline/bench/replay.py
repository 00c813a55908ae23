"""Sends the requests of a JSON Lines file, at a given rate."""

import asyncio
import random
from pathlib import Path

import msgspec

from paceline.bench.client import Body, Client
from paceline.errors import StartupError
from paceline.models.folder import read_text


def read_requests(path: Path) -> list[Body]:
    """A line is a request's body, or has one under `body` as OpenAI's batch files do."""
    bodies = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            whole = msgspec.json.decode(line, type=Body)
        except (msgspec.DecodeError, RecursionError) as error:
            raise StartupError(f"line {number} of {path} is no JSON object: {error}") from error
        body = whole.get("body", whole)
        if not isinstance(body, dict) or ("messages" in body) == ("prompt" in body):
            raise StartupError(f"line {number} of {path} needs either messages or a prompt")
        bodies.append(body)
    if not bodies:
        raise StartupError(f"{path} holds no requests")
    return bodies


async def replay(
    client: Client, bodies: list[Body], rate: float | None, concurrency: int | None, seed: object
) -> None:
    """Arrivals are a Poisson process or, with no `rate`, all at once."""
    room, chance = asyncio.Semaphore(concurrency or len(bodies)), random.Random(str(seed))
    due = (clock := asyncio.get_running_loop().time)()
    async with asyncio.TaskGroup() as group:
        for body in bodies:
            await asyncio.sleep(due - clock())
            await room.acquire()
            group.create_task(client.send(body)).add_done_callback(lambda _: room.release())
            due += chance.expovariate(rate) if rate else 0
