"""DeepSeek-V2 and V3: latent attention, and experts in groups beside some that are shared."""

import math
from dataclasses import replace

from paceline.errors import StartupError
from paceline.expert_routing import ExpertRouting
from paceline.models.architecture import Architecture, Config, Experts, Latent, llama_like


def describe_2(config: Config) -> Architecture:
    if config.topk_method not in ("greedy", "group_limited_greedy") or config.mlp_bias:
        raise StartupError("topk_method must be greedy or group_limited_greedy, and mlp_bias false")
    routing = ExpertRouting(config.num_experts_per_tok, False, config.routed_scaling_factor)
    if config.topk_method != "greedy":
        routing = replace(routing, groups=config.n_group, chosen_groups=config.topk_group)
    return _describe(config, routing, rotates_neighbours=True)


def describe_3(config: Config) -> Architecture:
    routing = ExpertRouting(
        chosen=config.num_experts_per_tok,
        renormalizes=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        is_sigmoid=True,
        groups=config.n_group,
        chosen_groups=config.topk_group,
        group_score_terms=2,
    )
    model = _describe(config, routing, config.rope_interleave)
    return replace(model, unused_layers=getattr(config, "num_nextn_predict_layers", 0))


def _describe(config: Config, routing: ExpertRouting, rotates_neighbours: bool) -> Architecture:
    if config.attention_bias:
        raise StartupError("attention_bias is not supported with latent attention")
    latent = Latent(
        rank=config.kv_lora_rank,
        query_rank=config.q_lora_rank,
        plain=config.qk_nope_head_dim,
        turning=config.qk_rope_head_dim,
        value=config.v_head_dim,
        epsilon=1e-6,
    )
    experts = Experts(
        count=config.n_routed_experts,
        intermediate=config.moe_intermediate_size,
        layers=tuple(range(config.first_k_dense_replace, config.num_hidden_layers)),
        routing=routing,
        shared=config.n_shared_experts,
        has_preferences=routing.is_sigmoid,
    )
    rope, scale = config.rope_parameters, (latent.plain + latent.turning) ** -0.5
    if rope["rope_type"] != "default" and rope["factor"] > 1:
        scale *= (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2
    model = llama_like(config, rotates_neighbours=rotates_neighbours, attention_scale=scale)
    size = latent.rank + latent.turning
    return replace(model, kv_heads=1, head_size=size, latent=latent, experts=experts)
