"""Times vision chats against `transformers`, and a second question about an image."""

import argparse
import asyncio
import base64
import io
import json
import signal
import statistics
import sys
import time

import numpy as np
import torch
import transformers
from PIL import Image
from servers import SETTLE_SECONDS, Server

CHATS, TOKENS = 8, 64
QUESTIONS = ["Describe this picture.", "What colours does it have?", "Is it a photograph?"]


def picture(seed, size):
    blots = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(blots).resize(size).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


async def ask(client, file, question, tokens):
    """The seconds to its first token, and the replica that answered."""
    url = "data:image/jpeg;base64," + base64.b64encode(file).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens}
    request |= {"ignore_eos": True, "temperature": 0, "stream": True, "logprobs": tokens == 1}
    sent, first = time.perf_counter(), None
    async with client.http.post(
        f"{client.url}/chat/completions", json=request, raise_for_status=True
    ) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {") and json.loads(line[6:])["choices"][0]["logprobs"]:
                first = first or time.perf_counter() - sent
        return first, reply.headers["x-paceline-replica"]


async def served(model, flags, work):
    server = Server(f"{sys.executable} -m paceline serve {{model}} --port {{port}} {flags}", model)
    try:
        await server.start()
        await asyncio.sleep(SETTLE_SECONDS)
        async with server.asker() as asker:
            await work(asker.client)
    finally:
        server.signal(signal.SIGKILL)


def library_seconds(name, files, dtype):
    """All chats in one batch, in process."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    content = [{"type": "image"}, {"type": "text", "text": QUESTIONS[0]}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    started = time.perf_counter()
    images = [[Image.open(io.BytesIO(file))] for file in files]
    inputs = processor(text=[text] * len(files), images=images, return_tensors="pt")
    with torch.inference_mode():
        model.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    return time.perf_counter() - started


def chats(arguments):
    files = [picture(seed, arguments.size) for seed in range(CHATS)]

    async def work(client):
        started = time.perf_counter()
        await asyncio.gather(*(ask(client, file, QUESTIONS[0], TOKENS) for file in files))
        ours = time.perf_counter() - started
        print(f"{CHATS} chats at once: {ours:.1f} s", flush=True)
        results.append(ours)

    results = []
    asyncio.run(served(arguments.model, "", work))
    theirs = library_seconds(arguments.model, files, arguments.peer_dtype)
    print(f"transformers, {arguments.peer_dtype}: {theirs:.1f} s. Lead: {theirs / results[0]:.2f}x")


def questions(arguments):
    async def work(client):
        rounds = []
        for seed in range(arguments.rounds):
            file = picture(seed, arguments.size)
            rounds.append([await ask(client, file, question, 1) for question in QUESTIONS])
        assert all(first[1] == third[1] != second[1] for first, second, third in rounds)
        first, other, same = (
            statistics.median(it[0] for it in run) for run in zip(*rounds, strict=True)
        )
        print(f"First question: {first:.2f} s")
        print(f"Another, on the other replica: {other:.3f} s, {first / other:.0f}x sooner")
        print(f"Another, on the same replica: {same:.3f} s, {first / same:.0f}x sooner")

    asyncio.run(served(arguments.model, "--replicas 2 --routing round-robin", work))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["chats", "questions"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 640), metavar="PIXELS")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peer-dtype", default="float32", help="bfloat16 is faster with AVX-512 BF16"
    )
    arguments = parser.parse_args()
    {"chats": chats, "questions": questions}[arguments.workload](arguments)
