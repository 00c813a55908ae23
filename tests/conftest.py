import gc
import os
import tempfile

import gpus  # noqa: F401 (it must come before any library that imports Triton)
import psutil
import pytest
import tiny
import torch
from hypothesis import settings
from servers import Server, wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["XDG_STATE_HOME"] = (_state := tempfile.TemporaryDirectory()).name
torch.set_num_threads(1)  # as in a replica


@pytest.fixture(scope="module", autouse=True)
def files_are_closed():
    """Many shells allow only 1,024, and one process may run every test."""
    before = psutil.Process().num_fds()
    yield

    def few_are_left():
        gc.collect()
        return psutil.Process().num_fds() < before + 100

    wait_until(few_are_left, 10)  # a closed listener's thread holds its pool a moment longer


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    return tiny.save_random(folder, dtype=torch.bfloat16, max_position_embeddings=32768)


@pytest.fixture(scope="session")
def cold(random_model):
    """One replica, whose answers every other route must equal."""
    with Server(random_model, "--kv-cache-size", "64MiB") as server:
        yield server
