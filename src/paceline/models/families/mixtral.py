"""Mixtral: Mistral with a mixture of experts in every layer."""

from paceline.expert_routing import ExpertRouting
from paceline.models.architecture import Architecture, Config, Experts, llama_like


def describe(config: Config) -> Architecture:
    experts = Experts(
        count=config.num_local_experts,
        intermediate=config.intermediate_size,
        layers=tuple(range(config.num_hidden_layers)),
        routing=ExpertRouting(config.num_experts_per_tok, renormalizes=True),
        module="block_sparse_moe",
        names=("w1", "w3", "w2"),
    )
    return llama_like(config, window=config.sliding_window, experts=experts)
