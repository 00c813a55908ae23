"""What a folder says about how its weights are quantized."""

from pathlib import Path
from typing import Literal

import msgspec

from paceline.errors import StartupError
from paceline.models.folder import is_native, is_there, read_config, read_json


class Quantization(msgspec.Struct, frozen=True):
    quant_method: Literal["gptq", "awq", "fp8"]
    bits: int = 4
    group_size: int = 128  # -1 for all inputs
    checkpoint_format: str = "gptq"
    version: str = "gemm"
    weight_block_size: tuple[int, int] | None = None


def read_quantization(folder: Path) -> Quantization | None:
    config, older = read_json(folder / "config.json"), folder / "quantize_config.json"
    settings = config.get("quantization_config") or config.get("quantization")
    if not settings and is_there(older):
        settings = {"quant_method": "gptq"} | read_json(older)
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in ("gptq", "awq", "fp8"):
        raise StartupError(
            f"the checkpoint is quantized by the method {method!r}; gptq, awq and fp8 are supported"
        )
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        found = msgspec.convert(
            {"checkpoint_format": given.get("format", "gptq")} | given, Quantization
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"quantization_config is not valid: {error}") from error
    rules: dict[str, dict[str, tuple[object, list[object]]]] = {
        "gptq": {
            "bits": (found.bits, [2, 4, 8]),
            "checkpoint_format": (found.checkpoint_format, ["gptq", "gptq_v2"]),
            "is_marlin_format": (given.get("is_marlin_format", False), [False]),
            "pack_dtype": (given.get("pack_dtype", "int32"), ["int32"]),
        },
        "awq": {"bits": (found.bits, [4]), "version": (found.version.lower(), ["gemm"])},
        "fp8": {"fmt": (given.get("fmt", "e4m3"), ["e4m3"])},
    }
    for name, (value, supported) in rules[method].items():
        if value not in supported:
            raise StartupError(f"{method} with {name} {value!r} is not supported, only {supported}")
    return found


def require_roundable(folder: Path, is_encoder: bool) -> None:
    """For --quantization. Whether an encoder is a native one shows only when it is opened."""
    if found := read_quantization(folder):
        raise StartupError(
            f"the checkpoint is already quantized, by {found.quant_method}: "
            "leave out --quantization"
        )
    if not (is_encoder or is_native(family := read_config(folder)["model_type"])):
        raise StartupError(f"--quantization needs a native family, and {family} is not one")
