"""What loading costs, and what a cache's fingerprint covers."""

import shutil
import subprocess
import sys
import time

import tiny
from engines import cpu_engine
from servers import SMOL_360M

from paceline.models.digests import file_digest
from paceline.models.hub import locate

MEASURE = """
import sys
from pathlib import Path
from paceline.engine.loader import Ties, load_stage
from paceline.settings import EngineOptions
for folder in sys.argv[1:]:
    load_stage(Path(folder), EngineOptions(), Ties())[0].ops.close()
    print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def test_loading_bf16_takes_less_memory_than_its_file(random_model):
    folder = locate(SMOL_360M, None, 1)
    output = subprocess.check_output([sys.executable, "-c", MEASURE, random_model, folder])
    baseline, peak = (1024 * int(kibibytes) for kibibytes in output.split())
    assert peak - baseline < 0.93 * (folder / "model.safetensors").stat().st_size


def test_the_fingerprint_covers_all_that_changes_a_block(random_model, tmp_path):
    def fingerprint(folder, **options):
        with cpu_engine(folder, **options) as engine:
            return engine.facts.fingerprint

    copy = shutil.copytree(random_model, tmp_path / "copy")
    same = fingerprint(copy, threads=1, max_model_len=99)
    assert same == fingerprint(random_model)
    config = copy / "config.json"
    config.write_text(config.read_text().replace('"rope_theta": 10000', '"rope_theta": 20000'))
    others = [fingerprint(copy), fingerprint(random_model, dtype="float16")]
    others += [fingerprint(tiny.save_random(tmp_path / str(seed), seed=seed)) for seed in (1, 2)]
    others += [fingerprint(random_model, rounding=it) for it in ("int8", "int4")]
    assert len({same, *others}) == 7


def test_a_remembered_digest_notices_an_edit_in_place(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "weights"
    path.write_bytes(b"before")
    time.sleep(2.1)  # a fresher file is not remembered
    before = file_digest(path)
    (memo,) = (tmp_path / "paceline/digests-v1").iterdir()
    assert memo.read_bytes() == before == file_digest(path)
    path.write_bytes(b"after!")
    assert file_digest(path) != before
