"""Loads one rank's share of a pipeline, within the memory that is there."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from paceline import __version__
from paceline.errors import StartupError
from paceline.host import PROCESS_BYTES, available_memory, format_size, require_memory
from paceline.kernels.device import Device
from paceline.kv.keys import digest
from paceline.models.folder import library_folder
from paceline.models.pipeline_folder import read_components, weighty_components
from paceline.models.stored import StoredTensor, list_tensors, main_dtype
from paceline.settings import Budget, EngineOptions

DENOISERS = ("transformer", "unet")
_TEXT_PARTS = ("text_encoder", "tokenizer")


class Checkpoint:
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self._folder, self._options = folder, options
        self._components = components = weighty_components(folder)
        self._tensors: dict[str, list[StoredTensor]] = {
            name: [
                tensor
                for path in it.weight_files(it.variant)
                for tensor in list_tensors(path, lambda size: None)
            ]
            for name, it in components.items()
        }
        main = [it for it in DENOISERS if it in components] or components
        self._saved = main_dtype((it for name in main for it in self._tensors[name]), folder)
        self.dtype = self._saved if options.dtype == "auto" else getattr(torch, options.dtype)

    @property
    def identity(self) -> bytes:
        shapes = {name: [(it.name, it.shape) for it in own] for name, own in self._tensors.items()}
        return digest(shapes, str(self.dtype), __version__, diffusers.__version__)

    def size(self, prefix: str | tuple[str, ...] = "") -> int:
        """In memory, of the components whose names begin so."""
        parts = (own for name, own in self._tensors.items() if name.startswith(prefix))
        return self.dtype.itemsize * sum(math.prod(it.shape) for own in parts for it in own)

    @property
    def replica_bytes(self) -> int:
        return sum(map(self._rank_bytes, range(self._options.shape.tp)))

    def _rank_bytes(self, rank: int) -> int:
        divided = self.size("transformer")
        others_hold = divided - divided // self._options.shape.tp
        return self.size() - others_hold - (self.size(_TEXT_PARTS) if rank else 0)

    def require_room(self, device: Device | None) -> None:
        if not device:
            budget = self._options.budget or Budget(available_memory())
            size = int(budget.caches * self.replica_bytes) + budget.processes * PROCESS_BYTES
            return require_memory(size, "the model's weights and processes", budget.memory)
        own, free = self._rank_bytes(self._options.rank), device.memory()[0]
        if own > free:
            raise StartupError(
                f"not enough memory on {device.name}: a rank's weights need {format_size(own)}, "
                f"and {format_size(free)} is free"
            )

    def load(self, place: torch.device, divide: Callable[[torch.nn.Module], None] | None) -> Any:
        for library in (diffusers, transformers):
            library.utils.logging.set_verbosity_error()  # their warnings quote prompts
            library.utils.logging.disable_progress_bar()
        options = self._options
        left_out = [
            name
            for name in read_components(self._folder)
            if options.rank and name.startswith(_TEXT_PARTS)
        ]
        patterns = ["model_index.json", "*.py", "[!.]*/[!.]*.*"]
        with library_folder(self._folder, patterns, "the pipeline can't be loaded") as folder:
            for name, component in self._components.items():
                # The library takes one variant for all, so each one's goes under the plain name.
                if variant := component.variant:
                    entry = folder / name / component.entry(variant).name
                    entry.replace(entry.with_name(entry.name.replace(f".{variant}", "")))
            pipeline = diffusers.DiffusionPipeline.from_pretrained(
                folder,
                # As it is saved, a transformer is only mapped until it has been divided.
                dtype={"default": self.dtype} | ({"transformer": self._saved} if divide else {}),
                use_safetensors=True,
                local_files_only=True,
                trust_remote_code=options.trust_remote_code,
                **dict.fromkeys(left_out),
            )
        if divide:
            divide(pipeline.transformer.requires_grad_(False))
            pipeline.transformer.to(self.dtype)
        pipeline.to(place, silence_dtype_warnings=True)
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                _let_go_of_files(part)
        if hasattr(getattr(pipeline, "vae", None), "use_slicing"):
            pipeline.vae.use_slicing = True  # or a batch would multiply its large activations
        return pipeline


def _let_go_of_files(module: torch.nn.Module) -> None:
    """Mapped weights would change with their file, and keep all of it in the process."""
    for tensor in (*module.parameters(), *module.buffers()):
        own = getattr(tensor, "_local_tensor", tensor)
        if own.is_cpu and not own.untyped_storage().resizable():
            own.data = own.data.clone()
