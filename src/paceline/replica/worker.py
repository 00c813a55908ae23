"""Loads a model, then alternates between the gateway's messages and the engine's steps."""

import gc
import time
from array import array
from pathlib import Path
from queue import Empty

import torch

from paceline.engine.engine import Engine
from paceline.engine.loader import load_engine
from paceline.errors import StartupError
from paceline.protocol import Cancel, Failed, Load, Loading, Sampling, Submit
from paceline.replica.link import GatewayLink

_PROGRESS_SECONDS = 0.1
_IDLE_SECONDS = 1


def run(link: GatewayLink) -> None:
    order = link.inbox.get()
    assert isinstance(order, Load)
    try:
        engine = _load(link, order)
    except StartupError as error:
        link.send(Failed(str(error)))
        return
    link.send(engine.facts)
    while True:
        if not engine.has_work:
            _handle(engine, _await_message(engine, link))
        while not link.inbox.empty():
            _handle(engine, link.inbox.get())
        link.send(engine.step())


def _load(link: GatewayLink, order: Load) -> Engine:
    reported = 0.0

    def report(done: int, total: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            link.send(Loading(done, total))

    torch.set_num_threads(order.options.threads)
    engine = load_engine(Path(order.folder), order.options, report)
    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    # Whatever is compiled or fails on first use should do so before the first request.
    engine.submit(Submit(-1, array("i", [0]).tobytes(), 1, Sampling(max_tokens=1)))
    engine.step()
    gc.freeze()
    return engine


def _await_message(engine: Engine, link: GatewayLink) -> object:
    try:
        return link.inbox.get(timeout=_IDLE_SECONDS)
    except Empty:
        while link.inbox.empty() and engine.use_idle_moment():
            pass
        return link.inbox.get()


def _handle(engine: Engine, message: object) -> None:
    match message:
        case Submit():
            engine.submit(message)
        case Cancel():
            engine.cancel(message.id)
