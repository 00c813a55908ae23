"""Requests that schemathesis makes from the OpenAPI schema, for every route."""

import collections
import contextlib
import os

import kinds
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from servers import Server

EXAMPLES = int(os.environ.get("OPENAPI_EXAMPLES", 15))  # for each route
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
        yield server
        assert [(it["state"], it["restarts"]) for it in server.replicas()] == [("ready", 0)]
        assert "Traceback" not in server.log


def test_no_request_is_an_internal_error(server):
    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def ask(operation, mode, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        if case.path_parameters and case.path_parameters.get("name") == "m":
            case.path_parameters["name"] = "n"  # or the model would be stopped or scaled
        if isinstance(case.body, dict) and case.path == "/v1/models":
            case.body |= {"kv_disk": None, "replicas": None, "prefill": 0, "decode": 0}
        elif isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = "m"
        statuses[case.call_and_validate(checks=CHECKS, timeout=120).status_code] += 1

    statuses = collections.Counter()
    for found in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations():
        ask(operation := found.ok(), GenerationMode.POSITIVE)
        if list(operation.body):
            ask(operation, GenerationMode.NEGATIVE)
    print(statuses)
    assert statuses[200] > EXAMPLES < statuses[400]
