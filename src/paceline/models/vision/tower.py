"""A `transformers` vision tower, whose linear layers and attention are ours."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from paceline.errors import StartupError
from paceline.kernels.ops import Ops
from paceline.models.folder import MODEL_FILES, library_folder
from paceline.models.modules.linears import Linears
from paceline.models.modules.mutual import MutualAttention
from paceline.models.vision.families import Inputs
from paceline.models.vision.pixels import read_pixels
from paceline.models.vision.processor import Processor
from paceline.protocol import Embeddings, Image

_DECODERS = ("language_model", "text_model")


class Tower:
    def __init__(self, folder: Path, ops: Ops) -> None:
        self._processor, self._dtype = Processor(folder), ops.dtype
        self.pause: Callable[[], None] = lambda: None  # called every few milliseconds of work
        self._attend = MutualAttention(ops, lambda: self.pause())
        transformers.AttentionInterface.register(name := f"paceline_{id(self)}", self._attention)
        with library_folder(folder, MODEL_FILES, "can't load the vision tower") as clean:
            self._module = _load_without_decoder(clean, ops.dtype, name)
        Linears(ops, pause=lambda: self.pause()).replace_within(self._module)
        self._module.float()  # what is left to PyTorch

    def prepare(self, image: Image) -> Inputs:
        """Any thread may call this at any time."""
        return self._processor.inputs(read_pixels(image.file, image.is_small))

    def encode(self, image: Image, inputs: Inputs) -> Embeddings:
        pixels = torch.from_numpy(inputs["pixel_values"]).float()
        if self._processor.family.has_grid:
            calls = [(pixels, torch.from_numpy(inputs["image_grid_thw"]))]
        else:  # a tile at a time, whose activations fit the processor's caches
            calls = [(tile,) for tile in pixels.split(1, dim=-4)]
        with torch.no_grad():
            parts = [self._module.get_image_features(*it).pooler_output[0] for it in calls]
        rows = torch.cat(parts).to(self._dtype)
        if len(rows) != image.rows_from(0):
            raise ValueError(f"the tower gave {len(rows)} rows for {image.rows_from(0)} tokens")
        return Embeddings(image.key, len(rows), rows.view(torch.uint8).numpy().tobytes())

    def _attention(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        attention_mask: None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        queries, keys, values = (it[0].transpose(0, 1) for it in (queries, keys, values))
        return self._attend(queries, keys, values, options["scaling"])[None], None


def _load_without_decoder(folder: Path, dtype: torch.dtype, attention: str) -> Any:
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()  # it would list the decoder's tensors
    config = transformers.AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    text.num_hidden_layers, text.layer_types = 0, []
    whole, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, config=config, dtype=dtype, attn_implementation=attention, output_loading_info=True
    )
    if missing := report["missing_keys"]:
        raise StartupError(f"the checkpoint lacks the tensor {min(missing)}")
    for name in _DECODERS:
        setattr(whole.model, name, None)
    return whole.model.requires_grad_(False)
