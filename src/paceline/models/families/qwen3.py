"""Qwen3: a norm on each head of the queries and keys."""

from paceline.models.architecture import Architecture, Config, llama_like


def describe(config: Config) -> Architecture:
    bias = config.attention_bias
    return llama_like(
        config, window=config.sliding_window, qkv_bias=bias, output_bias=bias, head_norms=True
    )
