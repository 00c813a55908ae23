"""The processor that kernels are compiled for, and the shapes that follow from it.

Numba's own NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select another one than the host.
"""

import hashlib
from pathlib import Path

import numba
from numba.core.codegen import get_host_cpu_features

_requested = numba.config.CPU_FEATURES
_listed = get_host_cpu_features() if _requested is None else _requested
FEATURES = frozenset(name[1:] for name in _listed.split(",") if name.startswith("+"))

BF16_DOT = "avx512bf16" in FEATURES
LANES = 16 if "avx512f" in FEATURES else 8 if "avx2" in FEATURES else 4  # fp32s in a vector

# The register tile: its sums, one step's weights and one input must all fit in registers.
TILE_ROWS = 6
TILE_VECTORS = 4 if FEATURES & {"avx512f", "neon"} else 2
# These tiles need a few registers to unpack their weights in.
SLIM_TILE_ROWS, INTEGER_TILE_ROWS = 5, 6 if "avx512vnni" in FEATURES else 5
PANEL = TILE_VECTORS * LANES  # columns of one tile
HALF_PANEL = PANEL // 2

CACHE_LINE = 64


def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


SOURCE_DIGEST = _source_digest()
ROUNDING = f"lanes={LANES} dot={BF16_DOT} fma={bool(FEATURES & {'fma', 'neon'})}"
