"""Qwen3 with mixtures of experts, Qwen3-Coder among them."""

from dataclasses import replace

from paceline.expert_routing import ExpertRouting
from paceline.models.architecture import Architecture, Config, Experts
from paceline.models.families import qwen3


def describe(config: Config) -> Architecture:
    step, plain = config.decoder_sparse_step, config.mlp_only_layers
    experts = Experts(
        count=config.num_experts,
        intermediate=config.moe_intermediate_size,
        layers=tuple(i for i in range(step - 1, config.num_hidden_layers, step) if i not in plain),
        routing=ExpertRouting(config.num_experts_per_tok, config.norm_topk_prob),
    )
    return replace(qwen3.describe(config), experts=experts)
