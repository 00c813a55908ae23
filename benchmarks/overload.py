"""Times a server that is just kept busy, and then one that gets ten times as many requests."""

import argparse
import asyncio
import signal
import statistics
import sys
import time

from cluster import metric
from servers import Server

PROMPT_TOKENS = TOKENS = 32
USERS, SECONDS = 256, 25


async def tokens_per_second(asker):
    """Once the load has settled."""
    await asyncio.sleep(SECONDS / 2)
    before, started = await metric(asker, "paceline:generation_tokens_total"), time.perf_counter()
    await asyncio.sleep(SECONDS)
    tokens = await metric(asker, "paceline:generation_tokens_total") - before
    return tokens / (time.perf_counter() - started)


async def measure(server):
    await server.start()
    async with server.asker() as asker:
        texts = [asker.prompts.text(PROMPT_TOKENS) for _ in range(USERS)]
        timings, asking = asker.client.timings, set()

        def ask():
            number = len(timings)
            return asker.ask(texts[number % USERS], TOKENS, cache_salt=str(number))

        async def keep_asking():
            while True:
                await ask()

        async def flood(rate):
            due = time.perf_counter()
            while True:
                asking.add(task := asyncio.create_task(ask()))
                task.add_done_callback(asking.discard)
                await asyncio.sleep((due := due + 1 / rate) - time.perf_counter())

        users = asyncio.gather(*(keep_asking() for _ in range(USERS)))
        capacity = await tokens_per_second(asker)
        users.cancel()
        first, flooding = len(timings), asyncio.create_task(flood(rate := 10 * capacity / TOKENS))
        overloaded = await tokens_per_second(asker)
        for task in (flooding, *asking):
            task.cancel()
        failed = [it for it in timings[first:] if it.error]
        refused = [it.ended - it.sent for it in failed if "429" in it.error]
        print(f"Kept busy: {capacity:.0f} tok/s. At {rate:.0f} requests/s: {overloaded:.0f} tok/s")
        print(f"Of {len(timings) - first}, {len(failed)} failed, {len(refused)} with a 429")
        print(f"A 429 took {statistics.median(refused) * 1e3:.1f} ms, in the median")
        timings.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    command = f"{sys.executable} -m paceline serve {{model}} --port {{port}}"
    server = Server(command, parser.parse_args().model)
    try:
        asyncio.run(measure(server))
    finally:
        server.signal(signal.SIGKILL)


if __name__ == "__main__":
    main()
