"""How a chat template speaks of tools, as seen in trial chats. We write what it leaves out."""

import itertools
from collections.abc import Callable
from hashlib import sha256

from paceline.chat.markup import words
from paceline.chat.tool_formats import FORMATS, PLAIN, Call, Json, ToolFormat, to_json

type Render = Callable[[list[Json], list[Json] | None], str]  # empty if it refuses

_TOOL_PROMPT = """You are an expert in using functions. You can call these tools:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format, with no other text:
{example}

Once you have the results, or if no tool is of use, answer in plain words."""
# Without this, a small model makes the same call again.
_AFTER_RESULTS = "If that is enough, answer my question in plain words."
_EXAMPLE = Call("123456789", "tool_name", {"argument_name": "value"})

_ASKED = {"role": "user", "content": "Hello"}
_CALL = Call("abcdefghi", "trial_tool", {"key": "trial value"})
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TOOL = {
    "type": "function",
    "function": {"name": _CALL.name, "description": "Trial purpose", "parameters": _SCHEMA},
}
_RESULT = {"role": "tool", "tool_call_id": _CALL.id, "name": _CALL.name, "content": "Trial result"}


class Dialect:
    def __init__(self, render: Render, source: str) -> None:
        def shown(*messages: Json) -> str:
            return render([_ASKED, *messages], [_TOOL])

        called = _native("", [_CALL])
        native = _format_of(shown(called, _RESULT))
        known = native or _format_named_in(source)
        self._uses_metadata = not known and bool(_format_of(shown(*_with_metadata("", [_CALL]))))
        self.form = known or (FORMATS["glm-4"] if self._uses_metadata else PLAIN)

        twice = shown(_native("", [_CALL] * 2), _RESULT, _RESULT).count("trial value") == 2
        self._most_calls = 0 if not native else None if twice else 1  # that it shows in a message
        self._shows_tools = bool(known or self._uses_metadata) and "Trial purpose" in shown()
        self._shows_results = bool(known) and "Trial result" in shown(
            *self._calls("", [_CALL]), _RESULT
        )

        def accepts(*messages: Json) -> bool:
            texts = render(list(messages), None) or render(list(messages), [_TOOL])
            return all(it["content"] in texts for it in messages)

        orders = [{"role": "system", "content": f"Trial order {number}"} for number in (1, 2)]
        self._most_systems = None if accepts(*orders, _ASKED) else int(accepts(orders[0], _ASKED))
        if not accepts(_ASKED):  # so nothing can be learnt from what else it refuses
            self._most_systems = None
        self._takes_two_users = not accepts(_ASKED) or accepts(_ASKED, _ASKED | {"content": "More"})
        after_result = shown(*self._calls("", [_CALL]), _RESULT, _ASKED)
        self._takes_user_after_result = bool(after_result)

    def adapt(
        self, messages: list[Json], tools: list[Json]
    ) -> tuple[list[Json], list[Json] | None]:
        """What to give the template. A message's "calls" are a list of `Call`s."""
        names = {call.id: call.name for it in messages for call in it.get("calls", ())}
        adapted: list[Json] = []
        for is_result, run in itertools.groupby(messages, lambda it: it["role"] == "tool"):
            if is_result:
                adapted += self._results(list(run), names)
                continue
            for message in run:
                rest = {key: value for key, value in message.items() if key != "calls"}
                calls = message.get("calls")
                adapted += (
                    [rest | it for it in self._calls(rest["content"], calls)] if calls else [rest]
                )
        if tools and not self._shows_tools:
            adapted = self._with_prompt(adapted, tools)
        return self._in_accepted_order(adapted), tools if tools and self._shows_tools else None

    def _calls(self, content: str, calls: list[Call]) -> list[Json]:
        calls = [call._replace(id=_short_id(call.id)) for call in calls]
        if self._uses_metadata:
            return _with_metadata(content, calls)
        if self._most_calls is None or len(calls) <= self._most_calls:
            return [_native(content, calls)]
        text = "\n".join(filter(None, [content, self.form.write(calls)]))
        return [{"role": "assistant", "content": text}]

    def _results(self, results: list[Json], names: dict[str, str]) -> list[Json]:
        named = [{"name": names.get(it["tool_call_id"], "the tool")} | it for it in results]
        if self._uses_metadata:
            return [{"role": "observation", "content": it["content"]} for it in named]
        if self._shows_results:
            return [it | {"tool_call_id": _short_id(it["tool_call_id"])} for it in named]
        lines = "".join(f"Result of {it['name']}: {it['content']}\n" for it in named)
        return [{"role": "user", "content": f"{lines}\n{_AFTER_RESULTS}"}]

    def _with_prompt(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        prompt = _TOOL_PROMPT.format(tools=to_json(tools), example=self.form.write([_EXAMPLE]))
        if messages[0]["role"] == "system":
            return [_followed_by(messages[0], prompt), *messages[1:]]
        return [{"role": "system", "content": prompt}, *messages]

    def _in_accepted_order(self, messages: list[Json]) -> list[Json]:
        """Join the messages that the template would drop, or refuse to have side by side."""
        if self._most_systems is not None:
            orders = [it["content"] for it in messages if it["role"] == "system"]
            if len(orders) > self._most_systems:
                first = {
                    "role": "system" if self._most_systems else "user",
                    "content": "\n\n".join(orders),
                }
                messages = [first, *(it for it in messages if it["role"] != "system")]
        joins = {"user": not self._takes_two_users, "tool": not self._takes_user_after_result}
        runs: list[list[Json]] = []
        for message in messages:
            if runs and message["role"] == "user" and joins.get(runs[-1][0]["role"]):
                runs[-1].append(message)
            else:
                runs.append([message])
        return [_followed_by(first, *(it["content"] for it in rest)) for first, *rest in runs]


def _followed_by(message: Json, *texts: str) -> Json:
    return message | {"content": "\n\n".join([message["content"], *texts])}


def _format_of(text: str) -> ToolFormat | None:
    """A template may end a call's object with more keys, and may space it in its own way."""
    spellings: list[Callable[[str], str]] = [str, lambda it: "".join(it.split())]
    for spell, form in itertools.product(spellings, FORMATS.values()):
        marker = form.trigger if form.is_unmarked else form.lead
        if spell(marker + form.write_bare(_CALL).removesuffix("}")) in spell(text):
            return form
    return None


def _format_named_in(source: str) -> ToolFormat | None:
    """DeepSeek's own templates can't write the calls that they are given, but have the markers."""
    for form in FORMATS.values():
        if form.opening and all(it in source for it in words(form.lead + (form.middle or ""))):
            return form
    return None


def _native(content: str, calls: list[Call]) -> Json:
    spelled = [
        {"id": it.id, "type": "function", "function": {"name": it.name, "arguments": it.arguments}}
        for it in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": spelled}


def _with_metadata(content: str, calls: list[Call]) -> list[Json]:
    """GLM-4 has a message for each call."""
    texts = [("", content)] * bool(content) + [(it.name, to_json(it.arguments)) for it in calls]
    return [{"role": "assistant", "metadata": name, "content": text} for name, text in texts]


def _short_id(call_id: str) -> str:
    """Mistral's templates take only 9 letters and digits."""
    is_short = len(call_id) == 9 and call_id.isalnum()
    return call_id if is_short else sha256(call_id.encode()).hexdigest()[:9]
