"""Sums and joins a replica's tensors. On CPUs that is through shared memory, as gloo is slow."""

from typing import BinaryIO

import torch
from torch import distributed

from paceline.diffusion.lockstep import Lockstep
from paceline.memory import SharedMemory, round_up

_ALIGNMENT = 64


class Collectives:
    def __init__(self, lockstep: Lockstep, ranks: int, exchange_file: BinaryIO) -> None:
        self._lockstep, self._ranks, self._file = lockstep, ranks, exchange_file
        self._memory = torch.empty(0, dtype=torch.uint8)

    def sum(self, own: torch.Tensor) -> torch.Tensor:
        if not own.is_cpu:
            self._lockstep.meet()
            distributed.all_reduce(own)
            return own
        first, second, *others = self._share(own)
        total = first + second  # in one order, so that all ranks get the same bits
        for other in others:
            total += other
        self._lockstep.meet()  # before any rank writes there again
        return total

    def join(self, own: torch.Tensor) -> torch.Tensor:
        if not own.is_cpu:
            parts = [torch.empty_like(own) for _ in range(self._ranks)]
            self._lockstep.meet()
            distributed.all_gather(parts, own.contiguous())
            return torch.cat(parts, -1)
        whole = torch.cat(self._share(own), -1)
        self._lockstep.meet()
        return whole

    def _share(self, own: torch.Tensor) -> list[torch.Tensor]:
        stride = round_up(own.nbytes, _ALIGNMENT)
        if len(self._memory) < self._ranks * stride:
            self._memory = torch.from_numpy(SharedMemory(self._file, self._ranks * stride).bytes)
        places = (self._memory[rank * stride :][: own.nbytes] for rank in range(self._ranks))
        parts = [it.view(own.dtype).view(own.shape) for it in places]
        parts[self._lockstep.rank].copy_(own)
        self._lockstep.meet()
        return parts
