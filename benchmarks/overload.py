"""Times a server in turns: just kept busy, and with ten times as many requests as it can answer."""

import argparse
import asyncio
import itertools
import signal
import statistics
import sys
import time

import psutil
from cluster import metric
from servers import Server

PROMPT_TOKENS = TOKENS = 32
USERS, SETTLE_SECONDS, SECONDS = 256, 14, 15


async def under_load(server, rate=None):
    """Return the requests that it answers in a second. With no `rate`, each user asks in turn."""
    async with server.asker() as asker:
        texts = itertools.cycle([asker.prompts.text(PROMPT_TOKENS) for _ in range(USERS)])

        async def ask():
            await asker.ask(next(texts), TOKENS, cache_salt=str(time.perf_counter()))

        async def keep_asking():
            while True:
                await ask()

        async def flood():
            async with asyncio.TaskGroup() as asking:
                for due in itertools.count(time.perf_counter(), 1 / rate):
                    await asyncio.sleep(due - time.perf_counter())
                    asking.create_task(ask())

        children = psutil.Process(server.pid).children(recursive=True)
        processes = psutil.Process(), children[-1].parent(), children[-1]

        async def counts():
            used = (sum(it.cpu_times()[:2]) for it in processes)
            return await metric(asker, "paceline:computed_tokens_total"), time.perf_counter(), *used

        async with asyncio.TaskGroup() as load:
            users = [flood()] if rate else [keep_asking() for _ in range(USERS)]
            tasks = list(map(load.create_task, users))
            await asyncio.sleep(SETTLE_SECONDS)
            before = await counts()
            await asyncio.sleep(SECONDS)
            done, seconds, *used = (b - a for a, b in zip(before, await counts(), strict=True))
            for task in tasks:
                task.cancel()
        timings = asker.client.timings
        refused = [it.ended - it.sent for it in timings if "429" in (it.error or "")]
        name = f"{rate:.0f} requests/s" if rate else "Kept busy"
        print(
            f"{name}: {done / seconds:.0f} tok/s, in and out;"
            f" {len(refused)} of {len(timings)} got a 429,"
            f" in {statistics.median(refused or [0]) * 1e3:.0f} ms;"
            f" cores of client, gateway and replica: {[round(it / seconds, 2) for it in used]}"
        )
        timings[:] = [it for it in timings if "429" not in (it.error or "")]
    return done / seconds / (PROMPT_TOKENS + TOKENS)


async def measure(server, rounds):
    await server.start()
    for _ in range(rounds):
        await under_load(server, 10 * await under_load(server))


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=2)
    arguments, flags = parser.parse_known_args()
    command = f"{sys.executable} -m paceline serve {{model}} --port {{port}} {' '.join(flags)}"
    server = Server(command, arguments.model)
    try:
        asyncio.run(measure(server, arguments.rounds))
    finally:
        server.signal(signal.SIGKILL)


if __name__ == "__main__":
    main()
