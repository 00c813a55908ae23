"""Tools, reasoning and schemas through HTTP, in all three protocols, on a scripted model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import anthropic
import jsonschema
import openai
import pytest
import tiny
from clusters import Cluster
from openai.types.responses import Response
from servers import events
from toolkit import HERMES_CALL, TOOLS, WEATHER, template, tool

OSLO, ROME = ({"city": city, "days": 1, "where": {"path": [True]}} for city in ("Oslo", "Rome"))


def cut(text, count):
    ends = [len(text) * number // count for number in range(count + 1)]
    return [text[start:stop].encode() for start, stop in pairwise(ends)]


def spelled(arguments):
    call = json.dumps({"name": "get_weather", "arguments": arguments})
    return f"<tool_call>\n{call}\n</tool_call>"


CALLING = [*cut(spelled(OSLO), 5), *cut("\n" + spelled(ROME), 4)]
# The last character of the last message picks what the model says.
SCRIPTS = [
    [b"1", b"<think>\nTwo ci", b"ties.\n</th", b"ink>\n\nOne mo", b"ment.\n", *CALLING],
    [b"2", b"<tool_call>\n{oo", b"ps}\n</tool_call>"],
    [b"3", b"<think>a", b"</think>early"],
    [b"4", b"<think>b", *(b" %d" % number for number in range(7)), b"</think>late"],
    [b"5", b"Good ", b"night"],
    [b"6", b"Sure: ", b"<tool_call>"],
    [b">", b"Opened.", b"</think>\n", b"Done."],
]
WORDS = list(dict.fromkeys(piece for script in SCRIPTS for piece in script if len(piece) > 1))
ENDING = (
    "{% if enable_thinking is false %}<think></think>{% elif open %}<think>"
    "{% else %}{{ messages[-1].content[-1] }}{% endif %}"
)
PERSON = {
    "type": "object",
    "properties": {
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
        "pet": {"enum": ["cat", 7]},
    },
    "required": ["age", "pet"],
    "additionalProperties": False,
}
SHORT = WEATHER | {
    "properties": WEATHER["properties"] | {"city": {"type": "string", "maxLength": 9}}
}
OPEN = {"chat_template_kwargs": {"open": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert len(WORDS) == sum(len(script) - 1 for script in SCRIPTS)
    source = template(HERMES_CALL, ending=ENDING)
    folder = tiny.save_scripted(
        tmp_path_factory.mktemp("model"), SCRIPTS, WORDS, 4096, template=source
    )
    with Cluster(folder, "--api-key", "key", key="key") as server:
        server.claude = anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)
        yield server
        assert "Traceback" not in server.log


def user(cue):
    return [{"role": "user", "content": f"Say {cue}"}]


def schema_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }


def post(server, path="/v1/chat/completions", **body):
    return server.http.post(path, json=body)


def gist(choice):
    message = choice.message
    calls = [(it.function.name, it.function.arguments) for it in message.tool_calls or []]
    return (
        getattr(message, "reasoning_content", None),
        message.content or "",
        calls,
        choice.finish_reason,
    )


def chat(server, cue, **fields):
    """Each choice's reasoning, content, calls and ending, which must be the same when streamed."""
    asked = {"model": "m", "messages": user(cue), "seed": 1, "extra_body": fields}
    whole = server.openai.chat.completions.create(**asked)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    finishes = []
    for chunk in server.openai.chat.completions.create(**asked, stream=True):
        finishes += [it.index for it in chunk.choices if it.finish_reason]
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert sorted(finishes) == list(range(len(whole.choices)))
    assert list(map(gist, streamed.choices)) == list(map(gist, whole.choices))
    for choice in [*whole.choices, *streamed.choices]:
        calls = choice.message.tool_calls
        assert calls is None or 0 < len(calls) == len({it.id for it in calls})
    return list(map(gist, whole.choices)) if "n" in fields else gist(whole.choices[0])


BOTH = [("get_weather", json.dumps(it)) for it in (OSLO, ROME)]


