"""The workloads. Each returns its figure, and `UNITS` says what that is."""

import asyncio
import time


async def _tokens_per_second(*conversations):
    started = time.perf_counter()
    return sum(await asyncio.gather(*conversations)) / (time.perf_counter() - started)


async def _converse(client, turns, tokens, history=None):
    """Ask each turn after the last. With a history, each prompt holds all that went before."""
    for turn in turns:
        prompt = turn if history is None else f"{history}\nUser: {turn}\nAssistant:"
        answer = await client.complete(prompt, tokens)
        history = history and prompt + answer.text
    return len(turns) * tokens


async def solo(client):
    return await _tokens_per_second(_converse(client, [client.text(128) for _ in range(3)], 128))


async def batch(client):
    return await _tokens_per_second(
        *(_converse(client, [client.text(256)], 128) for _ in range(32))
    )


async def long(client):
    return (await client.complete(client.text(4096), 16)).first_token


async def agents(client):
    contexts = [client.text(2048) for _ in range(2)]
    return await _tokens_per_second(
        *(
            _converse(client, [client.text(48) for _ in range(3)], 48, context)
            for context in contexts
            for _ in range(8)
        )
    )


WORKLOADS = {workload.__name__: workload for workload in (solo, batch, long, agents)}
UNITS = {"start": "s", "solo": "tok/s", "batch": "tok/s", "long": "s", "agents": "tok/s"}
