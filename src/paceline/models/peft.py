"""Reads a PEFT LoRA adapter, and checks that it is one that we apply in full."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, deserialize

from paceline.errors import StartupError, one_line
from paceline.host import format_size
from paceline.kv.keys import digest
from paceline.models.folder import read_json, require_applied
from paceline.models.names import usual_name
from paceline.protocol import MAX_ADAPTER_RANK, Factors, Facts, Tensor

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MAX_BYTES = 1 << 30
_MAX_SCALE = 1e4
# The word of each float, and its exponent.
_EXPONENTS = {"BF16": ("<u2", 0x7F80), "F16": ("<u2", 0x7C00), "F32": ("<u4", 0x7F800000)}
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# These say how it was trained, or which tensors it has.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
    *("eva_config", "fan_in_fan_out"),
}
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],  # the others change the base
}
_HUB_NAME = re.compile(r"[\w-][\w.-]*/([\w.-]+)")
_SAME_MODEL = re.compile(
    r"^meta-|[-_.](awq|gptq|fp8|fp16|bf16|int\d|\d+bit|bnb|unsloth|hf|w\d+a\d+)\b.*"
)


class _Settings(msgspec.Struct):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    base_model_name_or_path: str = ""


@dataclass(frozen=True, eq=False)
class Adapter:
    key: bytes  # covers all that it adds
    modules: dict[str, Factors]
    base: str

    @property
    def size(self) -> int:
        return sum(len(it.down.data) + len(it.up.data) for it in self.modules.values())

    @property
    def rank(self) -> int:
        return max(it.down.shape[0] for it in self.modules.values())

    def require_fit(self, model: str, facts: Facts) -> None:
        """`model` is the name or folder that is served."""
        if not (shapes := facts.adaptable):
            raise StartupError(
                "adapters need a model of a native family that generates text or, on vLLM, an "
                "unquantized text model with --lora-modules or --engine-arg enable_lora=true"
            )
        if self.rank > facts.max_adapter_rank:
            raise StartupError(
                f"its rank is {self.rank}, but vLLM's max_lora_rank is {facts.max_adapter_rank}"
            )
        for module, factors in self.modules.items():
            down, up = factors.down, factors.up
            if module not in shapes:
                raise StartupError(
                    f"the adapter changes {module}, which the model lacks or which can't be adapted"
                )
            if (up.shape[0], down.shape[1]) != tuple(shapes[module]):
                raise StartupError(
                    f"the adapter is for another base model: its {module} is {up.shape[0]} x "
                    f"{down.shape[1]}, and the model's {shapes[module][0]} x {shapes[module][1]}"
                )
        if len(bases := {_plain_name(self.base), _plain_name(model)}) > 1 and None not in bases:
            raise StartupError(
                f"the adapter is for the base model {self.base}, not {model}; to use it anyway, "
                f"remove base_model_name_or_path from its {CONFIG}"
            )


def read_adapter(folder: Path) -> Adapter:
    settings, modules = _read_settings(folder / CONFIG), {}
    for module, factors in _read_factors(folder / WEIGHTS).items():
        rank = _setting(settings.rank_pattern, module, settings.r)
        if len(factors) < 2 or {factors["A"].shape[0], factors["B"].shape[1]} != {rank}:
            raise StartupError(f"{module} has no lora_A and lora_B of the rank {rank} in {CONFIG}")
        if not 0 < rank <= MAX_ADAPTER_RANK:
            raise StartupError(f"{module} has the rank {rank}; the limit is {MAX_ADAPTER_RANK}")
        alpha = _setting(settings.alpha_pattern, module, settings.lora_alpha)
        scale = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
        if not abs(scale) <= _MAX_SCALE:
            raise StartupError(f"{module} has the lora_alpha {alpha}, which is too large")
        modules[usual_name(module)] = Factors(factors["A"], factors["B"], scale)
    if not modules:
        raise StartupError(f"{folder / WEIGHTS} holds no tensors")
    key = digest({name: digest(it) for name, it in modules.items()})
    return Adapter(key, modules, settings.base_model_name_or_path)


def _read_settings(path: Path) -> _Settings:
    given = {name: value for name, value in read_json(path).items() if value is not None}
    known = dict.fromkeys([*_HARMLESS, *_Settings.__struct_fields__], None) | _ALLOWED
    require_applied(given, known, "the adapter")
    try:
        return msgspec.convert(given, _Settings)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid: {error}") from error


def _read_factors(path: Path) -> dict[str, dict[str, Tensor]]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise StartupError(f"{path} is over the limit of {format_size(_MAX_BYTES)}")
        tensors = deserialize(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise StartupError(f"can't read {path}: {one_line(error)}") from error
    modules: dict[str, dict[str, Tensor]] = {}
    for name, it in sorted(tensors):
        match = _FACTOR.fullmatch(name)
        if not match or len(it["shape"]) != 2 or it["dtype"] not in _EXPONENTS:
            raise StartupError(f"the adapter has {name}, which is no factor of a linear layer")
        word, exponent = _EXPONENTS[it["dtype"]]
        if (np.frombuffer(it["data"], word) & exponent == exponent).any():
            raise StartupError(f"{name} holds numbers that are not finite")
        tensor = Tensor(it["dtype"], (it["shape"][0], it["shape"][1]), bytes(it.pop("data")))
        modules.setdefault(match[1], {})[match[2]] = tensor
    return modules


def _setting(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """A pattern matches the end of a module's name, from a dot on."""
    try:
        matches = (it for key, it in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
        return next(matches, default)
    except (re.error, OverflowError, RecursionError) as error:
        raise StartupError(f"{CONFIG} has a pattern that is not valid: {error}") from error


def _plain_name(model: str) -> str | None:
    """Without its publisher and its precision. None for a folder, whose name says nothing."""
    if not (match := _HUB_NAME.fullmatch(model)) or Path(model).is_dir():
        return None
    return _SAME_MODEL.sub("", match[1].lower())
