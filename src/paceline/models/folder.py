"""Reads and checks a model folder's small files, without loading any weights."""

import json
from pathlib import Path
from typing import Any

from paceline.errors import StartupError, one_line
from paceline.models.families import FAMILIES


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8 text: {one_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's config.json, if it describes a model that can be served."""
    config = read_json(folder / "config.json")
    family = config.get("model_type")
    if not isinstance(family, str):
        raise StartupError(f"{folder / 'config.json'} has no model_type")
    if config.get("quantization_config") or config.get("quantization"):
        raise StartupError("quantized checkpoints are not supported; use bf16, fp16 or fp32")
    classes = str(config.get("architectures") or "ForCausalLM")
    if "ForCausalLM" not in classes and "LMHead" not in classes:
        raise StartupError(f"the checkpoint is a {classes}, not a model that generates text")
    if not _has_definition(family) and "AutoModelForCausalLM" not in str(config.get("auto_map")):
        raise StartupError(f"model_type {family!r} is no causal model that transformers knows")
    return config


def require_trust(config: dict[str, Any], is_trusted: bool) -> None:
    if not is_trusted and not _has_definition(config["model_type"]):
        raise StartupError(
            f"this {config['model_type']} model comes with its own code: read that, and give "
            "--trust-remote-code to run it"
        )


def _has_definition(family: str) -> bool:
    if family in FAMILIES:
        return True
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def read_generation_config(folder: Path) -> dict[str, Any]:
    """The model's own sampling defaults and end tokens."""
    path = folder / "generation_config.json"
    settings = read_json(path) if path.exists() else {}
    if settings.get("eos_token_id") is None:
        settings["eos_token_id"] = read_config(folder).get("eos_token_id")
    return settings


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights, whether they are there or not."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise StartupError(f"{index} has no weight_map")
    return [folder / name for name in sorted(set(map(str, names.values())))]
