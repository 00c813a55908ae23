"""Phi-3, Phi-3.5 and Phi-4: Llama with fused weights."""

from paceline.models.architecture import Architecture, Config, llama_like


def describe(config: Config) -> Architecture:
    return llama_like(
        config,
        window=config.sliding_window,
        fused_qkv=True,
        fused_gate_up=True,
        may_rotate_part=True,
    )
