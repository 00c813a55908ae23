"""Turns a conversation into a prompt."""

import inspect
from pathlib import Path
from typing import Any

import jinja2

from paceline.chat.tokenizer import Tokenizer
from paceline.errors import RequestError, StartupError, one_line
from paceline.models.folder import read_json, read_text


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, folder: Path, override: str | None) -> None:
        """`override` is a file's path, or a template itself."""
        self._apply = tokenizer.library.apply_chat_template
        self._source = _find_source(tokenizer.library.chat_template, folder, override)
        # Arguments of the library's call, which a request must not reach.
        self._reserved = {*inspect.signature(self._apply).parameters, "messages", "conversations"}
        if self._source is not None:
            if not self._source.strip():
                raise StartupError("the chat template is empty")
            try:
                self.render([{"role": "user", "content": "Hello"}], {})
            except RequestError as error:
                if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                    where = f"line {cause.lineno} of the chat template"
                    raise StartupError(f"{where} is not valid: {cause.message}") from error

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        if self._source is None:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or start the server with "
                "--chat-template"
            )
        if reserved := self._reserved & variables.keys():
            message = f"chat_template_kwargs can't set {', '.join(sorted(reserved))}"
            raise RequestError(message, param="chat_template_kwargs")
        if "developer" not in self._source:
            messages = [
                it | {"role": "system"} if it["role"] == "developer" else it for it in messages
            ]
        try:
            return self._apply(
                messages,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            message = f"the chat template refused the messages: {one_line(error)}"
            raise RequestError(message, param="messages") from error


def _find_source(
    own: str | dict[str, str] | None, folder: Path, override: str | None
) -> str | None:
    if override is not None:
        return override if "{{" in override or "{%" in override else read_text(Path(override))
    if own is None and (path := folder / "chat_template.json").exists():
        own = read_json(path).get("chat_template")
    return own.get("default") if isinstance(own, dict) else own
