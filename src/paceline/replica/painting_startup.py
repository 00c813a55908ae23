"""Loads a rank's share of an image pipeline, joins it to the others, and sets it to work."""

import contextlib
import threading
import time
import traceback
from functools import partial
from pathlib import Path
from typing import BinaryIO, NoReturn

import torch
from msgspec.structs import replace

from paceline import heap
from paceline.channel import Channel
from paceline.diffusion.collectives import Collectives
from paceline.diffusion.loading import DENOISERS, Checkpoint
from paceline.diffusion.lockstep import AbandonedError, Lockstep
from paceline.diffusion.modes import describe
from paceline.diffusion.plans import held_bytes, shard
from paceline.diffusion.studio import Studio
from paceline.kernels.device import Device
from paceline.protocol import Facts, Heartbeat, Load, Loading, Paint, Ready, Vote
from paceline.replica.board import Board
from paceline.replica.groups import Groups
from paceline.replica.link import GatewayLink
from paceline.replica.painter import Painter
from paceline.replica.star import join_star


def run_painting(
    link: GatewayLink, board: Board, order: Load, device: Device | None, exchange_file: BinaryIO
) -> NoReturn:
    options, place = order.options, device.place if device else torch.device("cpu")
    torch.set_num_threads(options.threads)
    checkpoint = Checkpoint(Path(order.folder), options)
    checkpoint.require_room(device)
    connections = join_star(board, order.network, options.rank, options.shape.tp)
    lockstep = Lockstep(options.rank, [Channel(it, Paint | Vote) for it in connections])
    mesh = Groups(board, order.network.host, device).mesh(options.rank, options.shape.tp)
    link.send(Loading(0, checkpoint.size()))
    collectives = Collectives(lockstep, options.shape.tp, exchange_file)
    pipeline = checkpoint.load(
        place, partial(shard, mesh=mesh, collectives=collectives) if mesh else None
    )
    studio = Studio(pipeline, lockstep, checkpoint.dtype, options.step_cache)
    link.on_tune = lambda tuning: setattr(studio, "threads", tuning.threads)
    denoisers = [it for name, it in pipeline.components.items() if name in DENOISERS and it]
    shares = board.gather("denoiser", sum(map(held_bytes, denoisers)))
    progress = _Progress(on_cpu=place.type == "cpu")
    heap.end_start()
    if options.rank:
        link.pulse = lambda: Heartbeat(progress.count())
        _follow(studio, lockstep)
    painter = Painter(link, studio, lockstep, options.max_num_seqs)
    link.pulse = lambda: Heartbeat(progress.count() + painter.turns)
    facts = Facts(
        identity=checkpoint.identity,
        fingerprint=checkpoint.identity,
        dtype=str(checkpoint.dtype).removeprefix("torch."),
        device=device.name if device else "cpu",
        own_bytes=0 if device else checkpoint.replica_bytes,
        easel=replace(describe(studio.modes), denoiser_bytes=shares),
    )
    link.send(Ready(facts, (), tokens_per_second=1))
    painter.run()


def _follow(studio: Studio, lockstep: Lockstep) -> NoReturn:
    while True:
        batch = lockstep.links[0].receive().batch
        try:
            with contextlib.suppress(AbandonedError):
                studio.paint(batch)
        except ConnectionError:
            raise
        except Exception:  # noqa: BLE001 (rank 0 has been told, and answers)
            traceback.print_exc()


class _Progress:
    """Layers run. On a CPU one can take minutes, so there it is the time spent computing."""

    def __init__(self, on_cpu: bool) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if on_cpu else None
        self._layers = 0
        if not on_cpu:
            torch.nn.modules.module.register_module_forward_hook(self._note_layer)

    def count(self) -> int:
        return int(10 * time.clock_gettime(self._clock)) if self._clock else self._layers

    def _note_layer(self, *_: object) -> None:
        self._layers += 1
