"""The kernels, compiled for processors other than this one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.kernels.cpu.target import FEATURES, LANES

AVX2 = "+avx,+avx2,+fma,+f16c"
TARGETS = {
    "avx512": ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"),
    "avx2": ("haswell", AVX2),
    "portable": ("generic", ""),
}
INSPECT = """
from paceline.kernels.cpu import interpreter, pointer, threads
threads.Threads(1, pointer.BF16).close()
print(interpreter.work.inspect_asm(interpreter.work.signatures[0]))
"""

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")


def environment(target):
    name, features = TARGETS[target]
    if missing := {feature[1:] for feature in features.split(",") if feature} - FEATURES:
        pytest.skip(f"this processor lacks {missing}")
    return os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}


@pytest.mark.parametrize(
    "target", [it if it == "avx2" else pytest.param(it, marks=pytest.mark.slow) for it in TARGETS]
)
def test_kernels_match_the_reference_and_themselves(target):
    if target == "avx2" and LANES == 8:
        pytest.skip("every other test runs on this target")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("kernels", "same_tokens")]
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *files]
    result = subprocess.run(command, env=environment(target), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "present", "absent"), [("avx2", "vfmadd231ps", "zmm"), ("portable", "mulps", "ymm")]
)
def test_the_tile_is_vectorized_for_the_target(target, present, absent, tmp_path):
    env = environment(target) | {"XDG_CACHE_HOME": str(tmp_path)}
    assembly = subprocess.check_output([sys.executable, "-c", INSPECT], env=env, text=True)
    assert assembly.count(present) > 50
    assert absent not in assembly
