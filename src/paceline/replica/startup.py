"""Loads a rank's share of the model, joins it to the others, and sets it to work."""

import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NoReturn

import msgspec
import torch

from paceline import heap
from paceline.engine.engine import Engine
from paceline.engine.loader import Ties, load_stage
from paceline.engine.stage import Stage
from paceline.errors import StartupError, one_line
from paceline.kernels.device import Device, open_device
from paceline.kv.holder import Holder
from paceline.kv.nixl_port import NixlPort
from paceline.models.pipeline_folder import is_pipeline, require_loadable
from paceline.protocol import Facts, Heartbeat, Holding, Load, Loading, Part
from paceline.replica.board import Board
from paceline.replica.copier import Copier
from paceline.replica.follower import Follower
from paceline.replica.groups import Groups
from paceline.replica.keeper import FLUSH_SECONDS
from paceline.replica.link import GatewayLink
from paceline.replica.native_worker import NativeWorker
from paceline.replica.relay import GroupRelay
from paceline.replica.star import JOIN_SECONDS, join_star
from paceline.replica.team import Team
from paceline.settings import EngineOptions, Network
from paceline.sockets import Listener, connect
from paceline.vllm_engine.environment import prepare_for_vllm

_PROGRESS_SECONDS = 0.1


def run(link: GatewayLink, weights_file: BinaryIO, exchange_file: BinaryIO) -> NoReturn:
    order = link.inbox.get()
    assert isinstance(order, Load)
    options = order.options
    board = Board(link, options.rank, options.shape.ranks)
    try:
        if options.engine == "vllm":
            order = prepare_for_vllm(order)
            from paceline.replica.vllm_startup import run_vllm  # which needs the extra

            run_vllm(link, order)
        device = open_device(options.device, options.budget.seat if options.budget else 0)
        if device and options.shape.ranks > 1:
            _require_own_devices(device, options)
        if is_pipeline(Path(order.folder)):
            require_loadable(Path(order.folder), options.trust_remote_code, options.shape.tp)
            from paceline.replica.painting_startup import run_painting  # which needs the extra

            run_painting(link, board, order, device, exchange_file)
        stage, facts = _load(link, board, order, device, weights_file, exchange_file)
        if order.network.nixl:
            stage.store.nixl = NixlPort(stage.store, order.network.host)
    except StartupError as error:
        link.fail(str(error))
    except torch.OutOfMemoryError as error:
        link.fail(f"lower --gpu-memory-utilization, or free the GPU: {one_line(error)}")
    link.on_tune = lambda tuning: stage.ops.use_threads(tuning.threads)
    holder, copier = Holder(stage.store, order.network), Copier(stage.store, order.network)
    # Ranks that share a KV head hold the same bytes, so one of them will do.
    holdings: dict[Part, Holding] = {}
    for holding in board.gather("holding", holder.holding):
        holdings.setdefault(holding.part, holding)
    star = join_star(board, order.network, options.rank, options.shape.ranks)
    if options.rank:
        _follow(link, star[0], order, stage, copier)
    engine = Engine(stage, facts, order.options)
    holder.locate = engine.scheduler.pool.locate
    _lead(link, star, order, engine, copier, tuple(holdings.values()))


def _load(
    link: GatewayLink,
    board: Board,
    order: Load,
    device: Device | None,
    weights_file: BinaryIO,
    exchange_file: BinaryIO,
) -> tuple[Stage, Facts]:
    options, hosts = order.options, board.gather("host", order.network.host)
    shape, rank = options.shape, options.rank
    if len(set(hosts)) > 1:
        _require_paths(board, order.network)
    groups = Groups(board, order.network.host, device)
    relay = GroupRelay(groups, shape, rank, device) if shape.pp > 1 else None
    stage_number, own = divmod(rank, shape.tp)
    ranks = groups.join(f"stage {stage_number}", own, shape.tp) if device and shape.tp > 1 else None

    def least(blocks: int) -> int:
        return min(board.gather("blocks", blocks))

    torch.set_num_threads(options.threads)
    ties = Ties(weights_file, exchange_file, device, ranks, relay, least, _progress(link))
    stage, facts = load_stage(Path(order.folder), options, ties)
    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    identities = board.gather("identity", facts.identity)
    for host, identity in zip(hosts, identities, strict=True):
        if identity != identities[0]:
            raise StartupError(f"the model's files or Paceline's differ on {hosts[0]} and {host}")
    adaptable = {k: v for each in board.gather("layers", facts.adaptable) for k, v in each.items()}
    return stage, msgspec.structs.replace(facts, adaptable=adaptable)


def _require_own_devices(device: Device, options: EngineOptions) -> None:
    if not device.runs_triton:
        raise StartupError(f"-tp and -pp need CPUs or NVIDIA GPUs, and not {device.name}")
    here = min(options.shape.ranks, options.budget.processes if options.budget else 1)
    if here > device.count:
        raise StartupError(
            f"each of a replica's ranks needs a GPU of its own: {here} are on a host that has "
            f"{device.count}. --device cpu needs none"
        )


def _require_paths(board: Board, network: Network) -> None:
    """Behind a firewall gloo would wait for minutes, and then name no host."""
    listener = Listener(network, lambda connection: None)
    for address in {it.host: it for it in board.gather("probe", listener.address)}.values():
        try:
            connect(address, network, JOIN_SECONDS).close()
        except OSError as error:
            raise StartupError(
                f"{network.host} can't reach {address.host}: hosts need all TCP ports open to "
                "each other"
            ) from error
    board.gather("probed", True)
    listener.close()


def _lead(
    link: GatewayLink,
    followers: list[socket.socket],
    order: Load,
    engine: Engine,
    copier: Copier,
    holdings: tuple[Holding, ...],
) -> NoReturn:
    def on_lost() -> None:
        link.fail("a link between its ranks broke")

    team = Team(followers, copier, on_lost)
    engine.on_step = team.tell
    try:
        engine.warm_up()
    except StartupError as error:
        link.fail(str(error))
    heap.end_start()
    NativeWorker(link, engine, team, holdings, order).run()


def _follow(
    link: GatewayLink, leader: socket.socket, order: Load, stage: Stage, copier: Copier
) -> NoReturn:
    follower = Follower(leader, stage, copier)
    link.pulse = lambda: Heartbeat(stage.progress())
    if order.disk:  # rank 0 may still want our part of the last blocks
        link.before_exit = lambda: follower.leader_gone.wait(FLUSH_SECONDS)
    heap.end_start()
    follower.run()


def _progress(link: GatewayLink) -> Callable[[int, int], None]:
    reported = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            link.send(Loading(done, total))

    return report
