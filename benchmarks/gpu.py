"""Times the engine on a GPU against that GPU's own limits, on random weights, with no server."""

import argparse
import gc
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from array import array
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from paceline.engine.engine import Engine
from paceline.engine.loader import Ties, load_stage
from paceline.engine.sequence import Sequence
from paceline.errors import StartupError
from paceline.kernels.device import open_device
from paceline.kv.device_store import DeviceStore
from paceline.kv.holder import Holder
from paceline.kv.reader import Reader
from paceline.protocol import Move, Sampling, Submit
from paceline.settings import EngineOptions, Network


class Shape(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    dtype: torch.dtype = torch.bfloat16
    users: int = 64
    context: int = 1024
    steps: int = 100
    side: int = 8192  # of the matrices that measure the limits


SHAPES = {
    "8B": Shape(32, 4096, 14336, 32, 8, 128256),  # Llama-3.1-8B
    "1B": Shape(16, 2048, 8192, 32, 8, 128256),  # Llama-3.2-1B
    "tiny": Shape(1, 32, 32, 2, 1, 64, torch.float32, 2, 20, 2, 64),  # for Triton's interpreter
}
NETWORK = Network(os.urandom(32))


def save_model(shape, folder):
    """Return the number of a layer's weights."""
    hidden, keys = shape.hidden, shape.hidden // shape.heads * shape.kv_heads

    def weight(*size):
        return (torch.randn(size) / size[-1] ** 0.5 + (len(size) == 1)).to(shape.dtype)

    layer = {
        **{f"self_attn.{it}_proj": weight(hidden, hidden) for it in "qo"},
        **{f"self_attn.{it}_proj": weight(keys, hidden) for it in "kv"},
        **{f"mlp.{it}_proj": weight(shape.inner, hidden) for it in ("gate", "up")},
        "mlp.down_proj": weight(hidden, shape.inner),
        **{f"{it}_layernorm": weight(hidden) for it in ("input", "post_attention")},
    }
    table = {"embed_tokens": weight(shape.vocabulary, hidden), "norm": weight(hidden)}
    files, index = (
        [{f"layers.{n}.{k}": v for k, v in layer.items()} for n in range(shape.layers)],
        {},
    )
    for number, tensors in enumerate([*files, table]):
        named = {f"model.{name}.weight": it for name, it in tensors.items()}
        save_file(named, folder / f"{number}.safetensors")
        index |= dict.fromkeys(named, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    names = "num_hidden_layers hidden_size intermediate_size"
    names += " num_attention_heads num_key_value_heads vocab_size"
    config = dict(zip(names.split(), shape, strict=False))
    config |= {"model_type": "llama", "max_position_embeddings": 8192, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    return sum(it.numel() for it in layer.values())


def seconds(device, work, times=10):
    def once():
        device.wait()
        started = time.perf_counter()
        for _ in range(times):
            work()
        device.wait()
        return (time.perf_counter() - started) / times

    return min(once() for _ in range(3))


def limits(device, shape):
    """Bytes a second, counting those read and those written; and FLOP a second."""
    x = torch.randn(shape.side, shape.side, dtype=shape.dtype, device=device.place)
    source, destination = x.repeat(8, 1), x.repeat(8, 1)
    copying = seconds(device, lambda: destination.copy_(source))
    return 2 * source.nbytes / copying, 2 * shape.side**3 / seconds(device, lambda: x @ x)


def add_prompts(engine, count, length, tokens):
    for number in range(count):
        prompt = array("i", random.choices(range(engine.facts.vocabulary), k=length)).tobytes()
        sampling = Sampling(tokens, number, temperature=0.8, top_p=0.95)
        engine.scheduler.add(Sequence(Submit(number, prompt, length, sampling)))


def finish(engine):
    while engine.has_work:
        engine.step(engine.facts.chunk)


def step_seconds(engine, users, context, steps):
    """Of streams alone."""
    add_prompts(engine, users, context, 2 * steps + users)
    streams, times = list(engine.scheduler.waiting.values()), []
    while not all(it.generated for it in streams):
        engine.step(engine.facts.chunk)
    for _ in range(steps):
        started = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - started)
    for stream in streams:
        engine.scheduler.remove(stream.id)
    finish(engine)
    return statistics.median(times)


def hold(blocks, part, network, pipe):
    pipe.send(Holder(DeviceStore(open_device("cuda", 0), blocks, part), network).holding)
    pipe.recv()


def pull_seconds(device, store, blocks):
    """From another process on the same GPU, in a random order."""
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    (holder := spawning.Process(target=hold, args=(blocks, store.part, NETWORK, theirs))).start()
    theirs.close()
    reader = Reader([ours.recv()], store, NETWORK)
    moves = [Move(0, *it) for it in enumerate(random.sample(range(blocks), blocks))]

    def pull():
        assert all(reader.copy(moves, 60))

    taken = seconds(device, pull, 2)
    reader.close()
    ours.send(None)
    holder.join()
    return taken


def measure(device, name):
    shape = SHAPES[name]
    (bandwidth, peak), size = limits(device, shape), shape.dtype.itemsize
    options = EngineOptions(max_num_seqs=shape.users, speculate=False, gpu_share=0.7)
    with tempfile.TemporaryDirectory() as folder:
        weights = shape.layers * save_model(shape, Path(folder))
        engine = Engine(*load_stage(Path(folder), options, Ties(device=device)), options)
    engine.warm_up()
    store, read = engine.stage.store, size * (weights + shape.vocabulary * shape.hidden)

    def row(what, figure, share, target):
        print(f"| {name} | {what} | {figure} | {share:.0%} | {target}% |", flush=True)

    for users, context, target in [(1, shape.context // 8, 80), (shape.users, shape.context, 70)]:
        taken = step_seconds(engine, users, context, shape.steps)
        cached = users * (context + shape.steps / 2) * store.stride / 32
        what = f"{users} decoding at {context} tokens"
        row(what, f"{users / taken:,.0f} tok/s", (read + cached) / taken / bandwidth, target)

    length = 2 * shape.context
    taken = seconds(device, lambda: (add_prompts(engine, 1, length, 1), finish(engine)), 1)
    work = 2 * length * (weights + shape.layers * length * shape.hidden)
    row(f"Prefill of {length} tokens", f"{length / taken:,.0f} tok/s", work / taken / peak, 65)

    blocks = 4 * shape.users
    rate = blocks * store.stride / pull_seconds(device, store, blocks)
    row(f"A pull of {blocks} blocks", f"{rate / 1e9:,.0f} GB/s", 2 * rate / bandwidth, 50)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    try:
        arguments, device = parser.parse_args(), open_device("cuda", 0)
    except StartupError as error:
        parser.error(str(error))
    print(f"| Model | On {device.name} | Speed | Of the limit | Target |\n" + "|---" * 5 + "|")
    for name in arguments.shapes:
        measure(device, name)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
