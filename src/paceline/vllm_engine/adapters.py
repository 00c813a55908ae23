"""Hands adapters to vLLM, which reads them only from folders."""

import itertools
import json
import os
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

import safetensors.torch
import torch
from vllm.lora.request import LoRARequest

from paceline.memory import anonymous_file
from paceline.models.peft import CONFIG, WEIGHTS
from paceline.models.stored import FLOATS
from paceline.protocol import Factors, SetAdapter, Tensor

_LINGER_SECONDS = 600  # vLLM may still read one for a request that is being cancelled


class Adapters:
    def __init__(self) -> None:
        self.by_slot: dict[int, LoRARequest] = {}
        self._numbers = itertools.count(1)  # vLLM remembers them, so none is used twice
        self._files: dict[int, tuple[tempfile.TemporaryDirectory[str], BinaryIO]] = {}
        self._retired: dict[int, float] = {}

    def set(self, order: SetAdapter) -> None:
        if old := self.by_slot.pop(order.slot, None):
            self._retired[old.lora_int_id] = time.monotonic()
        for number in [
            it for it, at in self._retired.items() if time.monotonic() > at + _LINGER_SECONDS
        ]:
            del self._files[number], self._retired[number]
        if order.modules:
            number, folder = next(self._numbers), tempfile.TemporaryDirectory(prefix="paceline-")
            self._files[number] = folder, _write(Path(folder.name), order.modules)
            self.by_slot[order.slot] = LoRARequest(str(number), number, folder.name)


def _write(folder: Path, modules: dict[str, Factors]) -> BinaryIO:
    """The weights stay in memory, where a kill leaves nothing of them behind."""
    tensors = {}
    for name, it in modules.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = _tensor(it.down)
        tensors[f"base_model.model.{name}.lora_B.weight"] = _tensor(it.up) * it.scale
    (file := anonymous_file("adapter")).write(safetensors.torch.save(tensors))
    (folder / WEIGHTS).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    rank = max(it.down.shape[0] for it in modules.values())
    targets = sorted({name.rpartition(".")[2] for name in modules})
    (folder / CONFIG).write_text(
        json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets})
    )
    return file


def _tensor(saved: Tensor) -> torch.Tensor:
    return (
        torch.frombuffer(bytearray(saved.data), dtype=FLOATS[saved.dtype]).view(saved.shape).float()
    )
