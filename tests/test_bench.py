"""`paceline bench`, against a real server and against ones that misbehave."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest
import tiny
import transformers
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image
from servers import SMOL_135M, Server, free_port
from typer.testing import CliRunner

from paceline.bench.client import Client, Timing, Usage
from paceline.bench.replay import read_requests, replay
from paceline.bench.results import Result
from paceline.cli import bench as bench_module
from paceline.cli.main import app
from paceline.errors import StartupError

TOKEN = 'data: {"choices": [{"text": "a"}]}\n\n'
FINISH = 'data:{"choices": [{"text": "", "finish_reason": "length"}]}\r\n\r\n'
USAGE = 'data: {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}\n\n'


def bench(*arguments):
    command = [sys.executable, "-m", "paceline", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A real tokenizer and template, over almost no weights."""
    folder = tmp_path_factory.mktemp("fast")
    tiny.save_random(folder, vocab_size=49152, max_position_embeddings=8192, eos_token_id=2)
    transformers.AutoTokenizer.from_pretrained(SMOL_135M).save_pretrained(folder)
    with Server(folder, "--kv-cache-size", "64MiB", "--api-key", "k", key="k") as running:
        yield running


def test_the_workloads(server, tmp_path):
    names, plot = ["solo", "batch", "long", "agents", "typos"], tmp_path / "plot.png"
    flags = "--base-url", server.url, "--api-key", "k", "--tokenizer", SMOL_135M
    done = bench(*names, *flags, "--json", "-", "--plot", plot)
    assert done.returncode == 0, done.stderr
    results = {it["workload"]: it for it in json.loads(done.stdout)["results"]}
    assert [results[it]["output_tokens"] for it in names] == [384, 4096, 16, 2304, 400]
    assert results["long"]["prompt_tokens"] == pytest.approx(4096, abs=8)
    assert results["batch"]["cached_tokens"] == 0 < results["agents"]["cached_tokens"]
    assert "First token" in done.stderr
    assert Image.open(plot).size == (1100, 1500)


def test_a_file_of_requests_of_which_one_is_refused(server, tmp_path):
    length, path = {"max_tokens": 3, "ignore_eos": True}, tmp_path / "[b]$x^$.jsonl"
    lines = [
        {"prompt": "a\u2028b", **length},
        {
            "url": "/v1/chat/completions",
            "body": {"messages": [{"role": "user", "content": "Hi"}], **length},
        },
        {"prompt": "a", "temperature": -1},
    ]
    text = "\r\n\r\n".join(json.dumps(it, ensure_ascii=False) for it in lines)
    path.write_text(text, "utf-8-sig")
    flags = "--base-url", f"{server.url}/v1/", "--api-key", "k", "--request-rate", 50
    done = bench(
        "--requests", path, *flags, "--json", tmp_path / "out", "--plot", tmp_path / "p.svg"
    )
    (result,) = json.loads((tmp_path / "out").read_text())["results"]
    assert (done.returncode, result["failed"], result["output_tokens"]) == (1, 1, 6)
    assert "1 failed: HTTP 400" in done.stderr
    assert path.name in done.stdout


def test_a_server_that_is_absent_or_wants_a_key(server):
    for url, cause in [(server.url, "HTTP 401"), (f"http://127.0.0.1:{free_port()}", "connect")]:
        done = bench("--base-url", url)
        assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (
            1,
            True,
            False,
        )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fast", "'fast' is not one of"),
        ("solo --request-rate 2", "need --requests"),
        ("solo --requests a", "goes with no workload"),
        ("--requests a --request-rate nan", "above 0"),
        ("--requests a --json a", "different files"),
        ("--plot a.png --json a.png", "different files"),
        ("--plot a.txt", "must end in"),
        ("--json /nowhere/a", "can't write"),
        ("--base-url localhost:8000", "is like http"),
    ],
)
def test_bad_options(arguments, cause, monkeypatch):
    monkeypatch.setattr(bench_module, "prepare_process", lambda: None)
    done = CliRunner().invoke(app, ["bench", *arguments.split()], env={"COLUMNS": "200"})
    assert (done.exit_code, cause in done.output) == (2, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"prompt": "a"}\n{"prompt"', "line 2 .* is no JSON object"),
        (b"[1]", "line 1 .* is no JSON object"),
        (b'\n{"input": "a"}', "line 2 .* needs either messages or a prompt"),
        (b" \n", "holds no requests"),
        ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files(content, cause, tmp_path):
    (path := tmp_path / "requests").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        read_requests(path)


async def against(handler, work):
    application = web.Application()
    application.router.add_post("/completions", handler)
    async with TestServer(application) as mock, Client(f"http://127.0.0.1:{mock.port}") as client:
        await work(client)
        return client.timings


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (f": ping\n\n{TOKEN}{TOKEN}{FINISH}{USAGE}data: [DONE]\n\n", None),
        (TOKEN + FINISH, "no usage"),
        (TOKEN + USAGE, "no finish_reason"),
        (TOKEN + 'data: {"error": "\\u001b[2Jlost"}\n\n', "in the stream: [2Jlost"),
        ("data: {\n\n", "truncated"),
        pytest.param("a" * (40 << 20), "Got more than", id="an endless line"),
    ],
)
def test_what_counts_as_an_answer(stream, cause):
    async def answer(request):
        return web.Response(text=stream)

    (timing,) = asyncio.run(against(answer, lambda client: client.send({"prompt": ""})))
    assert cause in timing.error if cause else (timing.error, len(timing.arrivals)) == (None, 2)


def test_a_gap_lies_within_one_choice():
    async def answer(request):
        other = TOKEN.replace('"text"', '"index": 1, "text"')
        return web.Response(text=2 * (TOKEN + other) + FINISH + USAGE)

    (timing,) = asyncio.run(against(answer, lambda client: client.send({"prompt": ""})))
    assert (timing.choices, len(timing.arrivals), len(timing.gaps)) == (2, 4, 2)


def test_an_interruption_keeps_the_workloads_that_have_finished(server):
    flags = "--base-url", server.url, "--api-key", "k", "--tokenizer", SMOL_135M, "--json", "-"
    command = [sys.executable, "-m", "paceline", "bench", "solo", "batch", "agents", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as running:
        assert any(line.startswith(b"solo") for line in running.stderr)
        running.send_signal(signal.SIGINT)
        output, _ = running.communicate()
    assert (running.returncode, json.loads(output)["results"][0]["workload"]) == (130, "solo")


def test_no_more_are_open_than_allowed():
    counts = [0]

    async def answer(request):
        counts.append(counts[-1] + 1)
        await asyncio.sleep(0.05)
        counts.append(counts[-1] - 1)
        return web.Response(text=FINISH + USAGE)

    timings = asyncio.run(against(answer, lambda it: replay(it, [{"prompt": ""}] * 9, None, 3, 0)))
    assert (len(timings), max(counts) <= 3) == (9, True)


def test_the_figures():
    timings = [
        Timing(10, [11], [2, 1], 2, 15, usage=Usage(7, 10)),
        Timing(12, ended=20, error="lost"),
    ]
    figures = Result("", timings).figures()
    names = (
        "failed seconds output_tokens_per_second first_token_p50 gap_p50 per_token_p50 latency_p99"
    )
    assert [figures[it] for it in names.split()] == [1, 10, 1, 1, 1.5, 1, 5]
