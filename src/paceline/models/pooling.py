"""How a model makes a vector or a score of a text, as sentence-transformers saves it."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from paceline.errors import StartupError
from paceline.models.folder import (
    KnownSettings,
    is_classifier,
    is_there,
    pools,
    read_json,
    read_optional,
    require_applied,
)

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_OLDER_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TEXT_SETTINGS: KnownSettings = {
    **dict.fromkeys(["max_seq_length", "do_lower_case", "modality_config", "unpad_inputs"]),
    "transformer_task": ["feature-extraction", "sequence-classification"],
    "module_output_name": ["token_embeddings", "scores"],
}
_DENSE_SETTINGS: KnownSettings = {
    **dict.fromkeys(["in_features", "out_features", "bias", "activation_function"]),
    **{name: ["sentence_embedding"] for name in ("module_input_name", "module_output_name")},
}
Activation = Literal["Identity", "Tanh", "Sigmoid"]


class Dense(msgspec.Struct, frozen=True):
    folder: str
    activation: Activation


class Pooling(msgspec.Struct, frozen=True):
    task: Literal["embed", "rerank"]
    modes: tuple[Mode, ...] = ()  # side by side. A classifier has its own
    dense: tuple[Dense, ...] = ()
    normalizes: bool = False
    activation: Activation = "Identity"  # of a score
    max_length: int | None = None
    lowercases: bool = False
    prefix: str = ""
    dimensions: int | None = None  # that are kept, at the very end
    template: Literal["unused", "if it fits", "flat", "structured"] = "unused"  # the chat template
    padding: int | None = None  # a token that a decoder's score is not taken from


def read_pooling(folder: Path) -> Pooling | None:
    """None for a model that generates text."""
    if not pools(folder, config := read_json(folder / "config.json")):
        return None
    text = read_optional(
        min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    )
    names = "config_sentence_transformers", "tokenizer_config"
    own, tokenizer = (read_optional(folder / f"{name}.json") for name in names)
    require_applied(text, _TEXT_SETTINGS, "its Transformer module")
    try:
        message = text.get("modality_config", {}).get("message")
        template = "unused" if is_there(folder / "modules.json") else "if it fits"
        length = text.get("max_seq_length") or tokenizer.get("model_max_length")
        fields = {
            "max_length": length and int(min(length, 1 << 30)),
            "dimensions": own.get("truncate_dim"),
            "template": message.get("format", "flat") if message else template,
            "lowercases": text.get("do_lower_case", False),
            "prefix": own["prompts"][name] if (name := own.get("default_prompt_name")) else "",
        }
        head = (
            _scoring(config, own) if is_classifier(config) else _modules(folder, fields["prefix"])
        )
        return msgspec.convert(fields | head, Pooling)
    except (msgspec.ValidationError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(
            f"the sentence-transformers settings in {folder} can't be used: {error!r}"
        ) from error


def _scoring(config: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    if (labels := len(config.get("id2label") or range(config.get("num_labels", 2)))) != 1:
        raise StartupError(f"the checkpoint is a classifier with {labels} labels; a reranker has 1")
    activation = (
        own.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    activation, padding = _class_name(activation or "Sigmoid"), config.get("pad_token_id")
    return {"task": "rerank", "activation": activation, "padding": padding}


def _modules(folder: Path, prefix: str) -> dict[str, Any]:
    listed = read_json(folder / "modules.json", list)
    kinds, paths = [_class_name(it["type"]) for it in listed], [it["path"] for it in listed]
    normalizes = kinds[-1:] == ["Normalize"]
    dense = paths[2 : len(paths) - normalizes]
    if (
        kinds != ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes]
        or paths[0]
    ):
        raise StartupError(
            f"its modules are {', '.join(kinds)}; supported are a Transformer at the top of the "
            "folder, Pooling, any Dense, and Normalize"
        )
    pooling, *layers = (read_json(folder / it / "config.json") for it in (paths[1], *dense))
    for layer in layers:
        require_applied(layer, _DENSE_SETTINGS, "its Dense module")
    if prefix and not pooling.get("include_prompt", True):
        raise StartupError("pooling that leaves out a default prompt is not supported")
    older = [mode for flag, mode in _OLDER_FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or older or "mean"
    return {
        "task": "embed",
        "modes": [modes] if isinstance(modes, str) else modes,
        "dense": [
            {"folder": path, "activation": _class_name(it.get("activation_function", "Tanh"))}
            for path, it in zip(dense, layers, strict=True)
        ],
        "normalizes": normalizes,
    }


def _class_name(path: str) -> str:
    return path.rpartition(".")[2]
