"""The dashboard in headless Chromium, and `paceline chat` on a terminal."""

import contextlib
import os
import pty
import shutil
import subprocess
import sys

import pytest
import tiny
import tiny_pipelines
import tiny_vision
from clusters import Cluster
from playwright.sync_api import expect, sync_playwright
from servers import wait_until
from toolkit import HERMES_CALL, template

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
CALL = b'<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
# The last character of the last message picks what the model says.
SCRIPTS = [
    [b"1", b"<think>Hmm.", b"</think>Looking.", CALL],
    [b"2", HOSTILE.encode()],
    [b"3", b"A **bold** List<int>", b"\x1b]0;title\x07 end"],
]
WORDS = [piece for script in SCRIPTS for piece in script[1:]]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    source = template(HERMES_CALL, ending="{# <think> #}{{ messages[-1].content[-1] }}")
    folder = tiny.save_scripted(tmp_path_factory.mktemp("model"), SCRIPTS, WORDS, template=source)
    with Cluster(folder, "--admin-key", "boss", "--api-key", "user", key="boss") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextlib.contextmanager
def opened(browser, server, key):
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.on(
            "request", lambda it: it.url.startswith((server.url, "data:")) or problems.append(it)
        )
        page.on("dialog", lambda it: it.accept())
        page.goto(server.url)
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Continue").click()
        yield page
        assert (problems, page.title()) == ([], "Paceline")


@pytest.fixture
def page(browser, server):
    with opened(browser, server, "boss") as page:
        yield page


def launch(page, folder, name):
    page.get_by_label("Hugging Face name or folder").fill(str(folder))
    page.get_by_label("Name in the API").fill(name)
    page.get_by_role("button", name="Launch").click()
    card = page.locator("article", has=page.get_by_role("heading", name=name))
    expect(card.locator(".head .badge")).to_have_text("ready")
    return card


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_keys_decide_what_is_shown(browser, server):
    server.complete("2", max_tokens=1)
    with opened(browser, server, "wrong") as page:
        expect(page.locator("#sign-in .error")).to_contain_text("a valid API key")
    with opened(browser, server, "user") as page:
        expect(page.locator(".replica")).to_contain_text("replica-0bothready")
        expect(page.locator("#no-requests")).to_be_visible()
        for button in ("Launch", "Scale", "Stop"):
            expect(page.get_by_role("button", name=button)).to_be_hidden()


def test_plots_and_recent_requests_are_live(page, server):
    expect(page.locator("#plots figure")).to_have_count(3)
    for _ in range(2):
        server.complete("a secret " * 20 + "2", {"x-request-id": "mine"})
    row = page.locator("tbody tr").first
    for text in ("mine", "replica-0", "160 local", "22 computed"):
        expect(row).to_contain_text(text)
    for series in ("output", "local"):
        expect(page.locator(f"#plots .key.{series} b")).not_to_have_text("0")
    assert "secret" not in page.content()


def test_chat_shows_reasoning_and_calls_and_never_runs_html(page):
    page.get_by_role("link", name="Chat").click()
    expect(page.locator("#chat-settings option").first).to_have_text("m")
    page.get_by_text("Tools", exact=True).click()
    page.locator("[name=tools]").fill('[{"type": "function", "function": {"name": "weather"}}]')
    say(page, "1")
    answer = page.locator(".assistant").last
    expect(answer).to_contain_text("tokens/s")
    expect(answer.locator("details")).to_contain_text("Hmm.")
    expect(answer.locator(".call")).to_contain_text('weather{"city": "Oslo"}')
    page.get_by_label("Result").fill("2")
    page.get_by_role("button", name="Send").click()
    expect(answer.locator(".content")).to_have_text(HOSTILE)
    assert page.locator("#transcript img, #transcript script").count() == 0


def test_launching_scaling_and_stopping_a_model_that_sees(page, server, tmp_path):
    page.get_by_label("Hugging Face name or folder").fill("./absent")
    page.get_by_role("button", name="Launch").click()
    expect(page.locator("#launch .error")).to_contain_text("neither a folder nor")
    card = launch(page, tiny_vision.save(tmp_path / "model", "gemma3"), name := "<b>eyes</b>")
    card.get_by_label("Prefill").fill("1")
    card.get_by_label("Decode").fill("1")
    card.get_by_role("button", name="Scale").click()
    expect(card.locator(".badge.role")).to_have_text(["prefill", "decode"])

    page.get_by_role("link", name="Chat").click()
    page.locator("#chat-settings [name=model]").select_option(name)
    page.get_by_label("Most tokens").fill("3")
    tiny_vision.noise(40, 40).save(tmp_path / "noise.png")
    expect(page.get_by_label("Images")).to_be_enabled()
    page.get_by_label("Images").set_input_files(tmp_path / "noise.png")
    say(page, "What is it?")
    expect(page.locator(".assistant")).to_contain_text("tokens/s")
    assert server.metric("images_encoded_total") == 1

    page.get_by_role("link", name="Overview").click()
    card.get_by_role("button", name="Stop").click()
    expect(card).to_have_count(0)
    assert list(server.states()) == ["m"]


def test_pictures_are_made_and_edited(page, server, tmp_path):
    launch(page, tiny_pipelines.save(tmp_path / "model", "flux"), "painter")
    page.get_by_role("link", name="Pictures").click()
    for name, value in {
        "prompt": "an owl",
        "size": "48x32",
        "num_inference_steps": "2",
        "seed": "5",
    }.items():
        page.locator(f"#paint [name={name}]").fill(value)
    tiny_vision.noise(40, 40).save(tmp_path / "noise.png")
    for count, files in enumerate([[], [tmp_path / "noise.png"]], 1):
        page.get_by_label("Image to edit").set_input_files(files)
        page.get_by_role("button", name="Paint").click()
        expect(page.locator("#gallery figcaption")).to_have_text(
            ["an owl · 48x32 · seed 5"] * count
        )
    expect(page.locator("#gallery img").first).to_have_js_property("naturalWidth", 48)
    assert "/v1/images/edits 200" in server.log
    server.http.delete("/v1/models/painter")


def test_chat_from_a_pipe_keeps_and_clears_its_history(server):
    done = server.cli("chat", "--api-key", "user", input="2\n2\n/clear\n2\n/exit\n2\n")
    assert done.stdout == f"{HOSTILE}\n" * 3
    assert done.stderr.count("tokens/s") == 3
    last, second, first = (
        it["prompt_tokens"] for it in server.http.get("/v1/cluster/requests").json()["requests"][:3]
    )
    assert last == first < second
    assert "a valid API key" in server.cli("chat", "-q", "2").stderr


def test_chat_on_a_terminal_draws_markdown_and_obeys_no_escape(server):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "paceline", "chat", "--url", server.url, "--api-key", "user"]
    env = {name: it for name, it in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    process = subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    shown = bytearray()
    os.set_blocking(ours, False)

    def has_shown(text):
        with contextlib.suppress(BlockingIOError):
            while True:
                shown.extend(os.read(ours, 1 << 16))
        return text in shown

    wait_until(lambda: has_shown(b"> "), 30)
    os.write(ours, b"3\n")
    wait_until(lambda: has_shown(b"tokens/s"), 30)
    os.write(ours, b"/exit\n")
    assert process.wait(30) == 0
    os.close(ours)
    os.close(theirs)
    assert b"\x1b[1mbold\x1b[0m List<int>" in shown
    assert b"\x1b]0;" not in shown
