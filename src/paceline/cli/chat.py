"""The `chat` command."""

import sys
import time
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from markdown_it import MarkdownIt
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.text import Text

from paceline.cli.remote import (
    DEFAULT_URL,
    AnyKey,
    Remote,
    RemoteError,
    Url,
    complain,
    connected,
    printable,
)
from paceline.cli.values import option

# Rich's own parser would take `List<int>` for HTML, and drop the tag.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])
_HELP = (
    "/clear forgets the chat, and /exit or Ctrl-D leaves. End a line with \\ to go on in the next."
)


def chat(
    url: Url = DEFAULT_URL,
    api_key: AnyKey = None,
    model: Annotated[
        str | None, option("Chat", "By default the first that can chat.", "--model", "--model-name")
    ] = None,
    system_prompt: Annotated[str | None, option("Chat", "It begins the chat.")] = None,
    temperature: Annotated[float | None, option("Chat", "By default the model's.")] = None,
    max_tokens: Annotated[int | None, option("Chat", "In one answer.")] = None,
    quick: Annotated[str | None, option("Chat", "Send this, and leave.", "--quick", "-q")] = None,
) -> None:
    """Chat with a running server's model."""
    console = Console(markup=False, emoji=False, highlight=False)
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    with connected(url, api_key) as server:
        model = model or _first_that_chats(server)
        body = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
        body = {name: value for name, value in body.items() if value is not None}

        def exchange(messages: list[dict[str, str]], text: str) -> list[dict[str, str]]:
            asked = [*messages, {"role": "user", "content": text}]
            answer = _stream(console, server, {**body, "messages": asked})
            return [*asked, {"role": "assistant", "content": answer}] if answer else messages

        if quick is not None:
            exchange(opening, quick)
            return
        if sys.stdin.isatty():
            import readline  # noqa: F401 (it gives `input` editing, and earlier lines)

            console.print(f"Chatting with {printable(model)}. {_HELP}", style="dim")
        messages = opening
        while (text := _read()) not in (None, "/exit", "/quit"):
            if text == "/help":
                console.print(_HELP, style="dim")
                continue
            try:
                messages = (
                    opening if text == "/clear" else exchange(messages, text) if text else messages
                )
            except RemoteError as error:
                if not sys.stdin.isatty():  # the lines that follow would build on a lost answer
                    raise
                complain(error)


def _first_that_chats(server: Remote) -> str:
    for model in server.call("GET", "/models")["data"]:
        if "chat" in model.get("model_ability", ["chat"]):
            return model["id"]
    raise RemoteError("the server has no model that can chat; `paceline launch MODEL` adds one")


def _read() -> str | None:
    """None at the end of the input."""
    prompt, more = ("> ", "  ") if sys.stdin.isatty() else ("", "")
    text = None
    try:
        text = input(prompt)
        while text.endswith("\\"):
            text = f"{text[:-1]}\n{input(more)}"
    except EOFError:
        return text and text[:-1]
    except KeyboardInterrupt:
        typer.echo()
        return ""
    return text.strip()


@dataclass
class _Answer:
    reasoning: str = ""
    content: str = ""

    def whole(self) -> RenderableType:
        reasoning = [Text(printable(self.reasoning), "dim italic")] if self.reasoning else []
        markdown = Markdown("", hyperlinks=False)
        markdown.parsed = _PARSER.parse(printable(self.content))
        return Group(*reasoning, markdown)

    def tail(self, console: Console) -> RenderableType:
        """Only what fits the screen can be drawn over."""
        lines = console.render_lines(self.whole(), pad=False)
        return SegmentLines(lines[-(console.height - 2) :], new_lines=True)


def _stream(console: Console, server: Remote, body: dict[str, Any]) -> str:
    """Show the answer as it comes, and return it. Ctrl-C ends it early."""
    answer, usage, started, first = _Answer(), None, time.perf_counter(), None
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    live = Live(console=console, get_renderable=lambda: answer.tail(console), transient=True)
    try:
        if console.is_terminal:
            live.start()
        for event in server.events("/chat/completions", body):
            first, usage = first or time.perf_counter(), event.get("usage") or usage
            for delta in (it["delta"] for it in event["choices"]):
                answer.reasoning += delta.get("reasoning_content") or ""
                answer.content += (text := delta.get("content") or "")
                if not console.is_terminal:
                    typer.echo(printable(text), nl=False)
    except KeyboardInterrupt:
        pass
    finally:
        ended = time.perf_counter()
        live.stop()
        console.print(answer.whole() if console.is_terminal else "")
    if usage and first:
        tokens = usage["completion_tokens"]
        speed = f", {(tokens - 1) / (ended - first):.1f} tokens/s" if tokens > 1 else ""
        figures = f"{tokens} tokens{speed}, the first in {first - started:.2f} s"
        Console(stderr=True, highlight=False).print(figures, style="dim")
    return answer.content
