"""Keys, origins and the queue's limits."""

import contextlib
import socket
import ssl
import stat
import subprocess
import time
from itertools import batched

import httpx
import pytest
from servers import Server, cached, wait_until

ENDLESS = {"prompt": "a", "ignore_eos": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyed(random_model):
    flags = "--api-key", "one", "--api-key", "two", "--max-num-queued-reqs", 12, "--max-num-seqs", 1
    with Server(random_model, *flags, key="admin", env={"PACELINE_ADMIN_KEY": "admin"}) as server:
        yield server


@pytest.fixture(scope="module")
def unkeyed(random_model):
    with Server(random_model, "--allowed-origins", '["https://app.example"]') as server:
        yield server


def test_only_health_checks_and_static_pages_are_open(keyed):
    for path, methods in keyed.http.get("/openapi.json").json()["paths"].items():
        for headers in ({}, bearer("wrong"), {"Authorization": "Basic one"}):
            response = httpx.request(next(iter(methods)), keyed.url + path, headers=headers)
            assert response.status_code == (
                200 if path in ("/health", "/live", "/v1/cluster/auth") else 401
            )
    assert httpx.get(f"{keyed.url}/docs").status_code == 200


def test_each_key_has_its_own_cache(keyed):
    answers = [keyed.complete("k" * 40, bearer(key), max_tokens=1) for key in ("one", "two", "one")]
    assert list(map(cached, answers)) == [0, 0, 32]


def test_one_key_cannot_fill_the_queue_and_hanging_up_empties_it(keyed):
    with contextlib.ExitStack() as streams:

        def ask(key):
            return streams.enter_context(keyed.stream(headers=bearer(key), **ENDLESS))

        responses = [ask("one") for _ in range(9)]
        assert [response.status_code for response in responses] == [200] * 8 + [429]
        assert responses[-1].headers["retry-after"] == "1"
        assert [ask("two").status_code for _ in range(3)] == [200, 200, 429]
        assert next(responses[-2].iter_lines()) == ": keep-alive"
    keyed.wait_until_idle()
    assert keyed.complete("a", bearer("one"), n=8, max_tokens=1)["usage"]["completion_tokens"] == 8


def test_the_choices_of_one_request_have_a_limit_on_their_tokens(unkeyed):
    response = unkeyed.http.post("/v1/completions", json={"prompt": [[5] * 20000] * 2, "n": 128})
    assert "the limit is 4194304" in response.json()["error"]["message"]


def test_hanging_up_on_a_whole_answer_frees_its_blocks(unkeyed):
    with pytest.raises(httpx.ReadTimeout):
        unkeyed.http.post("/v1/completions", json=ENDLESS | {"n": 64}, timeout=0.5)
    unkeyed.wait_until_idle()
    assert unkeyed.metric("request_success_total", finished_reason="abort") == 64


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, 403),
        ({"Host": "127.0.0.1.evil.example"}, 403),
        ({"Host": "["}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": "https://app.example"}, 200),
    ],
)
def test_with_no_key_other_sites_can_do_nothing(unkeyed, headers, status):
    assert (
        unkeyed.http.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code == status
    )


def test_an_allowed_origin_passes_the_browsers_preflight(unkeyed):
    headers = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    response = unkeyed.http.options("/v1/completions", headers=headers)
    assert response.headers["access-control-allow-origin"] == "https://app.example"


def test_beyond_loopback_a_key_is_made_up_and_kept(random_model, tmp_path):
    isolate = ["unshare", "--net", "--map-root-user"]  # so that nothing can really reach it
    if subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("no right to make a network namespace")
    path, keys = tmp_path / "state/api-key", set()
    for _ in range(2):
        flags = "--host", "0.0.0.0", "--state-dir", path.parent
        with Server(random_model, *flags, prefix=isolate, wait=False) as server:
            wait_until(lambda: str(path) in server.log)
            keys.add(path.read_text().strip())
            assert not any(key in server.log for key in keys)
    assert len(keys) == 1
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_https(random_model, tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    with Server(
        random_model, "--ssl-certfile", certificate, "--ssl-keyfile", key, wait=False
    ) as server:
        wait_until(lambda: "Serving" in server.log)
        trust = ssl.create_default_context(cafile=certificate)
        assert httpx.get(f"https://127.0.0.1:{server.port}/health", verify=trust).status_code == 200


def test_an_open_page_may_be_sent_a_body_with_no_key(keyed):
    assert "Paceline" in httpx.request("GET", keyed.url, content="x").text


def test_an_offer_of_http_2_is_passed_over(unkeyed):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    for _ in range(2):  # on one connection
        assert (
            unkeyed.complete("\r\nUpgrade: a", offer, max_tokens=1)["usage"]["prompt_tokens"] == 13
        )


@pytest.mark.parametrize("size", [1, 7, 40])
def test_such_an_offer_may_come_in_pieces(unkeyed, size):
    body = b'{"prompt": "a", "max_tokens": 1}'
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n" % len(body)
    head += b"Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n"
    with socket.create_connection(("127.0.0.1", unkeyed.port), 60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in batched(head + body, size, strict=False):
            connection.sendall(bytes(piece))
            time.sleep(0.002)
        assert b"200 OK" in connection.recv(99)


def test_hanging_up_cancels_a_request_that_has_another_behind_it(unkeyed):
    body = b'{"prompt": "a", "max_tokens": 30000, "ignore_eos": true, "stream": true}'
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    before = unkeyed.metric("request_success_total", finished_reason="abort")
    with socket.create_connection(("127.0.0.1", unkeyed.port)) as connection:
        connection.sendall((head % len(body) + body) * 2)
        assert b"200 OK" in connection.recv(99)
    wait_until(lambda: unkeyed.metric("request_success_total", finished_reason="abort") > before)
    assert "Traceback" not in unkeyed.log
