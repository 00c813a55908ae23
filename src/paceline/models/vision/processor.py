"""A vision model's own image processor, which the gateway and the replicas both run."""

from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from paceline.errors import StartupError, explained
from paceline.models.config import open_config
from paceline.models.folder import is_there, library_folder, read_config, read_json
from paceline.models.vision.families import VISION_FAMILIES, Inputs
from paceline.protocol import MAX_CHUNK

_FILES = ("preprocessor_config.json", "processor_config.json")


class Outline(NamedTuple):
    """An image's part of a prompt."""

    text: str
    tokens: int  # the placeholders in that
    columns: int


class Processor:
    def __init__(self, folder: Path, overrides: dict[str, Any]) -> None:
        from transformers import AutoImageProcessor

        with open_config(folder) as self.config:
            self.family = VISION_FAMILIES[self.config.model_type]
            if self.family.is_mutual and self.config.mm_tokens_per_image > MAX_CHUNK:
                raise ValueError(f"mm_tokens_per_image is over the limit of {MAX_CHUNK}")
        failure = f"can't load the image processor in {folder}"
        with library_folder(folder, ["config.json", *_FILES], failure) as clean:
            # Pillow's, even if torchvision is here: the gateway can't import that.
            self._library = AutoImageProcessor.from_pretrained(
                clean, backend="pil", trust_remote_code=False, **overrides
            )
        settable = self._library.valid_kwargs.__annotations__.keys() - {
            *self.family.options,
            "return_tensors",
        }
        if unknown := overrides.keys() - settable:
            raise StartupError(f"--mm-processor-kwargs can't set {min(unknown)} for this model")
        with explained(f"the image processor of {folder} does not work"):
            self.outline((64, 64))

    def inputs(self, image: Image.Image, **options: object) -> Inputs:
        return self._library([image], return_tensors="np", **self.family.options, **options)

    def outline(self, size: tuple[int, int]) -> Outline:
        """It depends on sizes alone, so a blank picture will do, treated in the cheapest way."""
        skipped = dict.fromkeys(["do_convert_rgb", "do_rescale", "do_normalize"], False)
        inputs = self.inputs(Image.new("L", size), resample=Image.Resampling.NEAREST, **skipped)
        text, columns = self.family.spell(self.config, inputs, self.family.placeholder), 0
        if self.family.has_grid:
            merged = self.config.vision_config.spatial_merge_size
            columns = int(inputs["image_grid_thw"][0][2]) // merged
        return Outline(text, text.count(self.family.placeholder), columns)


def pixel_settings(folder: Path) -> object:
    """All that decides an image's embeddings, beside the weights."""
    files = [read_json(path) for name in _FILES if is_there(path := folder / name)]
    return read_config(folder), files, version("transformers"), version("pillow")
