"""GLM-4, and GLM-4-0414, which has a norm after each block too."""

from dataclasses import replace

from paceline.models.architecture import Architecture, Config, NormNames, llama_like


def describe(config: Config) -> Architecture:
    bias = config.attention_bias
    return llama_like(
        config, qkv_bias=bias, fused_gate_up=True, rotates_neighbours=True, may_rotate_part=True
    )


def describe_0414(config: Config) -> Architecture:
    norms = NormNames(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
    return replace(describe(config), norms=norms)
