"""Gemma 2 and 3: norms on both sides of each block, and windows on most layers."""

from dataclasses import replace

from paceline.models.architecture import Architecture, Config, NormNames, llama_like


def describe_2(config: Config) -> Architecture:
    return llama_like(
        config,
        window=config.sliding_window,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        norms=NormNames(
            after_attention="post_attention_layernorm",
            before_mlp="pre_feedforward_layernorm",
            after_mlp="post_feedforward_layernorm",
        ),
        norm_offset=1,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        score_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
    )


def describe_3(config: Config) -> Architecture:
    return replace(describe_2(config), head_norms=True, score_cap=None)
