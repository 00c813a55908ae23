"""Input past the limits of docs/api.md, while the gateway's memory and time are capped."""

import contextlib
import json
import resource
import socket

import psutil
import pytest
from servers import Server, wait_until
from toolkit import tool

from paceline.api import guard

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
MIB = 1 << 20
POST = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def server(random_model):
    with Server(random_model, "--kv-cache-size", "64MiB") as server:
        yield server
        assert server.replicas()[0]["restarts"] == 0
        assert "Traceback" not in server.log


@contextlib.contextmanager
def capped(server):
    """It dies if it takes 512 MiB or 10 s of a processor."""
    gateway = psutil.Process(server.process.pid)
    caps = {
        resource.RLIMIT_DATA: gateway.memory_info().data + 512 * MIB,
        resource.RLIMIT_CPU: int(sum(gateway.cpu_times()[:2])) + 10,
    }
    usual = {kind: gateway.rlimit(kind) for kind in caps}
    for kind, cap in caps.items():
        gateway.rlimit(kind, (cap, usual[kind][1]))
    try:
        yield
    finally:
        for kind, limits in usual.items():
            gateway.rlimit(kind, limits)
    assert server.complete("Hello", max_tokens=1)["usage"]["completion_tokens"] == 1


def text(**fields):
    return TEXT, {"prompt": "a"} | fields


def chat(**fields):
    return CHAT, {"messages": HELLO} | fields


def ruled(n=1, **rule):
    return text(structured_outputs=rule, n=n)


def fields(count):
    return {"type": "object", "properties": {f"f{it}": {"const": it} for it in range(count)}}


# Each is made only when it is run, and has words that its refusal must hold.
PAST_LIMITS = {
    "16 MiB": lambda: text(prompt=" " * 16 * MIB),
    "opening brackets": lambda: text(metadata=[{}] * 3 * MIB),
    "200 levels deep": lambda: (TEXT, b"[" * 500_000 + b"]" * 500_000),
    "200 levels": lambda: (TEXT, b"[" * 201 + b"]" * 201),
    "recursion limit": lambda: ruled(json="[" * 20_000),
    "characters; the limit is 4194304": lambda: ("/tokenize", {"prompt": "a " * 6 * MIB}),
    "context length is 32768": lambda: text(prompt="a " * 6 * MIB),
    "context length is 32768 ": lambda: text(prompt=[5] * 5 * MIB),
    "n: ": lambda: text(n=129),
    "prompt: ": lambda: text(prompt=["ab"] * 2 * MIB),
    "in all; the limit is 4194304": lambda: text(prompt=[[5] * 30000] * 2, n=128),
    "16384 messages": lambda: chat(messages=HELLO * 400_000),
    "32768 with": lambda: chat(messages=[{"role": "user", "content": [0] * 10**4}] * 400),
    "tools: ": lambda: chat(tools=[tool("a")] * 100_000),
    "name: ": lambda: chat(tools=[tool("a" * MIB)]),
    "regex: ": lambda: ruled(regex="a" * 15 * MIB),
    "grammar: ": lambda: ruled(grammar="a" * 15 * MIB),
    "1 MiB": lambda: ruled(json=fields(300_000)),
    "64 MiB": lambda: ruled(json=fields(30_000), n=128),
    "the limit is 2048": lambda: text(prompt=["a"] * 1000, n=100),
    "top_logprobs: ": lambda: chat(logprobs=True, top_logprobs=21),
    "2097152": lambda: text(prompt=["a" * 60] * 16, n=128, echo=True, logprobs=20),
    "stop: ": lambda: text(stop=["ab"] * 2 * MIB),
    "stop.0: ": lambda: text(stop="a" * 15 * MIB),
    "the limit is 1024": lambda: text(logit_bias=dict.fromkeys(range(MIB), 200)),
    "stop_token_ids: ": lambda: text(stop_token_ids=[5] * 5 * MIB),
    "f0 is not supported": lambda: text(**{f"f{it}": 0 for it in range(MIB)}),
}


@pytest.mark.parametrize("cause", PAST_LIMITS)
def test_input_past_a_limit_is_refused(server, cause):
    path, body = PAST_LIMITS[cause]()
    content = body if isinstance(body, bytes) else json.dumps(body)
    with capped(server):
        response = server.http.post(path, content=content)
    assert response.status_code in (400, 413)
    assert cause.strip() in response.json()["error"]["message"]


@pytest.mark.parametrize("depth", [100, 190, 250, 980, 9000, 47_000, 70_000])
def test_no_depth_of_nesting_is_an_internal_error(server, depth):
    nested = '{"items":' * depth + "{}" + "}" * depth
    call = {"function": {"name": "a", "arguments": "DEEP"}}
    use = {"type": "tool_use", "id": "1", "name": "a", "input": "DEEP"}
    flat_tool = {"type": "function", "name": "a", "parameters": "DEEP"}
    requests = [
        chat(chat_template_kwargs="DEEP"),
        chat(metadata="DEEP", tool_choice="DEEP"),
        chat(tools=[tool("a", "DEEP")]),
        chat(tools=[tool("a", "DEEP")], tool_choice="required"),
        chat(messages=[*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]),
        chat(reasoning_effort="DEEP"),
        chat(messages=[{"role": "DEEP"}]),
        ("/v1/images/generations", {"prompt": "a", "size": "DEEP"}),
        ruled(json="DEEP"),
        ("/v1/messages", {"messages": [*HELLO, {"role": "assistant", "content": [use]}, *HELLO]}),
        (
            "/v1/responses",
            {"input": "a", "tools": [flat_tool]},
        ),
        ("/v1/responses", {"input": [{"type": "DEEP"}]}),
    ]
    for path, body in requests:
        cap = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 1}
        for value in (nested, json.dumps(nested)):
            content = json.dumps(body | cap).replace('"DEEP"', value)
            assert server.http.post(path, content=content).status_code in (200, 400), body


def test_a_body_may_be_200_levels_deep(server):
    """`user` adds brackets, without which the depth would not be measured."""
    path, body = text(
        prompt="a", max_tokens=1, metadata=json.loads("[" * 199 + "]" * 199), user=[[]]
    )
    assert server.http.post(path, json=body).status_code == 200


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET /live HTTP/1.1\r\nHost: localhost\r\nX: ",
        POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nX: ",
    ],
    ids=["url", "header", "trailer"],
)
def test_a_head_without_end_is_cut_off(server, start):
    with capped(server), connect(server) as connection:
        connection.sendall(start)
        with pytest.raises(ConnectionError):
            for _ in range(1024):
                connection.sendall(b"a" * MIB)


def test_a_head_may_take_64_kib(server):
    for _ in range(3):  # on one connection
        assert server.http.get("/live", headers={"x": "a" * 65_000}).status_code == 200
    assert "64 KiB" in server.http.get("/live", headers={"x": "a" * 65_536}).text


def test_open_bodies_are_limited_by_what_they_take_once_parsed(server):
    items = b'"ab",' * 3 * MIB
    head = POST + b"Content-Length: %d\r\n\r\n" % (len(items) + 1)

    with contextlib.ExitStack() as stack:
        for _ in range(guard.MAX_HELD_BYTES // (len(items) + 3 * MIB * guard.ITEM_BYTES)):
            stack.enter_context(connect(server)).sendall(head + items)
        wait_until(lambda: server.http.post("/tokenize", content=items).status_code == 429)
        assert server.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
    wait_until(lambda: server.http.post("/tokenize", content=items).status_code == 400)