def test_reasoning_content_and_the_same_tool_called_twice(server):
    assert chat(server, 1, tools=TOOLS) == ("Two cities.", "One moment.", BOTH, "tool_calls")
    assert chat(server, 1, tools=TOOLS, parallel_tool_calls=False)[2:] == (BOTH[:1], "tool_calls")
    usage = post(server, messages=user(1), tools=TOOLS).json()["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 3}


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_with_no_tools_to_call_nothing_is_taken_for_a_call(server, fields):
    assert chat(server, 1, **fields)[1:3] == (f"One moment.\n{spelled(OSLO)}\n{spelled(ROME)}", [])


def test_a_broken_or_unfinished_call_is_content(server):
    assert chat(server, 2, tools=TOOLS) == (None, "<tool_call>\n{oops}\n</tool_call>", [], "stop")
    unfinished = f"One moment.\n{b''.join(CALLING[:2]).decode()}"
    assert chat(server, 1, tools=TOOLS, max_tokens=6)[1:] == (unfinished, [], "length")


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "short"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("short")]}},
    ],
)
def test_good_night_gets_a_call_that_fits_if_one_is_required(server, choice):
    tools = [tool("short", SHORT), *([] if choice == "required" else TOOLS)]
    for _, content, calls, finish in chat(server, 5, tools=tools, tool_choice=choice, n=4):
        assert (content, finish) == ("", "tool_calls")
        for name, arguments in calls:
            assert name == "short"
            jsonschema.validate(json.loads(arguments), SHORT)


def test_a_strict_tool_is_held_to_its_schema_but_need_not_be_called(server):
    tools = [tool("get_weather", PERSON, strict=True)]
    assert chat(server, 5, tools=tools) == (None, "Good night", [], "stop")
    _, content, calls, _ = chat(server, 6, tools=tools)
    assert (content, bool(calls)) == ("Sure:", True)
    for _, arguments in calls:
        jsonschema.validate(json.loads(arguments), PERSON)


@pytest.mark.parametrize(
    ("cue", "fields", "thought"),
    [
        (3, {"chat_template_kwargs": {"enable_thinking": False}}, None),
        (3, {"reasoning_effort": "none", "min_tokens": 90, "ignore_eos": True}, None),
        (4, {}, "b 0 1 2 3 4 5 6"),
        (4, {"thinking_token_budget": 3}, "b 0 1"),
        (5, OPEN, "Opened."),
        (5, OPEN | {"logit_bias": {tiny.EOS: 100}}, None),
    ],
)
def test_a_schema_holds_after_any_thinking(server, cue, fields, thought):
    reasoning, content, _, finish = chat(server, cue, **schema_format(PERSON), **fields)
    assert (reasoning or "").startswith(thought or "")
    assert (reasoning is None, finish) == (thought is None, "stop")
    jsonschema.validate(json.loads(content), PERSON)


def test_thinking_that_the_template_opens_or_a_budget_closes(server):
    assert chat(server, 5, **OPEN) == ("Opened.", "Done.", [], "stop")
    assert chat(server, 4, thinking_token_budget=3)[0] == "b 0 1"
    assert chat(server, 3, thinking_token_budget=3)[:2] == ("a", "early")
    assert chat(server, 5, thinking_token_budget=0) == (None, "Good night", [], "stop")


def test_choices_end_their_thinking_apart(server):
    openers = {tiny.token(it, WORDS): 25 for it in (b"<think>a", b"<think>b")}
    choices = chat(server, 9, n=8, logit_bias=openers, min_tokens=1)
    assert {it[:2] for it in choices} == {("a", "early"), ("b 0 1 2 3 4 5 6", "late")}


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r" \d{3}/[a-c]"}, r" \d{3}/[a-c]"),
        ({"choice": ["yes", 'n"o', "語\x7f"]}, 'yes|n"o|語\x7f'),
        ({"grammar": 'root ::= "x" [0-4] ("!" | "?")'}, "x[0-4][!?]"),
        ({"grammar": 'start: "a" B\nB: /b{2}/'}, "abb"),
        ({"json": json.dumps({"const": [1, "a"]})}, re.escape('[1, "a"]')),
    ],
)
def test_structured_outputs_on_both_routes(server, outputs, pattern):
    for _, content, _, _ in chat(server, 5, structured_outputs=outputs, n=3):
        assert re.fullmatch(pattern, content)
    assert re.fullmatch(
        pattern, server.complete("5", structured_outputs=outputs)["choices"][0]["text"]
    )


