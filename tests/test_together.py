"""Every kind of request in every layout, on weights as saved and on quantized ones."""

import contextlib
from types import SimpleNamespace

import kinds
import pytest
from clusters import Cluster, assert_close, reuse
from kinds import CHAT, KINDS, Kind, answer, gist, streamed_gist
from servers import Server, wait_until

GUESSED, PULLED = "spec_decode_num_accepted_tokens_total", "kv_pulled_bytes_total"
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module", params=[[], ["--quantization", "int8"]], ids=["saved", "quantized"])
def model(request, tmp_path_factory):
    """Its flags, and what one replica answers with no cache and no speculation."""
    flags = *kinds.save(tmp_path_factory.mktemp("kinds")), *request.param
    with Server(*flags, "--speculate", "off") as alone:
        cold = {name: gist(answer(alone, it.body(name))["choices"]) for name, it in KINDS.items()}
        scores = scored(alone)
        for kind, choices in cold.items():
            assert_an_image_or_adapter_counts(alone, kind, choices)
        assert not alone.metric(GUESSED)
    return SimpleNamespace(flags=flags, cold=cold, scores=scores)


def assert_an_image_or_adapter_counts(server, kind, choices):
    if kind in ("image", "adapter"):
        without = Kind(KINDS[kind].fields).body(kind, model="m")
        assert gist(answer(server, without)["choices"]) != choices


def scored(server):
    """A text's logprobs, without the adapter and with it."""
    fields = {"prompt": "A text to score. " * 9, "echo": True, "logprobs": 0, "max_tokens": 0}
    return [server.complete(model=it, **fields)["choices"][0] for it in ("m", "tuned")]


@contextlib.contextmanager
def serving(model, *flags):
    with Cluster(*model.flags, *flags) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


def ask(server, kind, **fields):
    """The answer's gist, and the tokens that were cached for it."""
    before, whole = server.metric(GUESSED), answer(server, KINDS[kind].body(kind, **fields))
    choices = gist(whole["choices"])
    assert KINDS[kind].shows(*choices)
    assert kind != "speculated" or server.metric(GUESSED) > before
    return choices, reuse(whole)[0]


class TestTwoReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, model):
        with serving(model, "--replicas", 2, "--routing", "round-robin") as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def resumed(cls, pair):
        """By kind, a stream whose replica was killed in the middle of it."""
        with contextlib.ExitStack() as stack:
            with pair.fault("held-answers"):
                streams = [
                    (name, stack.enter_context(pair.stream(CHAT, **it.body(name, cache_salt=salt))))
                    for name, it in KINDS.items()
                    for salt in "ab"
                ]
                doomed = {
                    name: it for name, it in streams if it.headers["x-paceline-replica"][-1] == "0"
                }
                choices = sum(it.fields.get("n", 1) for it in KINDS.values())
                wait_until(lambda: pair.notes("held").read_text().count("\n") == 2 * choices)
                pair.kill("replica-0")
            answers = {name: streamed_gist(it) for name, it in doomed.items()}
        assert pair.metric("migrations_total") == choices
        pair.wait_until_ready()
        return answers

    @every_kind
    def test_shared(self, model, pair, kind):
        before = pair.metric(PULLED)
        (first, _), (second, cached) = (ask(pair, kind, cache_salt=kind) for _ in "12")
        assert first == second == model.cold[kind]
        assert cached
        assert pair.metric(PULLED) > before

    @every_kind
    def test_failover(self, model, resumed, kind):
        assert resumed[kind] == model.cold[kind]

    @every_kind
    def test_prefill_and_decode(self, model, pair, kind):
        pair.http.post("/v1/models/m/scale", json={"prefill": 1, "decode": 1}).raise_for_status()
        before = pair.metric(PULLED)
        assert ask(pair, kind)[0] == model.cold[kind]
        assert pair.metric(PULLED) > before


class TestPipelineParallel:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model):
        with serving(model, "-pp", 2) as server:
            yield server

    @every_kind
    def test_answer(self, model, server, kind):
        assert ask(server, kind)[0] == model.cold[kind]


class TestTensorParallel:
    """Its sums are in another order, so it is close to one rank, and equal only to itself."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model):
        with serving(model, "-tp", 2) as server:
            for ours, theirs in zip(scored(server), model.scores, strict=True):
                assert_close(ours, theirs, 0.1)
            yield server

    @every_kind
    def test_answer(self, server, kind):
        (first, _), (second, cached) = (ask(server, kind, cache_salt=kind) for _ in "12")
        assert first == second
        assert cached
        assert_an_image_or_adapter_counts(server, kind, first)
