"""Compiles every kernel for sm_90, at real models' shapes, with no GPU. It prints what each takes.

Launches only compile, so all results are garbage.
"""

import json
import re

import numpy as np
import torch
import triton
from test_kernels import RandomCodes, batch_of
from triton.backends.compiler import GPUTarget

from paceline.kernels.cuda.linear import multiply, sort_visits
from paceline.kernels.cuda.matrices import Table
from paceline.kernels.cuda.ops import CudaOps
from paceline.kernels.cuda.peers import copy_runs
from paceline.kernels.device import Device
from paceline.kernels.ops import Attention, Draws, KVCache, Norm


class Hopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(self, *arguments, grid, warmup, **options):
    kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
    compiled[kernel.hash] = {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "multiplies_tiles": "mma" in kernel.asm["ptx"],
        "loads_vectors": bool(re.search(r"ld\.global\S*\.v4|cp\.async\.cg", kernel.asm["ptx"])),
        "bytes": len(kernel.asm["cubin"]),
    }


triton.runtime.driver.set_active(Hopper())
compiled, launch, triton.JITFunction.run = {}, triton.JITFunction.run, compile_only
device = Device(torch.device("cpu"))
ops = CudaOps(torch.bfloat16, device, 64, 1)
x, norm = torch.zeros(2, 4096, dtype=torch.bfloat16), Norm(torch.ones(4096), 1e-5)
ops.gated_linear(ops.rms_norm(x.float(), norm), ops.matrix([x.repeat(64, 1)]))

# Llama 3, Gemma 2 and DeepSeek.
for heads, kv_heads, size, values, pairs in [
    (32, 8, 128, 128, 64),
    (8, 4, 256, 256, 128),
    (16, 1, 576, 512, 32),
]:
    cache = KVCache(ops.cache_memory(1 << 20), 1, 1 << 19, 32)
    norms = [Norm(torch.ones(size), 1e-6) if size == 256 else None] * 2
    rotary, cap = torch.zeros(64, 2, pairs), 50.0 if size == 256 else None
    layer = Attention(heads, kv_heads, size, values, 0.1, None, rotary, *norms, cache, 0, 0, cap)
    width = (heads + kv_heads) * size + kv_heads * values
    attend = ops.function(lambda qkv, batch, it=layer: ops.attention(qkv, it, batch), width, False)
    attend(torch.zeros(21, width), batch_of([range(20), range(1)]))

groups = torch.arange(4096) // 128
weights = [RandomCodes(kind, 64, groups) for kind in ("int4", "int8", "fp8")]
for weight in [*weights, RandomCodes("int8", 64, groups.flip(0)), x.repeat(32, 1)]:
    table = Table([ops.matrix([weight])], device.place)
    multiply(x, table)
    multiply(x.repeat(32, 1), table, sort_visits(torch.zeros(64), 1))

ops.sample(torch.zeros(1, 128256), Draws(np.zeros(1, np.int32), np.zeros((1, 5), np.float32)))
copy_runs(np.zeros(1, np.int64), np.zeros(1, np.int64), 1 << 17, device)
print(json.dumps(list(compiled.values())))
