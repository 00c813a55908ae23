"""Each kind of request, and one tiny model that takes them all."""

import json
from collections.abc import Callable
from typing import NamedTuple

import jsonschema
import tiny_vision
import torch
from adapters import save_adapter
from servers import events
from toolkit import tool

CHAT = "/v1/chat/completions"
_NOTE = {
    "type": "object",
    "properties": {"text": {"type": "string", "pattern": "^[a-z]{30,60}$"}, "ok": {"enum": [0, 1]}},
    "required": ["text", "ok"],
    "additionalProperties": False,
}
_PICTURE = tiny_vision.data_url(tiny_vision.saved(tiny_vision.noise(70, 50)))
_NO_THOUGHT = {"reasoning_effort": "none"}
_FREE = {"max_tokens": 60, "ignore_eos": True}


def save(folder):
    """Return the model, and the flags to serve it with. It has a tower and a sliding window."""
    untied = {"tie_word_embeddings": False}  # or it would repeat one token
    text = tiny_vision.FAMILIES["gemma3"]["config"]["text_config"] | untied
    model = tiny_vision.save(folder / "model", "gemma3", torch.bfloat16, text_config=text, **untied)
    with (model / "chat_template.jinja").open("a") as template:
        template.write("{% if think %}<think>{% endif %}")
    adapter = save_adapter(model, folder / "adapter", target_modules=r".*language_model.*_proj")
    return model, "--lora-modules", f"tuned={adapter}", "--kv-cache-size", "8MiB"


def _is_note(text):
    return jsonschema.Draft202012Validator(_NOTE).is_valid(json.loads(text))


class Kind(NamedTuple):
    fields: dict
    shows: Callable = lambda first, *more: first["content"]  # in an answer's choices
    picture: str | None = None

    def body(self, topic, **more):
        content = [{"type": "text", "text": f"{topic}: " + "Tell me more about it. " * 6}]
        if self.picture:
            content.insert(0, {"type": "image_url", "image_url": {"url": self.picture}})
        messages = [{"role": "user", "content": content}]
        return {"model": "m", "messages": messages, "seed": 3} | self.fields | more


KINDS = {
    "sampled": Kind(_FREE | {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.3}),
    "n": Kind(_FREE | {"n": 3}, lambda *choices: len({it["content"] for it in choices}) == 3),
    "logprobs": Kind(
        _FREE | {"logprobs": True, "top_logprobs": 2}, lambda it: len(it["logprobs"]) == 60
    ),
    "tools": Kind(
        _NO_THOUGHT
        | {"tools": [tool("note", _NOTE)], "tool_choice": "required", "parallel_tool_calls": False},
        lambda it: it["name"] == "note" and _is_note(it["arguments"]),
    ),
    "schema": Kind(
        _NO_THOUGHT | {"structured_outputs": {"json": _NOTE}}, lambda it: _is_note(it["content"])
    ),
    "reasoning": Kind(
        _FREE | {"chat_template_kwargs": {"think": True}, "thinking_token_budget": 25},
        lambda it: it["reasoning_content"] and it["content"],
    ),
    "image": Kind(_FREE, picture=_PICTURE),
    "adapter": Kind(_FREE | {"model": "tuned"}),
    "speculated": Kind(
        _NO_THOUGHT | {"structured_outputs": {"regex": "(once more, ){12}"}},
        lambda it: it["content"] == "once more, " * 12,
    ),
}


def gist(choices):
    """All that an answer says, from its choices or from those of all its chunks."""
    joined = {}
    for choice in choices:
        empty = dict.fromkeys(["content", "reasoning_content", "name", "arguments"], "")
        own = joined.setdefault(choice["index"], empty | {"logprobs": []})
        message = choice.get("delta", choice.get("message"))
        for part in [message, *(it["function"] for it in message.get("tool_calls") or [])]:
            for name in empty:
                own[name] += part.get(name) or ""
        own["logprobs"] += (choice.get("logprobs") or {}).get("content", [])
        own["finish_reason"] = choice["finish_reason"]
    return [joined[index] for index in sorted(joined)]


def streamed_gist(response):
    assert response.status_code == 200, response.read()
    chunks = list(events(response))
    assert not [it for it in chunks if "error" in it]
    return gist(choice for chunk in chunks for choice in chunk["choices"])


def answer(server, body):
    response = server.http.post(CHAT, json=body)
    assert response.status_code == 200, response.text
    return response.json()
