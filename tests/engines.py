"""Engines in the test's own process."""

import contextlib
import random
from array import array
from concurrent.futures import ThreadPoolExecutor

import tiny
import torch
from torch.distributed import HashStore, ProcessGroupGloo

from paceline.engine.engine import Engine
from paceline.engine.loader import Ties, load_stage
from paceline.engine.sequence import Sequence
from paceline.kernels.reference import ReferenceOps
from paceline.kv.holder import Holder
from paceline.kv.reader import Reader
from paceline.memory import anonymous_file
from paceline.protocol import Move, Output, Sampling, Submit
from paceline.settings import EngineOptions, Network, Shape


def load_engine(folder, options, ops=None, device=None):
    return Engine(*load_stage(folder, options, Ties(device=device), ops), options)


@contextlib.contextmanager
def cpu_engine(folder, **options):
    engine = load_engine(folder, EngineOptions(**{"threads": 2} | options))
    try:
        yield engine
    finally:
        engine.stage.ops.close()


def gloo(store, rank, size):
    options = ProcessGroupGloo._Options()
    options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return ProcessGroupGloo(store, rank, size, options)


@contextlib.contextmanager
def parallel_engine(folder, tp, back_end="cpu", **options):
    """Each rank on a thread."""
    exchange, store = anonymous_file("exchange"), HashStore()

    def load(rank):
        ops = None if back_end == "cpu" else ReferenceOps(torch.float32, gloo(store, rank, tp))
        own = EngineOptions(shape=Shape(tp), rank=rank, kv_cache_bytes=1 << 26, **options)
        return *load_stage(folder, own, Ties(exchange_file=exchange), ops), own

    def follow(step):
        for stage in engine.stages[1:]:
            stage.expect(step)
            threads[stage].submit(stage.run)

    # Only gloo's ranks wait for each other, and `transformers` loads one model at a time.
    with ThreadPoolExecutor(1 if back_end == "cpu" else tp) as pool:
        ranks = list(pool.map(load, range(tp)))
    engine = Engine(*ranks[0])
    engine.stages, engine.on_step = [stage for stage, _, _ in ranks], follow
    with contextlib.ExitStack() as stack:
        threads = {it: stack.enter_context(ThreadPoolExecutor(1)) for it in engine.stages[1:]}
        yield engine


def copy_blocks(sources, destination, moves, network):
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(contextlib.closing(Holder(it, network))) for it in sources]
        reader = Reader([it.holding for it in holders], destination, network)
        stack.callback(reader.close)
        assert all(reader.copy(moves, 60))


def pull_everything(source, engine):
    """From an engine of one rank, into one of several."""
    network, theirs, ours = Network(b"secret"), source.scheduler.pool, engine.scheduler.pool
    moves = {name: Move(name[0], block, ours.allocate()) for name, block in theirs._blocks.items()}
    for stage in engine.stages:
        copy_blocks([source.stage.store], stage.store, list(moves.values()), network)
    ours.release([ours.publish(move.destination, name) for name, move in moves.items()])


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(2, tiny.VOCABULARY), k=length)


def request(number, prompt, max_tokens=8, root=b"", tenant="", images=(), adapter=0, **sampling):
    tokens = array("i", prompt).tobytes()
    return Submit(
        number,
        tokens,
        len(prompt),
        Sampling(max_tokens, **sampling),
        0,
        root,
        tenant,
        images=images,
        adapter=adapter,
    )


def run(engine, requests, budget=None):
    """Each request's outputs, joined into one."""
    results = {it.id: Output(it.id, []) for it in requests}
    for it in requests:
        engine.scheduler.add(Sequence(it, sights=engine.sights))
    while engine.has_work:
        for output in engine.step(budget).outputs:
            result = results[output.id]
            result.tokens += output.tokens
            result.logprobs += output.logprobs
            result.prompt_logprobs += output.prompt_logprobs
            result.cached_tokens += output.cached_tokens
            result.vector = output.vector
            result.finish, result.error = output.finish, output.error
    return list(results.values())
