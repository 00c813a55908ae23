"""One copy of a model's weights for all of a host's replicas. The first to come loads it."""

import fcntl
from typing import BinaryIO

import numpy as np

from paceline.errors import StartupError
from paceline.kernels.ops import WeightSpace
from paceline.memory import SharedMemory

_HEADER = 4096  # a byte that is 1 once the weights are whole, then their fingerprint


class SharedWeights:
    """Whoever finds it unsealed fills it, under a lock that the system lifts if they die."""

    def __init__(self, file: BinaryIO, weight_bytes: int) -> None:
        # The rest is room for padding and dequantizing, and takes no memory unless it is written.
        self._memory = SharedMemory(file, 16 * weight_bytes + (64 << 20))

    def __enter__(self) -> WeightSpace:
        fcntl.lockf(self._memory.file, fcntl.LOCK_EX)
        if sealed := bool(self._memory.bytes[0]):
            self.__exit__()
        return WeightSpace(self._memory, _HEADER, sealed)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self._memory.file, fcntl.LOCK_UN)

    def seal(self, fingerprint: bytes) -> None:
        header = self._memory.bytes[: 1 + len(fingerprint)]
        if not header[0]:
            header[1:] = np.frombuffer(fingerprint, np.uint8)
            header[0] = 1
        elif header[1:].tobytes() != fingerprint:
            raise StartupError("the model's files or Paceline's have changed: restart the server")
