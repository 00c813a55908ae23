"""Carries a worker's part of blocks between vLLM's cache and the replica's pool, on any hosts."""

import contextlib
import math
import socket
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import FullAttentionSpec

from paceline.channel import Channel
from paceline.kv.holder import Holder
from paceline.kv.keys import BLOCK_TOKENS
from paceline.kv.reader import Reader
from paceline.kv.sources import PeerSource, move
from paceline.kv.store import BlockStore, size_of, stride_of
from paceline.memory import anonymous_file
from paceline.protocol import Part, Peer
from paceline.settings import Network
from paceline.vllm_engine.wire import Hello, Missed, Saved

_TRAY_BYTES = 32 << 20
_MAX_BACKLOG = 4


class Loading(NamedTuple):
    attempt: int
    pool: Peer
    first: int  # among its request's blocks
    keys: list[bytes]
    blocks: list[int]  # vLLM's


class Tray:
    def __init__(
        self, layers: list[torch.Tensor], part: Part, form: str, channel: Channel, network: Network
    ) -> None:
        """A layer is [block][head][token][content], though kernels may reorder a head's bytes."""
        self._layers, self._form, self._channel = layers, form, channel
        if channel.connection.family != socket.AF_UNIX:  # it may be on a host of its own
            network = replace(network, host=channel.connection.getsockname()[0])
        self._network = network
        self._size = max(1, _TRAY_BYTES // stride_of(part))
        self._inward, self._outward = (
            BlockStore(anonymous_file("tray"), self._size, part) for _ in range(2)
        )
        self._holding = Holder(self._outward, self._network).holding
        self._pool: tuple[PeerSource, Reader] | None = None
        self._failed: set[int] = set()
        self._saver, self._backlog = ThreadPoolExecutor(1, "save"), deque[Future[None]]()

    def hello(self) -> Hello:
        return Hello(True, self._holding, self._form)

    def load(self, order: Loading) -> None:
        if not self._pool:
            reader = Reader(order.pool.holdings, self._inward, self._network)
            self._pool = PeerSource(order.pool, self._network), reader
        (source, reader), done = self._pool, 0
        with contextlib.suppress(OSError):
            while names := [(0, key) for key in order.keys[done : done + self._size]]:
                good = move(
                    source, names, list(range(len(names))), partial(reader.copy, seconds=math.inf)
                )
                count = [*good, False].index(False)
                blocks = self._indexes(order.blocks[done : done + count])
                for layer, data in zip(
                    self._layers, self._by_layer(self._inward, count), strict=True
                ):
                    layer[blocks] = data.to(layer.device)
                done += count
                if count < len(names):
                    break
        if done < len(order.keys):
            self._failed.update(order.blocks[done:])
            self._channel.send(Missed(order.attempt, order.first + done))

    def take_failed(self) -> set[int]:
        failed, self._failed = self._failed, set()
        return failed

    def save(self, saves: dict[bytes, int], step: int, waits: bool) -> None:
        keys, blocks = list(saves), list(saves.values())
        for start in range(0, len(keys), self._size):
            some = slice(start, start + self._size)
            # Copied in the step's own queue, before vLLM can reuse them.
            indexes = self._indexes(blocks[some])
            copies = [layer[indexes] for layer in self._layers]
            note = Saved(step, [(0, key) for key in keys[some]])
            self._backlog.append(
                self._saver.submit(self._hand_over, note, copies, _stream_of(copies[0]))
            )
            while len(self._backlog) > _MAX_BACKLOG:
                self._backlog.popleft().result()
        while self._backlog and (waits or self._backlog[0].done()):
            self._backlog.popleft().result()

    def _hand_over(self, note: Saved, copies: list[torch.Tensor], stream: Any) -> None:
        with stream, torch.inference_mode():
            for place, data in zip(
                self._by_layer(self._outward, len(note.names)), copies, strict=True
            ):
                if data.is_cpu:  # PyTorch would start a second team of threads
                    place.view(torch.uint8).numpy()[:] = data.contiguous().view(torch.uint8).numpy()
                else:
                    place.copy_(data)
        self._channel.send(note)
        self._channel.receive()

    def _indexes(self, blocks: list[int]) -> torch.Tensor:
        return torch.tensor(blocks, dtype=torch.long).to(self._layers[0].device, non_blocking=True)

    def _by_layer(self, store: BlockStore, blocks: int) -> tuple[torch.Tensor, ...]:
        first, rows = (
            self._layers[0],
            store.bytes[: self._size * store.stride].reshape(self._size, -1),
        )
        whole = torch.from_numpy(rows)[:, : size_of(store.part)].view(first.dtype)
        return whole.unflatten(1, (-1, *first.shape[1:]))[:blocks].unbind(1)


def open_tray(
    caches: dict[str, torch.Tensor],
    config: Any,
    cache_config: Any,
    channel: Channel,
    network: Network,
) -> Tray | None:
    """None unless all layers keep every position, in blocks that are alike and of our size."""
    groups = cache_config.kv_cache_groups
    if len(groups) != 1 or not isinstance(groups[0].kv_cache_spec, FullAttentionSpec):
        return None
    by_index = {extract_layer_index(name): caches[name] for name in groups[0].layer_names}
    layers, start = [by_index[it] for it in sorted(by_index)], min(by_index)
    first, is_unbroken = layers[0], max(by_index) + 1 - start == len(groups[0].layer_names)
    is_alike = len({(it.shape, it.dtype) for it in layers}) == 1
    if not (is_unbroken and is_alike and first.dim() == 4 and first.shape[2] == BLOCK_TOKENS):
        return None
    heads = 1 if config.model_config.use_mla else config.model_config.get_total_num_kv_heads()
    head = get_tensor_model_parallel_rank() * heads // config.parallel_config.tensor_parallel_size
    part = Part(((start, start + len(layers)),), (head, head + first.shape[1]), first[0, 0].nbytes)
    # Its kernels pack a block in their own way for each kind of processor.
    processor = (
        torch.cuda.get_device_capability(first.device)
        if first.is_cuda
        else (torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported())
    )
    form = f"{first.device.type} {processor} {first.dtype} {cache_config.kv_cache_layout}"
    return Tray(layers, part, form, channel, network)


def _stream_of(tensor: torch.Tensor) -> Any:
    """For another thread to queue work behind this one's."""
    if tensor.is_cuda:
        return torch.cuda.stream(torch.cuda.current_stream(tensor.device))
    return contextlib.nullcontext()
