"""Llama, and the many models of its shape, such as SmolLM2."""

from paceline.models.architecture import Architecture, Config, llama_like


def describe(config: Config) -> Architecture:
    bias = config.attention_bias
    return llama_like(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)
