"""Packs adapters' weights, and tells each adaptable matrix where they are."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from paceline.kernels.cpu.adapters import DELTA
from paceline.kernels.cpu.packing import PackedMatrix, Packer
from paceline.kernels.cpu.pointer import Floats
from paceline.kernels.cpu.target import PANEL
from paceline.kernels.ops import Delta, WeightSpace
from paceline.memory import SharedMemory, anonymous_file
from paceline.protocol import MAX_ADAPTERS


class AdapterSlots:
    def __init__(self, dtype: torch.dtype, stored: type[Floats]) -> None:
        self._dtype, self._stored = dtype, stored
        self._filled: dict[int, tuple[SharedMemory, list[PackedMatrix]]] = {}

    @staticmethod
    def adaptable(matrix: PackedMatrix) -> PackedMatrix:
        return replace(matrix, deltas=np.zeros((1 + MAX_ADAPTERS, DELTA), np.int64))

    def fill(self, slot: int, deltas: Sequence[Delta], on_progress: Callable[[], None]) -> None:
        for matrix in self._filled[slot][1] if slot in self._filled else []:
            assert matrix.deltas is not None
            matrix.deltas[slot] = 0
        self._filled.pop(slot, None)
        if not deltas:
            return
        shapes = [it.shape for delta in deltas for it in (*delta.down, *delta.up)]
        room = sum((rows + 2 * PANEL) * (inputs + 2) for rows, inputs in shapes) * self._stored.size
        memory = SharedMemory(anonymous_file("adapter"), room + 256 * len(shapes))
        self._filled[slot] = memory, [delta.matrix for delta in deltas]
        packer = Packer(self._dtype, self._stored, WeightSpace(memory), slims=False)
        for matrix, down, up in deltas:
            first = packer.plain(down, None)
            second = packer.gated(up[0], up[1], None) if matrix.is_gated else packer.plain(up, None)
            places = (it.address // self._stored.size for it in (first, second))
            matrix.deltas[slot] = first.outputs, *places
            on_progress()
