"""Images through real servers: the protocols, the limits, the cache and failover."""

import base64
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
import tiny_vision
import torch
from clusters import Cluster, reuse
from image_host import ImageHost
from PIL import Image
from servers import Server, events
from tiny_vision import data_url, noise, saved

SAMPLED = {"seed": 3, "max_tokens": 12, "ignore_eos": True, "logprobs": True}
PREAMBLE = "Please look closely at this picture, " * 2  # two blocks


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("gemma"), "gemma3", torch.bfloat16)


@pytest.fixture(scope="module")
def single(gemma):
    flags = "--kv-cache-size", "64MiB", "--allowed-media-domains", "127.0.0.1"
    with Server(gemma, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(gemma):
    layout = "--prefill", 1, "--decode", 2, "--prefill-pp", 2, "--routing", "round-robin"
    with Cluster(gemma, "--kv-cache-size", "64MiB", *layout) as server:
        yield server


def part(item):
    if isinstance(item, Image.Image):
        item = saved(item)
    if isinstance(item, bytes):
        return {"type": "image_url", "image_url": {"url": data_url(item)}}
    return {"type": "text", "text": item} if isinstance(item, str) else item


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


def body(*content, role="user", **fields):
    return {"messages": [{"role": role, "content": list(map(part, content))}]} | SAMPLED | fields


def post(server, *content, **fields):
    return server.http.post("/v1/chat/completions", json=body(*content, **fields))


def ask(server, *content, **fields):
    response = post(server, *content, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def bits(choices):
    entries = (it for choice in choices for it in (choice["logprobs"] or {}).get("content", []))
    return [(it["bytes"], it["logprob"]) for it in entries]


def cold_bits(server, *content, **fields):
    return bits(ask(server, *content, cache_salt=f"{hash(str(content))}", **fields)["choices"])


def test_reuse_ends_before_another_image(single):
    green, orange = (Image.new("RGB", (40, 40), it) for it in ("green", "orange"))
    first, other, again = (
        ask(single, PREAMBLE, it, "What colour?") for it in (green, orange, green)
    )
    assert [reuse(it)[0] for it in (other, again)] == [64, 160]
    assert bits(again["choices"]) == bits(first["choices"]) != bits(other["choices"])
    assert bits(other["choices"]) == cold_bits(single, PREAMBLE, orange, "What colour?")


def test_an_image_is_encoded_once_for_a_key(single):
    picture, before = noise(30, 30, 1), single.metric("images_encoded_total")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda it: ask(single, f"Question {it}", picture, picture, n=2), range(4)))
    ask(single, "Later, and elsewhere in the prompt", picture)
    assert single.metric("images_encoded_total") == before + 1
    assert reuse(ask(single, "Question 0", picture, picture, cache_salt="other")) == (0, 0)
    assert single.metric("images_encoded_total") == before + 2


def test_every_protocol_gives_the_same_answer(single):
    file = saved(noise(50, 20, 2))
    chat = ask(single, file, "Well?", temperature=0, ignore_eos=False)
    text, tokens = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]
    content = [
        {"type": "input_image", "image_url": data_url(file), "detail": "auto"},
        {"type": "input_text", "text": "Well?"},
    ]
    response = single.openai.responses.create(
        model="m", input=[{"role": "user", "content": content}], temperature=0, max_output_tokens=12
    )
    assert (response.output_text, response.usage.input_tokens) == (text, tokens)

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, part("Well?")]}]
    client = anthropic.Anthropic(base_url=single.url, api_key="-").messages
    answer = client.create(
        model="m", messages=messages, max_tokens=12, extra_body={"temperature": 0}
    )
    assert answer.content[0].text == text
    assert client.count_tokens(model="m", messages=messages).input_tokens == tokens
    counted = single.http.post("/tokenize", json={"messages": body(file, "Well?")["messages"]})
    assert counted.json()["count"] == tokens


