"""A `transformers` vision tower, whose linear layers and attention are ours."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers

from paceline.errors import StartupError
from paceline.kernels.ops import Ops
from paceline.models.architecture import Config
from paceline.models.modules.linears import Linears
from paceline.models.modules.mutual import MutualAttention
from paceline.models.vision.families import Inputs
from paceline.models.vision.pixels import read_pixels
from paceline.models.vision.processor import Processor
from paceline.models.weights import Weights
from paceline.protocol import Embeddings, Image

_DECODERS = ("language_model", "text_model")
_OF_DECODER = ("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")


class Tower:
    def __init__(self, processor: Processor, weights: Weights, ops: Ops) -> None:
        self._processor, self._dtype = processor, ops.dtype
        self.pause: Callable[[], None] = lambda: None  # called every few milliseconds of work
        self._attend = MutualAttention(ops, lambda: self.pause())
        transformers.AttentionInterface.register(name := f"paceline_{id(self)}", self._attention)
        self._module = _load_without_decoder(self._processor.config, weights, ops.dtype, name)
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


def _load_without_decoder(
    config: Config, weights: Weights, dtype: torch.dtype, attention: str
) -> Any:
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()  # it would list the decoder's tensors
    config = copy.deepcopy(config)
    for part in (config, text := config.get_text_config()):
        part.__dict__.pop("quantization_config", None)
    text.update({"num_hidden_layers": 0, "layer_types": [], "vocab_size": 1, "pad_token_id": 0})
    whole, report = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=dict(weights.plain_tensors(lambda name: not name.startswith(_OF_DECODER))),
        dtype=dtype,
        attn_implementation=attention,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    for name in sorted([*report["missing_keys"], *(it[0] for it in report["mismatched_keys"])]):
        if not any(part in name for part in (*_DECODERS, "lm_head")):
            raise StartupError(
                f"the checkpoint lacks the tensor {name}, in the shape that config.json implies"
            )
    for name in _DECODERS:
        setattr(whole.model, name, None)
    return whole.model.requires_grad_(False)
