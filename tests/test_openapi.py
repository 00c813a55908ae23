"""Requests that schemathesis makes from the OpenAPI schema, for every route."""

import collections
import contextlib
import os
import re

import kinds
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from servers import Server

from paceline.models.hub import locate

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
EXAMPLES = int(os.environ.get("OPENAPI_EXAMPLES", 15))  # for each route
MODELS = {"/v1/embeddings": "embedder", "/v1/rerank": "ranker"}
ANSWERED = [*MODELS, "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
# Without a downloadable name, a disk or a host of another's, no request can reach outside.
CONFINED = "--allowed-media-domains", "localhost.invalid", "--max-model-len", 512


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    with contextlib.chdir(folder):
        server = Server(*kinds.save(folder), *CONFINED, env={"HF_HUB_OFFLINE": "1"})
    with server:
        for name, model in {"embedder": EMBEDDER, "ranker": RANKER}.items():
            server.launch(locate(model, None, 1), name).raise_for_status()
        yield server
        assert [(it["state"], it["restarts"]) for it in server.replicas()] == [("ready", 0)] * 3
        assert "Traceback" not in server.log


def test_every_reference_leads_somewhere(server):
    document = server.http.get("/openapi.json")
    known = {f"#/components/schemas/{it}" for it in document.json()["components"]["schemas"]}
    assert set() < set(re.findall(r'"\$ref":"(.*?)"', document.text)) <= known


def test_no_request_is_an_internal_error(server):
    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def ask(operation, mode, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        if case.path_parameters and case.path_parameters.get("name") in ("m", *MODELS.values()):
            case.path_parameters["name"] = "n"  # or the model would be stopped or scaled
        if isinstance(case.body, dict) and case.path == "/v1/models":
            case.body |= {"kv_disk": None, "replicas": None, "prefill": 0, "decode": 0}
        elif isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = MODELS.get(case.path, "m")
        response = case.call_and_validate(checks=CHECKS, timeout=120)
        statuses[case.path][response.status_code] += 1

    statuses = collections.defaultdict(collections.Counter)
    for found in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations():
        ask(operation := found.ok(), GenerationMode.POSITIVE)
        if list(operation.body):
            ask(operation, GenerationMode.NEGATIVE)
    print(statuses)
    assert all(statuses[path][200] for path in ANSWERED), statuses
