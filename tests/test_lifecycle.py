"""Starting, failing to start, and stopping."""

import json
import shutil
import signal
import socket
import subprocess

import psutil
import pytest
from servers import SMOL_135M, Server, cached, command, events, is_gone, wait_until

POINTER = b"version https://git-lfs.github.com"


def refusal(model, *flags, prefix=()):
    """The one line that a failed start prints, apart from progress."""
    result = subprocess.run(
        [*prefix, *command(model, "--port", 0, *flags)], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("Loading")]
    assert line.startswith("paceline: error: ")
    return line


def edit_json(name, **changes):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return edit


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.fixture
def copy(random_model, tmp_path):
    return shutil.copytree(random_model, tmp_path / "my model")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (rewrite("model.safetensors", lambda data: data[:-100]), "model.safetensors is truncated"),
        (rewrite("model.safetensors", lambda _: POINTER), "git lfs pull"),
        (rewrite("tokenizer.json", lambda _: POINTER), "tokenizer.json is a Git LFS pointer"),
        (rewrite("chat_template.jinja", lambda _: POINTER), "never reads `messages`"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (
            rewrite("tokenizer_config.json", lambda data: data[:-9]),
            "tokenizer_config.json is not valid",
        ),
        (rewrite("chat_template.jinja", lambda _: b"{% for %}"), "line 1 of the chat template"),
        (edit_json("config.json", model_type="lama"), "'lama' is no causal model"),
        (edit_json("config.json", quantization_config={"bits": 4}), "quantized"),
        (edit_json("config.json", hidden_size="wide"), "hidden_size"),
        (edit_json("config.json", intermediate_size=100), "config.json implies"),
        (edit_json("config.json", num_hidden_layers=3), "lacks the tensor model.layers.2"),
        (edit_json("config.json", num_hidden_layers=1), "has model.layers.1."),
        (rewrite("chat_template.jinja", lambda _: b"\n"), "template is empty"),
        (edit_json("generation_config.json", top_p=7), "top_p in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_is_one_clear_line(copy, damage, cause):
    damage(copy)
    assert cause in refusal(copy)


@pytest.mark.parametrize("name", ["generation_config.json", "model.safetensors", "tokenizer.json"])
def test_a_link_into_a_locked_folder_is_not_taken_for_no_file(copy, tmp_path, name):
    (locked := tmp_path / "locked").mkdir()
    (copy / name).symlink_to((copy / name).move_into(locked))
    locked.chmod(0)
    try:
        line = refusal(copy, prefix=["unshare", "--user"])  # where even root has no privileges
    finally:
        locked.chmod(0o700)
    assert f"{name}: Permission denied" in line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-cache-size", "900TiB"], "not enough memory"),
        (["--kv-cache-size", "1MiB", "--max-model-len", 30000], "raise --kv-cache-size"),
        (["--kv-disk", "/dev/null/kv"], "for --kv-disk"),
        (["--max-model-len", 40000], "the model's context is 32768"),
        (["--chat-template", "missing.jinja"], "missing.jinja"),
        (["--ssl-certfile", "missing.pem"], "--ssl-certfile"),
    ],
)
def test_an_option_that_cannot_work_is_one_clear_line(random_model, flags, cause):
    assert cause in refusal(random_model, *flags)


@pytest.mark.parametrize("name", ["./no/such/folder", "HuggingFaceTB/SmolLM2-no-such-size"])
def test_a_wrong_model_name(name):
    assert name in refusal(name)


def test_a_taken_port(random_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(random_model, "--port", taken.getsockname()[1])


def test_files_saved_on_windows_and_the_models_own_defaults(copy, random_model):
    edit_json("generation_config.json", temperature=0.3, top_k=5, repetition_penalty=1.2)(copy)
    for path in [*copy.glob("*.json"), *copy.glob("*.jinja")]:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    body = {"messages": [{"role": "user", "content": "hi"}], "seed": 1, "max_tokens": 30}
    with Server(copy) as saved, Server(random_model) as clean:
        fields = {"temperature": 0.3, "top_k": 5, "repetition_penalty": 1.2}
        asked = [(saved, body), (clean, body | fields), (clean, body)]
        ours, same, plain = (
            server.http.post("/v1/chat/completions", json=it).json()["choices"]
            for server, it in asked
        )
    assert ours == same != plain


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("moment", ["/live", "/health"])
def test_no_process_outlives_the_server(random_model, number, moment):
    with Server(random_model, wait=False) as server:
        wait_until(lambda: server.answers(moment))
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert [child.pid for child in children] == server.replicas()[0]["pids"]
        server.process.send_signal(number)
        wait_until(lambda: all(is_gone(pid) for pid in [server.process.pid, children[0].pid]), 30)
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGTERM, "length"), (signal.SIGINT, "error")]
)
def test_sigterm_lets_streams_finish_and_ctrl_c_tells_them(random_model, number, ending):
    fields = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "n": 2}
    with Server(random_model) as server, server.stream(**fields) as response:
        chunks = events(response)
        next(chunks)
        server.process.send_signal(number)
        *_, last = chunks
        assert ("error" if "error" in last else last["choices"][0]["finish_reason"]) == ending
        assert server.process.wait(30) == 0


def test_a_real_model_answers_the_official_client():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with Server(SMOL_135M) as server:
        answers = [
            server.openai.chat.completions.create(model="m", messages=messages, temperature=0)
            for _ in range(2)
        ]
    assert "Paris" in answers[0].choices[0].message.content
    assert answers[0].choices == answers[1].choices
    assert [cached(answer.model_dump()) for answer in answers] == [0, 32]
