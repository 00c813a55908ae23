"""Reads and checks a diffusers pipeline's small files, without loading any weights."""

from pathlib import Path
from typing import NamedTuple

from paceline.errors import StartupError
from paceline.host import require_extra
from paceline.models.folder import indexed_files, is_there, read_json

INDEX = "model_index.json"
VARIANTS = (None, "bf16", "fp16")  # of weights' file names, best first
SHARDABLE = ("FluxTransformer2DModel", "SD3Transformer2DModel", "QwenImageTransformer2DModel")


class Component(NamedTuple):
    folder: Path
    library: str
    kind: str

    @property
    def has_weights(self) -> bool:
        return is_there(self.folder / "config.json") and not self.kind.endswith(
            ("Tokenizer", "TokenizerFast", "Processor", "Extractor")
        )

    def entry(self, variant: str | None) -> Path:
        """The index of its weights' files, or else the one file."""
        stem = "diffusion_pytorch_model" if self._is_diffusers else "model"
        tag = f".{variant}" if variant else ""
        index = self.folder / f"{stem}.safetensors.index{tag}.json"
        return index if is_there(index) else self.folder / f"{stem}{tag}.safetensors"

    def weight_files(self, variant: str | None) -> list[Path]:
        """Whether they are there or not."""
        return indexed_files(entry) if (entry := self.entry(variant)).suffix == ".json" else [entry]

    @property
    def variant(self) -> str | None:
        """The best that is there."""
        return next((it for it in VARIANTS if all(map(Path.exists, self.weight_files(it)))), None)

    @property
    def _is_diffusers(self) -> bool:
        return "_class_name" in read_json(self.folder / "config.json")


def is_pipeline(folder: Path) -> bool:
    return is_there(folder / INDEX)


def read_components(folder: Path) -> dict[str, Component]:
    return {
        name: Component(folder / name, *value)
        for name, value in read_json(folder / INDEX).items()
        if name.isidentifier()
        and not name.startswith("_")
        and isinstance(value, list)
        and list(map(type, value)) == [str, str]
    }


def weighty_components(folder: Path) -> dict[str, Component]:
    return {name: it for name, it in read_components(folder).items() if it.has_weights}


def require_loadable(folder: Path, is_trusted: bool, tp: int) -> None:
    require_extra("diffusion", "diffusers", "an image model needs diffusers")
    kind, components = read_json(folder / INDEX).get("_class_name"), read_components(folder)
    if not kind:
        raise StartupError(f"{folder / INDEX} has no _class_name")
    has_code = any((it.folder / f"{it.library}.py").exists() for it in components.values())
    if (has_code or not isinstance(kind, str)) and not is_trusted:
        raise StartupError(
            "this pipeline comes with its own code: read that, and give --trust-remote-code to "
            "run it"
        )
    if absent := [name for name, it in components.items() if not it.folder.is_dir()]:
        raise StartupError(f"{INDEX} names {absent[0]}, but there is no such folder beside it")
    if tp == 1:
        return
    transformer = components.get("transformer")
    if not transformer or transformer.kind not in SHARDABLE:
        raise StartupError(f"-tp is for Flux, SD3 and Qwen-Image, and not for a {kind}")
    heads = read_json(transformer.folder / "config.json").get("num_attention_heads")
    if isinstance(heads, int) and heads % tp:
        raise StartupError(f"-tp {tp} does not divide the transformer's {heads} attention heads")
