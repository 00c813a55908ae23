"""The GPU's back end: on a real one if there is any, and otherwise under Triton's interpreter.

It needs no web library, since a host with a GPU may lack those.
"""

import os

import pytest
import torch

from paceline.kernels.device import open_device
from paceline.settings import EngineOptions

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton, as transformers may
DEVICE = open_device("cuda", 0)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="this host has no NVIDIA GPU")


def gpu_engine(folder, **options):
    from engines import load_engine

    own = EngineOptions(**{"kv_cache_bytes": 1 << 24, "max_num_seqs": 8} | options)
    return load_engine(folder, own, device=DEVICE)
