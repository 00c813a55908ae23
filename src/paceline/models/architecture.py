"""All that the native decoder needs to know about a model, whatever its family."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from paceline.errors import StartupError
from paceline.kv.groups import Window

Config: TypeAlias = Any  # a `transformers` configuration


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_embeddings: bool
    windows: tuple[Window, ...]  # one a layer
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on each head's queries and keys


def llama_like(config: Config, *, window: Window = None, **differences: bool) -> Architecture:
    """`window` applies to the layers that the configuration marks as sliding, or else to all."""
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"hidden_act {config.hidden_act!r} is not supported; 'silu' is")
    if config.num_hidden_layers < 1:
        raise StartupError("num_hidden_layers must be at least 1")
    if config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("num_attention_heads is no multiple of num_key_value_heads")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return Architecture(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None)
        or config.hidden_size // config.num_attention_heads,
        norm_epsilon=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        **differences,
    )
