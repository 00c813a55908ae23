"""Mistral and Ministral: Llama with a sliding window."""

from paceline.models.architecture import Architecture, Config, llama_like


def describe(config: Config) -> Architecture:
    return llama_like(config, window=config.sliding_window)
