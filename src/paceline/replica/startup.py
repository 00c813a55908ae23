"""Loads a replica's model, and hands over to its worker."""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch

from paceline.engine.loader import load_engine
from paceline.errors import StartupError
from paceline.kv.disk import Disk
from paceline.protocol import Failed, Load, Loading
from paceline.replica.link import GatewayLink
from paceline.replica.worker import Worker

_PROGRESS_SECONDS = 0.1


def run(link: GatewayLink, weights_file: BinaryIO) -> None:
    order = link.inbox.get()
    assert isinstance(order, Load)
    sharing = order.sharing
    try:
        disk = Disk(Path(sharing.disk_folder), sharing.disk_bytes) if sharing.disk_folder else None
        torch.set_num_threads(order.options.threads)
        engine = load_engine(Path(order.folder), order.options, _progress(link), weights_file)
    except StartupError as error:
        return link.send(Failed(str(error)))
    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    engine.warm_up()
    gc.freeze()
    Worker(link, engine, sharing, disk).run()


def _progress(link: GatewayLink) -> Callable[[int, int], None]:
    reported = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            link.send(Loading(done, total))

    return report
