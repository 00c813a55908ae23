"""Times what replicas do for each other, with one compute thread each."""

import argparse
import asyncio
import contextlib
import os
import signal
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from servers import SETTLE_SECONDS, Server

from paceline.memory import private_bytes

PAIR = "--replicas 2 --routing round-robin"
PREFIX_TOKENS, ROUNDS, STREAMS = 2048, 5, 4


@contextlib.asynccontextmanager
async def serving(model, flags):
    command = f"{sys.executable} -m paceline serve {{model}} --port {{port}} --threads 1"
    server = Server(f"{command} --speculate off {flags}", model)  # so that an event is a token
    try:
        await server.start()
        await asyncio.sleep(2 * SETTLE_SECONDS)
        async with server.asker(flags) as asker:
            yield asker
    finally:
        server.signal(signal.SIGKILL)


async def metric(asker, name):
    async with asker.client.http.get(asker.client.url.removesuffix("v1") + "metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    return sum(it.value for family in families for it in family.samples if it.name == name)


async def replicas(asker):
    async with asker.client.http.get(f"{asker.client.url}/cluster") as reply:
        return (await reply.json())["replicas"]


def median_rate(size, move):
    def once():
        started = time.perf_counter()
        move()
        return size / (time.perf_counter() - started)

    return statistics.median(once() for _ in range(5))


def memory_rate(source, destination):
    return median_rate(len(source), lambda: np.copyto(destination, source))


def socket_rate(source, destination):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
        ThreadPoolExecutor(1) as thread,
    ):

        def move():
            thread.submit(sender.sendall, source)
            assert receiver.recv_into(destination, 0, socket.MSG_WAITALL) == len(source)

        return median_rate(len(source), move)


async def prefix(model, transports=("auto", "tcp"), flags=""):
    """A prefix's first token, cold and then on the other replica; and the pull's speed."""
    for transport in transports:
        limit = socket_rate if transport == "tcp" else memory_rate
        rows = []
        async with serving(model, f"{PAIR} --kv-transport {transport} {flags}") as asker:
            for _ in range(ROUNDS):
                text = asker.prompts.text(PREFIX_TOKENS)
                cold = await asker.ask(f"{text}\nIn short:", 1)
                await asyncio.sleep(SETTLE_SECONDS)
                names = [f"paceline:kv_{it}_total" for it in ("pulled_bytes", "pull_seconds")]
                before = [await metric(asker, name) for name in names]
                warm = await asker.ask(f"{text}\nThat is to say:", 1)
                size, seconds = np.array([await metric(asker, name) for name in names]) - before
                buffers = private_bytes(int(size)), private_bytes(int(size))
                for buffer in buffers:
                    buffer.fill(1)
                rows.append((cold.first_token, warm.first_token, size / seconds, limit(*buffers)))
        cold, warm, rate, most = np.median(rows, axis=0)
        print(
            f"{transport}: first token {cold:.2f} s cold, {warm:.3f} s pulled: {cold / warm:.1f}x"
        )
        print(
            f"{transport}: {rate / 1e9:.1f} GB/s pulled, {most / 1e9:.1f} plain: {rate / most:.0%}"
        )


async def vllm(model):
    """`prefix`, between replicas whose engine is vLLM."""
    flags = "--engine vllm --dtype float32 --kv-cache-size 1GiB --engine-arg enforce_eager=true"
    await prefix(model, ["auto"], flags)


async def split(model):
    """Running streams' gaps, when all is quiet and while long prompts keep coming."""
    for flags in ("--prefill 1 --decode 1", "--replicas 2"):
        async with serving(model, flags) as asker:
            streams = asyncio.create_task(asker.at_once(STREAMS, 128, 4000))
            await asyncio.sleep(SETTLE_SECONDS)
            timings, started = asker.client.timings[:], time.perf_counter()
            await asyncio.sleep(20)
            middle = time.perf_counter()
            for _ in range(6):
                await asker.ask(asker.prompts.text(PREFIX_TOKENS), 16)
            streams.cancel()
        gaps = [
            (at, gap) for it in timings for at, gap in zip(it.arrivals[1:], it.gaps, strict=True)
        ]
        quiet = np.percentile([gap for at, gap in gaps if started < at < middle], 99)
        busy = np.percentile([gap for at, gap in gaps if middle < at], 99)
        figures = f"{quiet * 1e3:.0f} ms quiet, {busy * 1e3:.0f} ms busy: {busy / quiet:.2f}x"
        print(f"{flags}: p99 gap {figures}")


async def kill(model):
    """The longest pause of streams with 256-token prompts, when a replica of theirs is killed."""
    async with serving(model, "--replicas 2") as asker:
        for count in (1, 8):
            pauses = []
            for _ in range(ROUNDS):
                streams = asyncio.create_task(asker.at_once(count, 256, 96))
                await asyncio.sleep(0.1)
                timings = asker.client.timings[-count:]
                while min(len(timing.arrivals) for timing in timings) < 32:
                    await asyncio.sleep(0.01)
                busiest = max(await replicas(asker), key=lambda replica: replica["running"])
                os.kill(busiest["pids"][0], signal.SIGKILL)
                await streams
                pauses.append(max(gap for timing in timings for gap in timing.gaps[31:]))
                while any(replica["state"] != "ready" for replica in await replicas(asker)):
                    await asyncio.sleep(0.1)
                await asyncio.sleep(SETTLE_SECONDS)
            median, longest = statistics.median(pauses), max(pauses)
            print(f"{count} streams: a pause of {median:.2f} s, and at most {longest:.2f} s")


def main():
    parts = {part.__name__: part for part in (prefix, split, kill, vllm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["prefix", "split", "kill"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    for name in arguments.parts:
        asyncio.run(parts[name](arguments.model))


if __name__ == "__main__":
    main()
