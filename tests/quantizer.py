"""Writes a folder's weights in a quantized format, and again as what its codes stand for."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

LINEARS = re.compile(r"(layers|blocks)\.\d+\..*(_proj(_with_mqa)?|\.w\d|\.qkv)\.weight")
FORMATS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 64},
    "gptq, act-order": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "gptq v2, 8 bits": {"quant_method": "gptq", "bits": 8, "group_size": -1}
    | {"checkpoint_format": "gptq_v2"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
}


def _words(values, bits, places=None):
    """Each row's values, with the `places[i]`th of a word's in its `i`th bits."""
    each = values.long().unflatten(1, (-1, 32 // bits))
    places = places or range(32 // bits)
    return sum(each[..., place] << bits * i for i, place in enumerate(places)).int()


def _integers(weight, settings):
    bits, inputs = settings["bits"], weight.shape[1]
    size = settings["group_size"] if settings["group_size"] > 0 else inputs
    groups = torch.arange(inputs) // size
    if settings.get("desc_act"):  # layers with the same inputs get the same order, as in GPTQ
        groups = groups[
            torch.randperm(inputs, generator=torch.Generator().manual_seed(settings.get("seed", 0)))
        ]
    members = [weight[:, groups == it] for it in range(int(groups.max()) + 1)]
    low, high = (torch.stack([it(m, 1) for m in members], 1) for it in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half().clamp(min=1e-6)
    zeros = (-low / scales).round().clamp(0, 2**bits - 1)
    zeros[0, 0] = 0  # which borrows from its neighbour in the first format
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    if settings["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        saved = {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order)}
    else:
        ones = torch.full_like(zeros.T, settings.get("checkpoint_format") != "gptq_v2")
        packed_zeros = _words(zeros.T, bits) - _words(ones, bits)
        saved = {"qweight": _words(codes, bits).T, "qzeros": packed_zeros}
        saved["g_idx"] = groups.int()
    return saved | {"scales": scales.T}, (codes - zeros[:, groups]) * scales[:, groups]


def _fp8(weight, settings):
    height, width = settings.get("weight_block_size", weight.shape)
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    each = (peaks / 448).repeat_interleave(height, 0).repeat_interleave(width, 1)
    each = each[: weight.shape[0], : weight.shape[1]]
    codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    if "weight_block_size" in settings:
        return {"weight": codes, "weight_scale_inv": peaks / 448}, codes.float() * each
    scales = {"weight_scale": peaks.squeeze() / 448, "input_scale": torch.tensor(1.0)}
    return {"weight": codes} | scales, codes.float() * each


def quantize(source, target, settings):
    """Return the quantized folder, and the one for `transformers`."""
    skipped = shutil.ignore_patterns("*.safetensors")
    packed, plain = (
        shutil.copytree(source, target / it, ignore=skipped) for it in ("packed", "plain")
    )
    original = load_file(source / "model.safetensors")
    saved, meant = dict(original), dict(original)
    for name in filter(LINEARS.search, original):
        method = _fp8 if settings["quant_method"] == "fp8" else _integers
        expert = re.search(r"experts\.(\d+)", name)
        own = settings | {"seed": int(expert[1]) if expert else 0}
        tensors, meant[name] = method(saved.pop(name).float(), own)
        saved |= {name.removesuffix("weight") + key: it.contiguous() for key, it in tensors.items()}
    save_file(saved, packed / "model.safetensors")
    save_file(meant, plain / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain
