"""Servers with several replicas, faults to give them, and answers to compare."""

import contextlib
import os
import signal
import statistics
import tempfile
from pathlib import Path

from engines import random_prompt
from servers import Server, events, wait_until

SAMPLED = {"seed": 5, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.3, "logprobs": 1}
SAMPLED |= {"max_tokens": 12, "ignore_eos": True, "return_tokens_as_token_ids": True}
LONG = {"max_tokens": 200}
_seeds = iter(range(1000, 10**9))


def fresh_prompt(length):
    return random_prompt(length, next(_seeds))


def reuse(answer):
    details = answer["usage"]["prompt_tokens_details"]
    return details["cached_tokens"], details["pulled_tokens"]


def bits(choices):
    """The text and logprobs of each choice, from an answer's choices or from all its chunks'."""
    joined = {}
    for choice in choices:
        text, scores, _ = joined.get(choice["index"], ("", [], None))
        logprobs = choice["logprobs"]
        more = list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))
        joined[choice["index"]] = text + choice["text"], scores + more, choice["finish_reason"]
    return joined


def streamed_bits(chunks):
    return bits(choice for chunk in chunks for choice in chunk["choices"])


def ask(server, prompt, **fields):
    return server.complete(prompt, **SAMPLED | fields)


def cold_bits(server, prompt, **fields):
    answer = ask(server, prompt, cache_salt=str(next(_seeds)), **fields)
    assert reuse(answer) == (0, 0)
    return bits(answer["choices"])


def assert_close(ours, theirs, tolerance):
    """Two choices' scores of one prompt, from different tensor-parallel sizes."""
    ours, theirs = (it["logprobs"]["token_logprobs"][1:] for it in (ours, theirs))
    assert len(ours) > 1
    assert statistics.mean(abs(a - b) for a, b in zip(ours, theirs, strict=True)) < tolerance


def interrupted(cluster, prompt, interrupt, **fields):
    """Stream an answer, and after a few chunks call `interrupt` with its replica's name."""
    with cluster.stream(prompt=prompt, **SAMPLED | LONG | fields) as response:
        chunks = events(response)
        first = [next(chunks) for _ in range(10)]
        interrupt(response.headers["x-paceline-replica"])
        return streamed_bits([*first, *chunks])


class Cluster(Server):
    def __init__(self, model, *flags, env=None, **options):
        self._faults = tempfile.TemporaryDirectory()
        paths = str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH")
        hooks = {"PYTHONPATH": ":".join(filter(None, paths)), "FAULTS": self._faults.name}
        super().__init__(model, *flags, env=hooks | (env or {}), **options)

    @contextlib.contextmanager
    def fault(self, name):
        """Yields a function that waits until a replica is stuck on it."""
        switch, reached = (Path(self._faults.name, it) for it in (name, f"{name}.reached"))
        switch.touch()
        try:
            yield lambda: wait_until(reached.exists)
        finally:
            switch.unlink()
            reached.unlink(missing_ok=True)

    def notes(self, name):
        """A file that the replicas write to."""
        (path := Path(self._faults.name, f"{name}.notes")).open("a").close()
        return path

    def replica(self, name):
        return next(replica for replica in self.replicas() if replica["id"] == name)

    def kill(self, name, number=signal.SIGKILL, rank=0):
        """Signal its process, and wait until the gateway has given up on that."""
        pid = wait_until(lambda: self.replica(name)["pids"])[rank]
        os.kill(pid, number)
        wait_until(lambda: pid not in self.replica(name)["pids"])

    def wait_until_ready(self):
        wait_until(lambda: all(replica["state"] == "ready" for replica in self.replicas()))
