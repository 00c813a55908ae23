"""Draws tokens from a recorded model's logits."""

import numpy as np

from paceline.kernels.cpu import interpreter, sampling
from paceline.kernels.cpu.buffers import Buffer
from paceline.kernels.cpu.record import lay_out
from paceline.kernels.cpu.threads import Program, Threads, address
from paceline.kernels.ops import (
    Draws,
)
from paceline.memory import private_bytes


class Sampler:
    """A program of one command over the model's logits."""

    def __init__(self, logits: Buffer, threads: Threads, max_rows: int) -> None:
        self.logits, self._threads = logits, threads
        self._rows, self._tokens, self._masked = np.zeros((3, max_rows), np.int32)
        mask_words = -(-logits.width // 32)
        self._masks = private_bytes(max_rows * 4 * mask_words).reshape(max_rows, -1)
        self._settings = np.zeros((max_rows, sampling.SETTINGS), np.float32)
        self._count = np.zeros(1, np.int64)
        self._program = Program(threads.most)
        arguments = lay_out(
            sampling.Sample,
            logits=logits.address,
            stride=logits.stride,
            vocabulary=logits.width,
            rows=address(self._rows),
            settings=address(self._settings),
            masked=address(self._masked),
            masks=address(self._masks),
            mask_words=mask_words,
            tokens=address(self._tokens),
            spare=self._program.keep(private_bytes(threads.most * 2 * logits.stride * 4)),
        )
        self._program.add(interpreter.SAMPLE, arguments, address(self._count), 1)
        self._program.finish()

    def run(self, draws: Draws) -> list[int]:
        self._count[0] = count = len(draws.rows)
        self._rows[:count], self._settings[:count] = draws.rows, draws.settings
        self._masked[:count] = 0
        for index, mask in enumerate(draws.masks):
            if mask is not None:
                size = self._masks.shape[1]
                self._masks[index] = np.frombuffer(mask.ljust(size, b"\0"), np.uint8, size)
                self._masked[index] = 1
        self._threads.run(self._program)
        return self._tokens[:count].tolist()
