"""How model families spell tool calls. Parsing, grammars and writing all follow this one table."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

type Json = dict[str, Any]


class Call(NamedTuple):
    id: str
    name: str
    arguments: Json


class Pair(NamedTuple):
    """What surrounds an argument's key and value. A string is bare, and any other value is JSON."""

    before: str
    middle: str
    after: str


@dataclass(frozen=True)
class ToolFormat:
    before: str = ""  # each call
    middle: str | None = None  # between its name and arguments. None: both are in one JSON object
    after: str = ""
    separator: str = ""
    opening: str = ""  # of all the calls
    closing: str = ""
    listed: bool = False  # the objects form one JSON array, between `before` and `after`
    arguments_key: str = "arguments"
    pair: Pair | None = None  # None: the arguments are a JSON object
    id_marker: str = ""  # after the name, and before an id that the model makes up
    trigger: str = "<tool_call>"  # with which calls begin in the middle of an answer, if they can

    @property
    def is_unmarked(self) -> bool:
        """Nothing announces a call at the start of an answer."""
        return not self.opening + self.before

    @property
    def lead(self) -> str:
        return self.opening + self.before + "[" * self.listed

    @property
    def joint(self) -> str:
        return ", " if self.listed else self.after + self.separator + self.before

    @property
    def tail(self) -> str:
        return "]" * self.listed + self.after + self.closing

    def write(self, calls: Sequence[Call]) -> str:
        return self.lead + self.joint.join(map(self.write_bare, calls)) + self.tail

    def write_bare(self, call: Call) -> str:
        if self.middle is None:
            return to_json({"name": call.name, self.arguments_key: call.arguments})
        head = call.name + (self.id_marker and self.id_marker + call.id) + self.middle
        if not self.pair:
            return head + to_json(call.arguments)
        before, middle, after = self.pair
        return head + "".join(
            f"{before}{key}{middle}{value if isinstance(value, str) else to_json(value)}{after}"
            for key, value in call.arguments.items()
        )


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_DEEPSEEK: dict[str, Any] = dict.fromkeys(["opening", "trigger"], "<｜tool▁calls▁begin｜>")
_DEEPSEEK["closing"] = "<｜tool▁calls▁end｜>"
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_MISTRAL: dict[str, Any] = dict.fromkeys(["before", "trigger"], "[TOOL_CALLS]")

# A template's format is the first of these that it is seen to write.
FORMATS = {
    "hermes": ToolFormat("<tool_call>\n", None, "\n</tool_call>", "\n"),
    "smollm2": ToolFormat("<tool_call>", None, "</tool_call>", listed=True),
    "qwen3-coder": ToolFormat(
        "<tool_call>\n<function=",
        ">\n",
        "</function>\n</tool_call>",
        "\n",
        pair=Pair("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    "glm-4.5": ToolFormat(
        "<tool_call>",
        "\n",
        "</tool_call>",
        "\n",
        pair=Pair("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    "glm-4.7": ToolFormat(
        "<tool_call>",
        "",
        "</tool_call>",
        pair=Pair("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    "deepseek-v3": ToolFormat(
        f"{_BEGIN}function{_SEPARATOR}", "\n```json\n", f"\n```{_END}", "\n", **_DEEPSEEK
    ),
    "deepseek-v3.1": ToolFormat(_BEGIN, _SEPARATOR, _END, **_DEEPSEEK),
    "mistral": ToolFormat(listed=True, **_MISTRAL),
    "mistral-small-3.2": ToolFormat(middle="[ARGS]", id_marker="[CALL_ID]", **_MISTRAL),
    "ministral-3": ToolFormat(middle="[ARGS]", **_MISTRAL),
    "llama-3": ToolFormat(separator="; ", arguments_key="parameters", trigger=""),
    "glm-4": ToolFormat(middle="\n", separator="<|assistant|>", trigger="<|assistant|>"),
}
PLAIN = FORMATS["smollm2"]  # for a template that knows none of them
