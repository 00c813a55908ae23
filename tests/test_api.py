"""The HTTP API, on a model whose answers are scripted."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
import transformers
from servers import Server, cached
from tiny import OWL

SCRIPTS = [
    [b"]", b"go", b" HA", b"L", b"T", b"!"],  # after the template's last character
    [b"1", OWL[:2], OWL[2:], "語".encode()],
    [b"2", OWL[:1], OWL[1:], "語".encode()],
    [b"3", b"\xc2", b"\x85"],
    [b"x", b"y", b"x"],
]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_scripted(tmp_path_factory.mktemp("scripted"), SCRIPTS)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--max-model-len", 64) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


def chat(server, messages=HELLO, stream=False, **fields):
    """The text and the finish reason, through the official client."""
    create = server.openai.chat.completions.create
    answer = create(model="m", messages=messages, stream=stream, extra_body=fields)
    if not stream:
        return answer.choices[0].message.content, answer.choices[0].finish_reason
    choices = [chunk.choices[0] for chunk in answer]
    assert choices[0].delta.role == "assistant"
    assert not any(choice.finish_reason for choice in choices[:-1])
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("go HALT!", "stop")),
        ({"stop": ["HALT"]}, ("go ", "stop")),
        ({"stop": "HALT", "max_tokens": 3}, ("go HAL", "length")),
        ({"stop": "HALT", "max_tokens": 4}, ("go ", "stop")),
        ({"stop": "AL", "include_stop_str_in_output": True}, ("go HAL", "stop")),
        ({"stop": ["go", "T"], "min_tokens": 2}, ("go HAL", "stop")),
        ({"stop_token_ids": [tiny.token(b"L")]}, ("go HA", "stop")),
        ({"max_completion_tokens": 1}, ("go", "length")),
        ({"max_completion_tokens": 3, "max_tokens": 2}, ("go HA", "length")),
        ({"ignore_eos": True, "max_tokens": 7}, ("go HALT!", "length")),
        (
            {"ignore_eos": True, "max_tokens": 6, "skip_special_tokens": False},
            ("go HALT!</s>", "length"),
        ),
        ({"logit_bias": {tiny.token(b"z"): 100}, "max_tokens": 2}, ("zz", "length")),
        ({"user": "u", "tools": [], "seed": None, "top_k": -1}, ("go HALT!", "stop")),
    ],
)
def test_where_an_answer_ends(server, fields, expected, stream):
    assert chat(server, stream=stream, **fields) == expected


def test_usage_ends_with_the_stop_string(server):
    usage = server.complete("x", stop="xyx")["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (2, 4, 6)


def test_with_no_cap_the_context_is_the_cap(server):
    answer = server.complete("x")
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (
        64,
        "length",
    )
    assert chat(server, ignore_eos=True)[1] == "length"


@pytest.mark.parametrize(("prompt", "text"), [("1", "🦉語"), ("2", "🦉語"), ("3", "\x85")])
def test_a_character_split_over_tokens(server, prompt, text):
    assert "".join(it["choices"][0]["text"] for it in server.chunks(prompt=prompt)) == text


@pytest.mark.parametrize(("path", "body"), [(CHAT, {"messages": HELLO}), (TEXT, {"prompt": "]"})])
def test_usage_in_a_stream(server, path, body):
    *_, finish, last = server.chunks(path, stream_options={"include_usage": True}, **body)
    assert (finish["choices"][0]["finish_reason"], finish["usage"]) == ("stop", None)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in server.chunks(path, **body))


def test_one_bos_and_the_ids_that_transformers_gives(server, folder):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert expected.count(tiny.BOS) == 1
    assert server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == expected
    assert server.http.post(CHAT, json={"messages": HELLO}).json()["usage"]["prompt_tokens"] == len(
        expected
    )
    tokens = server.http.post("/tokenize", json={"prompt": "é"}).json()["tokens"]
    assert tokens == reference.encode("é")
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "<s>é"}


def test_ways_to_write_a_message(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {
            "role": "assistant",
            "content": None,
            "refusal": None,
            "tool_calls": [],
            "annotations": [],
        },
    ]
    tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt == "<s>[system]a\nb\n[assistant]\n[assistant]"
    started = [*HELLO, {"role": "assistant", "content": "HAL"}]
    assert chat(server, started, continue_final_message=True) == ("T!", "stop")


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ([tiny.token(b"L")], ["T!"]),
        (["L", "1"], ["T!", "🦉語"]),
        ([[tiny.token(b"T")], [5, tiny.token(b"L")]], ["!", "T!"]),
    ],
)
def test_prompts_as_tokens_and_lists(server, prompt, texts):
    choices = server.openai.completions.create(model="m", prompt=prompt, n=2).choices
    expected = list(enumerate(text for text in texts for _ in range(2)))
    assert [(choice.index, choice.text) for choice in choices] == expected
    ends = [it["choices"][0] for it in server.chunks(prompt=prompt, n=2)]
    assert sorted(it["index"] for it in ends if it["finish_reason"]) == list(range(len(expected)))


def test_echo_with_prompt_logprobs(server):
    (choice,) = server.complete("aL", echo=True, logprobs=2, max_tokens=2)["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], logprobs["tokens"]) == ("aLT!", ["<s>", "a", "L", "T", "!"])
    assert logprobs["text_offset"] == [0, 0, 1, 2, 3]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][2] < -20 < -0.01 < logprobs["token_logprobs"][3]
    assert len(logprobs["top_logprobs"][3]) == 2
    only = server.complete(
        [5, 6], echo=True, logprobs=0, max_tokens=0, return_tokens_as_token_ids=True
    )
    assert only["choices"][0]["logprobs"]["tokens"] == ["token_id:5", "token_id:6"]
    assert only["usage"]["completion_tokens"] == 0


def test_chat_logprobs_carry_bytes(server):
    started = [*HELLO, {"role": "assistant", "content": "1"}]
    fields = {"logprobs": True, "top_logprobs": 3, "extra_body": {"continue_final_message": True}}
    create = server.openai.chat.completions.create
    content = create(model="m", messages=started, **fields).choices[0].logprobs.content
    assert bytes(byte for entry in content[:3] for byte in entry.bytes).decode() == "🦉語"
    assert all(entry.top_logprobs[0].token == entry.token for entry in content)
    assert all(len(entry.top_logprobs) == 3 for entry in content)
    chunks = [it.choices[0] for it in create(model="m", messages=started, stream=True, **fields)]
    assert [entry for it in chunks if it.logprobs for entry in it.logprobs.content] == content


def test_seeds(server):
    def texts(seed):
        answer = server.complete(
            "x", temperature=100, n=3, seed=seed, max_tokens=20, ignore_eos=True
        )
        return [choice["text"] for choice in answer["choices"]]

    assert texts(-1) == texts(-1)
    assert len({*texts(-1), *texts(2), *texts(None), *texts(None)}) == 12


def test_each_salt_has_its_own_cache(server):
    hits = [
        cached(server.complete("s" * 40, cache_salt=salt, n=2)) for salt in ("a", "b", None, "a")
    ]
    assert hits == [0, 0, 0, 32]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"64 tokens.* 65 tokens") as caught:
        server.openai.completions.create(model="m", prompt=[5] * 65, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (TEXT, {"prompt": "a", "model": "other"}, 404, "'other'"),
        (TEXT, {"prompt": "a", "max_tokens": 63}, 400, "context length is 64"),
        (TEXT, {"prompt": [5] * 64}, 400, "context length is 64"),
        (TEXT, {"prompt": []}, 400, "empty"),
        (TEXT, {"prompt": [5, 10**30]}, 400, "token id"),
        (TEXT, {"prompt": [-1]}, 400, "token id -1"),
        (TEXT, {"prompt": [1, "a"]}, 400, "prompt"),
        (TEXT, {"prompt": "\ud800"}, 400, "prompt"),
        (TEXT, {"prompt": "a", "cache_salt": "\ud800"}, 400, "cache_salt"),
        (TEXT, {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        (TEXT, {"prompt": "a", "logit_bias": {"999": 1}}, 400, "token id 999"),
        (TEXT, {"prompt": "a", "stop_token_ids": [999]}, 400, "token id 999"),
        (TEXT, {"prompt": "a", "stop": ""}, 400, "stop"),
        (TEXT, {"prompt": "a", "min_tokens": 9, "max_tokens": 8}, 400, "min_tokens"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        (TEXT, {}, 400, "prompt"),
        (TEXT, [], 400, "JSON object"),
        (TEXT, b"{", 400, "not JSON"),
        (TEXT, b" " * (17 << 20), 413, "16 MiB"),
        (TEXT, {"prompt": 5}, 400, "a string or a list"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "needs content"),
        (CHAT, {"messages": [{"role": "robot"}]}, 400, "'robot'"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "image_url",
        ),
        (
            CHAT,
            {"messages": HELLO, "web_search_options": {}},
            400,
            "web_search_options",
        ),
        (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "top_logprobs"),
        (
            CHAT,
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}},
            400,
            "can't set",
        ),
        ("/detokenize", {"tokens": [-1]}, 400, "token id"),
        ("/tokenize", {}, 400, "prompt or messages"),
        ("/nowhere", {}, 404, "Not Found"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_input_is_named(server, path, body, status, cause):
    response = server.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert response.status_code == status
    assert cause in error["message"]


def test_a_body_of_unstated_length_is_limited_too(server):
    assert server.http.post(TEXT, content=(b" " * 2**20 for _ in range(17))).status_code == 413


def test_slow_tokenizing_holds_nobody_up(server):
    with ThreadPoolExecutor(40) as pool:  # more than any pool of threads in the server
        bodies = [{"prompt": "a b " * 2**20}] + [{"prompt": "a b " * 2**15}] * 39
        slow = [pool.submit(server.http.post, "/tokenize", json=body) for body in bodies]
        time.sleep(0.3)
        answered = 0
        while not all(it.done() for it in slow):
            assert server.answers("/health")
            assert chat(server, stream=True) == ("go HALT!", "stop")
            answered += 1
    assert slow[0].result().json()["count"] == 4 * 2**20 + 1
    assert answered > 5


def test_completions_take_logprobs_as_a_flag_too(server):
    off, on = (
        server.complete("L", logprobs=flag)["choices"][0]["logprobs"] for flag in (False, True)
    )
    assert (off, on["tokens"]) == (None, ["T", "!", "</s>"])


def test_routes_that_describe_the_server(server):
    assert [(it.id, it.max_model_len) for it in server.openai.models.list()] == [("m", 64)]
    assert server.openai.models.retrieve("m").id == "m"
    before = server.metric("generation_tokens_total")
    response = server.http.post(TEXT, json={"prompt": "L"})
    assert server.metric("generation_tokens_total") == before + 3
    (replica,) = server.replicas()
    assert response.headers["x-paceline-replica"] == replica["id"]
    assert (replica["model"], replica["role"], replica["state"]) == ("m", "both", "ready")
    assert replica["blocks_total"] > 0
    assert server.answers("/live")
    assert server.answers("/docs")
    assert CHAT in server.http.get("/openapi.json").json()["paths"]
