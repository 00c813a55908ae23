"""Divides a transformer's blocks among ranks, by a plan for each family."""

from typing import Any, Literal

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from paceline.diffusion.collectives import Collectives

# By outputs; by inputs, and then summed; by outputs, and then joined; by inputs in two runs.
type Split = Literal["columns", "rows", "joined", "two runs"]
type Plan = dict[str, Split]


def _attention(name: str) -> Plan:
    inward = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")
    plan: Plan = {f"{name}.{it}": "columns" for it in inward}
    return plan | {f"{name}.to_out.0": "rows", f"{name}.to_add_out": "rows"}


def _stream(modulation: str, mlp: str) -> Plan:
    return {modulation: "joined", f"{mlp}.net.0.proj": "columns", f"{mlp}.net.2": "rows"}


_JOINT = (
    _attention("attn")
    | _stream("norm1.linear", "ff")
    | _stream("norm1_context.linear", "ff_context")
)
_PLANS: dict[str, Plan] = {  # by a block's class
    "FluxTransformerBlock": _JOINT,
    "FluxSingleTransformerBlock": _attention("attn")
    | {"norm.linear": "joined", "proj_mlp": "columns", "proj_out": "two runs"},
    "JointTransformerBlock": _JOINT | _attention("attn2"),
    "QwenImageTransformerBlock": _attention("attn")
    | _stream("img_mod.1", "img_mlp")
    | _stream("txt_mod.1", "txt_mlp"),
}


def shard(transformer: torch.nn.Module, mesh: DeviceMesh, collectives: Collectives) -> None:
    for block in list(transformer.modules()):
        plan = _PLANS.get(type(block).__name__, {})
        for name, part in list(block.named_modules()) if plan else ():
            if name in ("attn", "attn2"):
                _keep_own_heads(part, mesh.size())
            if split := plan.get(name):
                _split(part, split, mesh)
                if split != "columns":
                    complete = collectives.join if split == "joined" else collectives.sum
                    part.register_forward_hook(lambda layer, x, own, it=complete: it(own))


def held_bytes(module: torch.nn.Module) -> int:
    return sum(getattr(it, "_local_tensor", it).nbytes for it in module.parameters())


def _keep_own_heads(attention: Any, ranks: int) -> None:
    attention.heads //= ranks
    attention.inner_dim //= ranks


def _split(linear: Any, split: Split, mesh: DeviceMesh) -> None:
    if split == "two runs":
        # It reads heads and then MLP units, and a rank has its own share of each.
        runs = linear.weight.tensor_split([linear.out_features], dim=1)
        shares = [run.unflatten(1, (mesh.size(), -1)) for run in runs]
        linear.weight.data = torch.cat(shares, dim=2).flatten(1)
    style = (
        ColwiseParallel()
        if split in ("columns", "joined")
        else RowwiseParallel(output_layouts=Partial())
    )
    # Every rank has read the weights, so none need be sent.
    parallelize_module(linear, mesh, style, src_data_rank=None)
