"""Turns a conversation into a prompt."""

import inspect
import secrets
from pathlib import Path
from typing import Any

import jinja2

from paceline.chat.dialect import Dialect
from paceline.chat.markup import Thinking
from paceline.chat.tokenizer import Tokenizer
from paceline.chat.tool_formats import Json
from paceline.errors import RequestError, StartupError, one_line
from paceline.models.folder import is_there, read_json, read_text

IMAGE = f"image{secrets.token_hex(16)}"  # stands for one in a text, and no user can type it
_THINK_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        folder: Path,
        override: str | None,
        image_marker: str | None = None,
    ) -> None:
        """`override` is a file's path, or a template itself."""
        self._apply = tokenizer.library.apply_chat_template
        sources = _find_sources(
            tokenizer.library.chat_template, folder, override, bool(image_marker)
        )
        if image_marker:
            sources = {name: it.replace(image_marker, IMAGE) for name, it in sources.items()}
        specials = tokenizer.library.special_tokens_map.items()
        self._markers = {name: IMAGE for name, token in specials if token == image_marker}
        self._needs_parts = False  # even for a message of text alone
        self._source = sources.get("default")
        self._tool_source = sources.get("tool_use", self._source)
        # Arguments of the library's call, which a request must not reach.
        self._reserved = {*inspect.signature(self._apply).parameters, "messages", "conversations"}
        if self._source is not None:
            if not self._source.strip():
                raise StartupError("the chat template is empty")
            try:
                self._run([{"role": "user", "content": "Hello"}], None)
            except RequestError as error:
                if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                    where = f"line {cause.lineno} of the chat template"
                    raise StartupError(f"{where} is not valid: {cause.message}") from error
            if "messages" not in self._source:
                raise StartupError(
                    f"the chat template never reads `messages`: it begins {self._source[:40]!r}"
                )
        if image_marker:
            trial = [{"role": "user", "content": "Trial text"}]
            self._needs_parts = "Trial text" not in self._try(trial, None)
        self.dialect = Dialect(self._try, self._tool_source or "")
        self._toolless_dialect = Dialect(
            lambda messages, tools: self._try(messages, None), self._source or ""
        )
        known = [tags for tags in _THINK_TAGS if any(it in (self._source or "") for it in tags)]
        self.knows_thinking, self._think_tags = bool(known), (known or _THINK_TAGS)[0]

    @property
    def exists(self) -> bool:
        return self._source is not None

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        variables: Json,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        if reserved := self._reserved & variables.keys():
            message = f"chat_template_kwargs can't set {', '.join(sorted(reserved))}"
            raise RequestError(message, param="chat_template_kwargs")
        if "developer" not in (self._source or ""):
            messages = [
                it | {"role": "system"} if it["role"] == "developer" else it for it in messages
            ]
        dialect = self.dialect if tools else self._toolless_dialect
        return self._run(
            *dialect.adapt(messages, tools),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables,
        )

    def thinking(self, prompt: str, begun: str, may_open: bool) -> Thinking | None:
        """How the answer may think. `begun` is its text so far, if it continues a message."""
        opener, closer = self._think_tags
        ending = prompt.rstrip()
        if ending.endswith(opener) or (begun.lstrip().startswith(opener) and closer not in begun):
            return Thinking(opener, closer, is_open=True)
        is_possible = may_open and not begun and not ending.endswith(closer)
        return Thinking(opener, closer, is_open=False) if is_possible else None

    def _try(self, messages: list[Json], tools: list[Json] | None) -> str:
        try:
            return self._run(messages, tools)
        except RequestError:
            return ""

    def _run(self, messages: list[Json], tools: list[Json] | None, **options: Any) -> str:
        if self._source is None:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or start the server with "
                "--chat-template"
            )
        source = self._tool_source if tools else self._source
        messages = [
            it | {"content": _as_parts(it["content"])}
            if self._needs_parts or IMAGE in it["content"]
            else it
            for it in messages
        ]
        options |= self._markers
        try:
            return self._apply(messages, tools, chat_template=source, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            message = f"the chat template refused the messages: {one_line(error)}"
            raise RequestError(message, param="messages") from error


def _as_parts(content: str) -> list[Json]:
    parts: list[Json] = []
    for text in content.split(IMAGE):
        parts += [{"type": "text", "text": text}] * bool(text or not content) + [{"type": "image"}]
    return parts[:-1]


def _find_sources(
    own: str | dict[str, str] | None, folder: Path, override: str | None, sees: bool
) -> dict[str, str]:
    if override is not None:
        own = override if "{{" in override or "{%" in override else read_text(Path(override))
    # That file is the processor's. A vision model's tokenizer may have one for text alone.
    elif (own is None or sees) and is_there(path := folder / "chat_template.json"):
        own = read_json(path).get("chat_template")
    return own if isinstance(own, dict) else {} if own is None else {"default": own}
