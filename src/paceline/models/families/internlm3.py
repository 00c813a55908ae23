"""InternLM3: Llama, with other names for its biases."""

from paceline.models.architecture import Architecture, Config, llama_like


def describe(config: Config) -> Architecture:
    return llama_like(
        config, qkv_bias=config.qkv_bias, output_bias=config.bias, mlp_bias=config.bias
    )
