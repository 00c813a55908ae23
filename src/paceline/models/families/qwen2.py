"""Qwen2 and Qwen2.5: biased queries, keys and values."""

from paceline.models.architecture import Architecture, Config, llama_like


def describe(config: Config) -> Architecture:
    return llama_like(config, window=config.sliding_window, qkv_bias=True)