def test_json_object_is_an_object(server):
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {tiny.token(b"}"): 100}}
    assert chat(server, 5, reasoning_effort="none", **fields)[1] == "{}"


def chain(length):
    links = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}]} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


REFUSED = [
    (schema_format({"properties": {"a": 3}}), "must be an object or boolean"),
    (schema_format({"const": 2**53 + 1}), "9007199254740993 is past 2^53"),
    (schema_format({"properties": {"a": {"enum": [1, {"id": -(10**30)}]}}}), "past 2^53"),
    (schema_format({"enum": []}), "Unsatisfiable"),
    (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
    (schema_format({"$ref": "file:///nowhere"}), "file:///nowhere"),
    (schema_format({"description": "x" * (1 << 20)}), "over the limit"),
    (schema_format(chain(6000)), "nested too deeply"),
    (schema_format({"type": "integer", "multipleOf": 99999989}), "takes over 2 s"),
    ({"structured_outputs": {"regex": "(a"}}, "unclosed group"),
    ({"structured_outputs": {"grammar": "start: start"}}, "no text matches"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "give one of"),
    ({"structured_outputs": {"json": "{"}}, "not JSON"),
    ({"response_format": {"type": "json_schema"}}, "go together"),
    ({"structured_outputs": {"grammar": "root ::= ("}}, "neither Lark nor GBNF"),
    (schema_format(PERSON) | {"continue_final_message": True}, "has begun"),
    ({"tool_choice": "required"}, "no tools"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
    ({"tools": TOOLS, "tool_choice": {"type": "custom"}}, "tool_choice"),
    ({"tools": TOOLS * 2}, "two tools"),
    ({"tools": [tool("a b")]}, "tools.0.function.name"),
    ({"tools": [tool("a", {"type": "array"})]}, "must be object"),
    ({"tools": [tool("a", {"properties": {"a": 3}}, strict=True)]}, "object or boolean"),
]


def test_bad_schemas_are_refused_beside_a_live_stream(server):
    fields = {"messages": user(5), "ignore_eos": True, "max_tokens": 900}
    with server.fault("slow-steps"), server.stream("/v1/chat/completions", **fields) as response:
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda it: post(server, messages=user(5), **it[0]), REFUSED)
        for answer, (_, cause) in zip(answers, REFUSED, strict=True):
            assert answer.status_code == 400, (cause, answer.text)
            assert cause in answer.json()["error"]["message"]
        assert list(events(response))[-1]["choices"][0]["finish_reason"] == "length"
    assert server.metric("replica_restarts_total") == 0


FLAT_TOOLS = [{"type": "function", **it["function"]} for it in TOOLS]
CLAUDE_TOOLS = [
    {"name": it["name"], "description": it["description"], "input_schema": it["parameters"]}
    for it in FLAT_TOOLS
]


def test_responses_streamed_and_not(server):
    asked = {"model": "m", "input": "Say 1", "tools": FLAT_TOOLS, "instructions": "Be kind."}
    whole = server.openai.responses.create(**asked)
    with server.openai.responses.stream(**asked) as stream:
        seen, streamed = list(stream), stream.get_final_response()
    Response.model_validate(post(server, "/v1/responses", **asked).json())
    assert [it.sequence_number for it in seen] == list(range(len(seen)))
    assert (
        "".join(it.delta for it in seen if it.type == "response.output_text.delta") == "One moment."
    )
    for answer in (whole, streamed):
        reasoning, _, *calls = answer.output
        assert (reasoning.content[0].text, answer.output_text) == ("Two cities.", "One moment.")
        assert [(it.name, it.arguments) for it in calls] == BOTH
        assert (answer.status, answer.usage.output_tokens_details.reasoning_tokens) == (
            "completed",
            3,
        )

    cut_short = server.openai.responses.create(model="m", input="Say 5", max_output_tokens=1)
    assert (cut_short.output_text, cut_short.incomplete_details.reason) == (
        "Good ",
        "max_output_tokens",
    )
    form = {"format": {"type": "json_schema", "name": "person", "schema": PERSON}}
    held = server.openai.responses.create(model="m", input="Say 5", text=form)
    jsonschema.validate(json.loads(held.output_text), PERSON)


def test_messages_streamed_and_not(server):
    asked = {"model": "m", "messages": user(1), "max_tokens": 9000, "tools": CLAUDE_TOOLS}
    asked["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    whole = server.claude.messages.create(**asked)
    with server.claude.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    del asked["max_tokens"]
    count = server.claude.messages.count_tokens(**asked).input_tokens
    for answer in (whole, streamed):
        thought, text, *calls = answer.content
        assert (thought.thinking, text.text) == ("Two cities.", "One moment.")
        assert ([it.input for it in calls], answer.stop_reason) == ([OSLO, ROME], "tool_use")
        assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == count
    assert streamed.usage.cache_read_input_tokens > 0

    def ending(**fields):
        asked = {
            "model": "m",
            "messages": user(5),
            "max_tokens": 9,
            "thinking": {"type": "adaptive"},
        }
        answer = server.claude.messages.create(**asked | fields)
        return answer.content[0].text, answer.stop_reason, answer.stop_sequence

    hidden = {"type": "adaptive", "display": "omitted"}
    answer = server.claude.messages.create(
        model="m", messages=user(3), max_tokens=9, thinking=hidden
    )
    assert (answer.content[0].thinking, answer.content[1].text) == ("", "early")
    assert ending() == ("Good night", "end_turn", None)
    assert ending(max_tokens=1) == ("Good ", "max_tokens", None)
    assert ending(stop_sequences=["gh"]) == ("Good ni", "stop_sequence", "gh")
    assert ending(messages=[*user(1), {"role": "assistant", "content": "5"}])[0] == "Good night"


def test_one_history_gives_one_prompt_in_every_protocol(server):
    function = {"name": "get_weather", "arguments": json.dumps(OSLO)}
    said = {"role": "assistant", "content": "Wait."}
    history = [
        {"role": "system", "content": "Be kind."},
        *user(1),
        said | {"reasoning_content": "Hm.", "tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": "fog" * 9},
    ]
    length = post(server, messages=history, tools=TOOLS).json()["usage"]["prompt_tokens"]
    items = [
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        said,
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": "fog" * 9},
    ]
    usage = server.openai.responses.create(
        model="m", input=history[:2] + items, tools=FLAT_TOOLS
    ).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (
        length,
        (length - 1) // 32 * 32,
    )
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "c", "name": "get_weather", "input": OSLO},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "fog" * 9}
    usage = server.claude.messages.create(
        model="m",
        max_tokens=1,
        system="Be kind.",
        messages=[
            *user(1),
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result]},
        ],
        tools=CLAUDE_TOOLS,
        thinking={"type": "adaptive"},
    ).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (
        (length - 1) % 32 + 1,
        (length - 1) // 32 * 32,
    )


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, "send the whole input"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "web_search"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "r"}]}, "item_reference"),
        ("/v1/responses", {"input": "a", "temperature": -1}, "temperature"),
        ("/v1/messages", {"messages": user(1)}, "max_tokens"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ("/v1/messages", {"messages": user("a" * 5000), "max_tokens": 1}, "context"),
    ],
)
def test_each_protocol_has_its_own_errors(server, path, body, cause):
    answer = post(server, path, **body)
    assert answer.status_code == 400
    assert cause in answer.json()["error"]["message"]
    assert (answer.json().get("type") == "error") == (path == "/v1/messages")


def test_a_wrong_x_api_key_is_refused(server):
    stranger = anthropic.Anthropic(base_url=server.url, api_key="guess")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        stranger.messages.count_tokens(model="m", messages=user(1))
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_the_clients_strict_types_take_model_lists_and_counts(server):
    strict = {"api_key": "key", "_strict_response_validation": True}
    claude = anthropic.Anthropic(base_url=server.url, **strict)
    assert [it.display_name for it in claude.models.list()] == ["m"]
    responses = openai.OpenAI(base_url=f"{server.url}/v1", **strict).responses
    used = responses.create(model="m", input="Say 5", max_tool_calls=1).usage.input_tokens
    assert responses.input_tokens.count(model="m", input="Say 5").input_tokens == used
    with pytest.raises(openai.BadRequestError, match="prewarm"):
        responses.create(model="m", input="5", prompt_cache_options={"prewarm": True})
