"""Requests that schemathesis makes from the OpenAPI schema, for every route."""

import contextlib

import kinds
import pytest
import schemathesis
from hypothesis import HealthCheck, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from servers import Server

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


@pytest.fixture(scope="module")
def api(server):
    config = schemathesis.Config.from_dict(
        {"seed": 0, "phases": {"coverage": {"enabled": False}}, "generation": {"mode": "all"}}
    )
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json", config=config)


@schemathesis.pytest.from_fixture("api").parametrize()
@settings(max_examples=30, suppress_health_check=list(HealthCheck))
def test_no_request_is_an_internal_error(case):
    if case.path_parameters and case.path_parameters.get("name") == "m":
        case.path_parameters["name"] = "n"  # or the model would be stopped or scaled
    if isinstance(case.body, dict) and case.path == "/v1/models":
        case.body |= {"kv_disk": None, "replicas": None, "prefill": 0, "decode": 0}
    elif isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "m"
    case.call_and_validate(checks=CHECKS, timeout=120)
