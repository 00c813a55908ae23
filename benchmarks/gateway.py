"""Times the gateway: routing in a large cluster, and the tokens that one core of it carries."""

import argparse
import asyncio
import gc
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from array import array

import numpy as np
import psutil
import transformers
from servers import Server

from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.member import Member
from paceline.cluster.metrics import Metrics
from paceline.cluster.placer import Placer
from paceline.cluster.quota import Quota
from paceline.cluster.record import Record, TokenChain
from paceline.kv.keys import BLOCK_TOKENS
from paceline.models.hub import locate
from paceline.protocol import Peer, Report, Sampling, Status, frame

REPLICAS, BLOCKS, PROMPT_TOKENS, PROMPTS = 256, 1_000_000, 4096, 500
STREAMS, STREAM_TOKENS = 256, 1000


class Unheard:
    def on_placed(self):
        pass


def routing(model):
    """From a prompt's token ids to the encoded messages for its replica, hashing included."""
    rng, chain_blocks = random.Random(0), PROMPT_TOKENS // BLOCK_TOKENS
    placer = Placer([None], "cache", time.monotonic)
    dispatcher = Dispatcher(placer, Quota(10**6, [""]), Metrics(model), time.monotonic)
    members = [
        Member(Peer(f"replica-{i}", ()), "both", 1000, 10**4, frame) for i in range(REPLICAS)
    ]

    def store(member, keys):
        dispatcher.on_report(member, Report([], Status(), stored=[(0, key) for key in keys]))

    def prompt(holders):
        """`holders` says how many of its leading blocks each member has."""
        tokens = array("i", rng.randbytes(4 * PROMPT_TOKENS))
        keys = TokenChain(b"", tokens).keys
        for member, blocks in holders.items():
            store(member, keys[:blocks])
        return tokens

    for member in members:
        dispatcher.join(member)
        store(member, [os.urandom(32) for _ in range(-(-BLOCKS // REPLICAS))])
    cases = {
        "held by none": dict,
        "held by one": lambda: {rng.choice(members): chain_blocks},
        "held by all": lambda: dict.fromkeys(members, chain_blocks),
        "held by all, to different lengths": lambda: {
            member: rng.randint(1, chain_blocks) for member in members
        },
    }
    gc.freeze()  # as the server does; what is added later is still collected
    for name, holders in cases.items():
        seconds = []
        for tokens in [prompt(holders()) for _ in range(PROMPTS)]:
            started = time.perf_counter()
            dispatcher.submit([Record(TokenChain(b"", tokens), Sampling(16), 0, "", Unheard())])
            seconds.append(time.perf_counter() - started)
        median, tail = np.percentile(seconds, [50, 99]) * 1e3
        print(f"a prompt {name}: {median:.2f} ms, p99 {tail:.2f} ms")


def save_fast_model(model, folder):
    """The model's tokenizer over almost no weights, so that the gateway is the busiest part."""
    for path in locate(model, None, 1).glob("*token*"):
        shutil.copy(path, folder)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.from_pretrained(model, **small, **heads)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


async def carry(model, folder):
    command = f"{sys.executable} -m paceline serve {folder} --served-model-name {{model}}"
    server = Server(f"exec {command} --port {{port}} --threads 1", model)
    try:
        await server.start()
        gateway = psutil.Process(server.pid)
        async with server.asker() as asker:
            for _ in range(3):
                prompts = [asker.prompts.text(32) for _ in range(STREAMS)]
                started, used = time.perf_counter(), sum(gateway.cpu_times()[:2])
                timings = await asyncio.gather(
                    *(asker.ask(it, STREAM_TOKENS, temperature=1, top_p=1) for it in prompts)
                )
                wall, cpu = time.perf_counter() - started, sum(gateway.cpu_times()[:2]) - used
                tokens, events = STREAMS * STREAM_TOKENS, sum(len(it.arrivals) for it in timings)
                print(
                    f"{tokens / wall:,.0f} tok/s reached; {tokens / cpu:,.0f} a second of the "
                    f"gateway's own time; {tokens / events:.2f} tokens an event"
                )
    finally:
        server.signal(signal.SIGKILL)


def streaming(model):
    with tempfile.TemporaryDirectory() as folder:
        save_fast_model(model, folder)
        asyncio.run(carry(model, folder))


def main():
    parts = {part.__name__: part for part in (streaming, routing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.model)


if __name__ == "__main__":
    main()