def test_a_tool_may_return_an_image(single):
    def answer(picture):
        call = {"id": "1", "function": {"name": "screenshot"}}
        messages = [
            {"role": "user", "content": "Look"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": [part(picture)]},
        ]
        return bits(ask(single, messages=messages)["choices"])

    assert answer(noise(9, 9, 3)) != answer(noise(9, 9, 4))


def test_typed_markers_take_no_images_place(single):
    typed = "<start_of_image><image_soft_token>"
    plain, marked = (ask(single, it, noise(9, 9), it) for it in ("ab", typed))
    assert plain["usage"]["prompt_tokens"] == marked["usage"]["prompt_tokens"]
    assert bits(marked["choices"]) != bits(ask(single, typed, noise(9, 9, 1), typed)["choices"])


def test_urls(single, cluster):
    with ImageHost() as host:
        fetched = ask(single, at(f"{host.url}/redirect?/image"))
        assert bits(fetched["choices"]) == cold_bits(single, host.file)
        assert "limited to 64 MiB" in post(single, at(f"{host.url}/flood")).text
        host.asked.clear()
        refused = post(cluster, at(f"{host.url}/image"))
        assert (refused.status_code, host.asked) == (400, [])
        assert "private address" in refused.text


FLAT = saved(Image.new("1", (8000, 8000)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([saved(Image.new("1", (20_000, 20_000)))], "20000 x 20000 pixels"),
        ([FLAT] * 5, "320000000 pixels in all"),
        (
            [noise(9, 9), saved(noise(99, 99), "JPEG")[:2000]],
            "image 2 can't be used: image file is truncated",
        ),
        ([b"%!PS-Adobe"], "none of PNG"),
        ([b""], "none of PNG"),
        ([at("data:image/png,abc")], "base64"),
        ([at("data:image/png;base64,é")], "ASCII"),
        ([at("file:///none.png")], "only data, http and https"),
        ([at("http://[")], "can't be fetched"),
        ([noise(9, 9)] * 65, "the limit is 64"),
        ([noise(9, 9)] * 64, "maximum context length"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_bad_image_is_refused_before_any_stream(single, content, cause):
    response = post(single, *content, stream=True)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_strip_is_resized(single):
    assert ask(single, noise(1, 900))["usage"]["completion_tokens"] == 12


def test_where_no_image_belongs(single, cold):
    assert "only a user or tool" in post(single, noise(9, 9), role="system").text
    response = post(cold, noise(9, 9))
    assert response.status_code == 400
    assert "takes no images" in response.text


@pytest.mark.parametrize("padding", [0, 9, 21])
def test_prefill_and_decode_encode_once_and_equal_cold(single, cluster, padding):
    """The last whole block ends inside the second image, or just after it."""
    content = PREAMBLE + "." * padding, noise(20, 20, padding), noise(30, 20, padding)
    before, names = cluster.metric("images_encoded_total"), set()
    for question in ("A", "B"):
        response = post(cluster, *content, question)
        assert bits(response.json()["choices"]) == cold_bits(single, *content, question)
        assert reuse(response.json())[1] >= 160
        names.add(response.headers["x-paceline-replica"])
    assert len(names) == 2
    assert cluster.metric("images_encoded_total") == before + 2


def test_a_killed_stream_goes_on(single, cluster):
    content = noise(20, 20, 50), "Describe it"
    fields = {"max_tokens": 300, "temperature": 2, "frequency_penalty": 2}
    with (
        cluster.fault("slow-steps"),
        cluster.stream("/v1/chat/completions", **body(*content, **fields)) as response,
    ):
        chunks = events(response)
        first = [next(chunks) for _ in range(5)]
        cluster.kill(response.headers["x-paceline-replica"])
        choices = [it for chunk in (*first, *chunks) for it in chunk["choices"]]
    assert cluster.metric("migrations_total") == 1
    assert bits(choices) == cold_bits(single, *content, **fields)
