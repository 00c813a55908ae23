"""Process groups of a replica's ranks: NCCL between GPUs, and otherwise gloo."""

import os
from datetime import timedelta
from typing import Any, cast

from torch import distributed
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh

from paceline.errors import one_line
from paceline.kernels.device import Cuda, Device
from paceline.replica.board import Board
from paceline.sockets import interface_of

FOR_EVER = timedelta(days=365)  # the gateway tells a stuck step from a long one, by its progress
_CONNECT_TIME = timedelta(seconds=30)
_STORES: list[Store] = []  # the library keeps only half of one alive


class Groups:
    def __init__(self, board: Board, host: str, device: Device | None) -> None:
        self._host, self._is_nccl = host, isinstance(device, Cuda)
        _STORES.append(store := _BoardStore(board))
        self._store = store

    def join(self, name: str, rank: int, size: int) -> Any:
        """It binds only our host's address."""
        store, library = PrefixStore(name, self._store), cast(Any, distributed)
        if self._is_nccl:
            self._confine_nccl()
            kind, options = library.ProcessGroupNCCL, library.ProcessGroupNCCL.Options()
            options._timeout = FOR_EVER
        else:
            kind, options = library.ProcessGroupGloo, library.ProcessGroupGloo._Options()
            options._devices = [kind.create_device(hostname=self._host)]
            options._timeout, options._threads = _CONNECT_TIME, 1
        try:
            return kind(store, rank, size, options)
        except RuntimeError as error:
            raise ConnectionError(one_line(error)) from error

    def mesh(self, rank: int, size: int) -> DeviceMesh | None:
        """For PyTorch's tensor parallelism, which needs the default group. None for one rank."""
        if size == 1:
            return None
        os.environ["GLOO_SOCKET_IFNAME"] = interface_of(self._host)
        self._confine_nccl()
        back_end, kind = ("nccl", "cuda") if self._is_nccl else ("gloo", "cpu")
        distributed.init_process_group(back_end, None, FOR_EVER, size, rank, self._store)
        return DeviceMesh.from_group(cast(Any, distributed.group.WORLD), kind)

    def _confine_nccl(self) -> None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface_of(self._host)}")
        # Its monitor would poll the store from a thread of its own.
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = os.environ["TORCH_NCCL_PROPAGATE_ERROR"] = "0"


class _BoardStore(Store):
    """The library's own stores would listen on a port, for anyone, or need a shared folder."""

    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board = board

    def set(self, key: str, value: Any) -> None:
        self._board.post(key, value)

    def get(self, key: str) -> bytes:
        return self._board.read(key)

    def wait(self, keys: list[str], *_: object) -> None:
        for key in keys:
            self._board.read(key)
