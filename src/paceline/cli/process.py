"""Prepares a process that holds many sockets and a tokenizer, but no tensors."""

import os
import resource
import sys

from paceline.host import use_thread_lock_for_bars


def prepare_process() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    use_thread_lock_for_bars()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # This keeps the tokenizer's library from importing PyTorch anyway, which takes longer than the
    # rest of the start and triples the memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
