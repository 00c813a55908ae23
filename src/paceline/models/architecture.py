"""All that the native decoder needs to know about a model, whatever its family."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from paceline.errors import StartupError
from paceline.expert_routing import ExpertRouting
from paceline.kv.groups import Window

type Config = Any  # a `transformers` configuration

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class NormNames(NamedTuple):
    """In a layer's weights."""

    before_attention: str = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None


@dataclass(frozen=True)
class Experts:
    count: int
    intermediate: int
    layers: tuple[int, ...]  # the others have one plain MLP
    routing: ExpertRouting
    shared: int = 0  # more of them, which every token takes
    has_preferences: bool = False
    module: str = "mlp"
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def __post_init__(self) -> None:
        routing = self.routing
        in_group, left = divmod(self.count, routing.groups)
        fits = not left and routing.group_score_terms <= in_group
        if not (fits and 0 < routing.chosen <= min(self.count, in_group * routing.chosen_groups)):
            raise StartupError(
                f"a token can't choose {routing.chosen} of {self.count} experts, from "
                f"{routing.chosen_groups} of {routing.groups} groups"
            )


@dataclass(frozen=True)
class Latent:
    """The sizes of attention through one small vector a token."""

    rank: int
    query_rank: int | None
    plain: int  # these two make up a head's query and key
    turning: int
    value: int
    epsilon: float  # of its own two norms

    def __post_init__(self) -> None:
        if any(size % 2 for size in (self.rank, self.plain, self.turning, self.value)):
            raise StartupError("the sizes of latent attention must be even")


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
    activation: Literal["silu", "gelu_tanh"] = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on each head's queries and keys
    norms: NormNames = field(default_factory=NormNames)
    norm_offset: float = 0  # that is added to every norm's weights
    fused_qkv: bool = False  # these two are how the checkpoint has its weights
    fused_gate_up: bool = False
    rotates_neighbours: bool = False  # instead of pairing the two halves of a head
    may_rotate_part: bool = False  # of a head, by partial_rotary_factor
    embedding_scale: float = 1
    attention_scale: float | None = None  # by default, from the head's size
    score_cap: float | None = None
    logit_cap: float | None = None
    experts: Experts | None = None
    latent: Latent | None = None
    unused_layers: int = 0  # that the checkpoint has after the last

    @property
    def value_size(self) -> int:
        """In the cache."""
        return self.latent.rank if self.latent else self.head_size


def llama_like(config: Config, *, window: Window = None, **differences: Any) -> Architecture:
    """`window` applies to the layers that the configuration marks as sliding, or else to all."""
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise StartupError(f"hidden_act {activation!r} is not one of {', '.join(_ACTIVATIONS)}")
    if getattr(config, "use_bidirectional_attention", False):
        raise StartupError("the model's attention runs both ways, so it does not generate text")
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
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        activation=_ACTIVATIONS[activation],
        **differences,
    )
