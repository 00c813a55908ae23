"""Real clients finish a tool round trip with a real model, and failover keeps what they parse."""

import asyncio
import json
import os

import agents
import anthropic
import openai
import pytest
from clusters import Cluster
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from servers import SMOL_360M, Server, events
from toolkit import HERMES_CALL, template, tool

# SmolLM2-1.7B-Instruct calls tools unasked. The smaller one must be told.
MODEL = os.environ.get("PACELINE_TOOL_MODEL", SMOL_360M)
MUST_CALL = MODEL == SMOL_360M
QUESTION = "What is the temperature in Paris?"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def get_temperature(city: str) -> str:
    """Get the temperature in a city."""
    assert "Paris" in city
    return "17 degrees"


@pytest.fixture(scope="module")
def server():
    with Server(MODEL) as server:
        yield server


def test_openai(server):
    tools, messages = [tool("get_temperature", CITY)], [{"role": "user", "content": QUESTION}]
    asked = {"model": "m", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 99}
    choice = "required" if MUST_CALL else "auto"
    message = server.openai.chat.completions.create(**asked, tool_choice=choice).choices[0].message
    (call,) = message.tool_calls
    result = get_temperature(**json.loads(call.function.arguments))
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert "17" in server.openai.chat.completions.create(**asked).choices[0].message.content


def test_anthropic(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="-")
    tools = [
        {"name": "get_temperature", "description": get_temperature.__doc__, "input_schema": CITY}
    ]
    messages = [{"role": "user", "content": QUESTION}]
    asked = {"model": "m", "messages": messages, "tools": tools, "max_tokens": 99}
    asked["extra_body"] = {"temperature": 0}
    with client.messages.stream(
        **asked, tool_choice={"type": "any" if MUST_CALL else "auto"}
    ) as it:
        (call,) = it.get_final_message().content
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": get_temperature(**call.input),
    }
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "17" in client.messages.create(**asked).content[0].text


class Capital(BaseModel):
    city: str
    is_in_europe: bool


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, use_responses_api, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    model = ChatOpenAI(
        model="m",
        base_url=f"{server.url}/v1",
        api_key="-",
        temperature=0,
        max_tokens=99,
        use_responses_api=use_responses_api,
    )
    thermometer, messages = langchain_tool(get_temperature), [HumanMessage(QUESTION)]
    first, *rest = model.bind_tools([thermometer], tool_choice="any" if MUST_CALL else None).stream(
        messages
    )
    messages.append(sum(rest, first))
    messages += [thermometer.invoke(call) for call in messages[-1].tool_calls]
    assert "17" in model.bind_tools([thermometer]).invoke(messages).text
    assert model.with_structured_output(Capital).invoke("What is France's capital?").city == "Paris"


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk(server, kind, streamed):
    agents.set_tracing_disabled(True)

    async def run():
        client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="-")
        settings = agents.ModelSettings(
            0, max_tokens=99, tool_choice="required" if MUST_CALL else None
        )
        tools = [agents.function_tool(get_temperature)]
        agent = agents.Agent("Guide", model=kind("m", client), tools=tools, model_settings=settings)
        if not streamed:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    result = asyncio.run(run())
    assert "tool_call_output_item" in [item.type for item in result.new_items]
    assert "17" in result.final_output


def test_an_agents_later_turn_computes_at_most_a_block_beyond_its_new_tokens(server):
    tools, messages, known = [tool("get_temperature", CITY)], [], 0
    for city in ("Paris", "Oslo", "Rome", "Lima"):
        messages.append({"role": "user", "content": f"And the temperature in {city}?"})
        answer = server.openai.chat.completions.create(
            model="m", messages=messages, tools=tools, tool_choice="required", temperature=0
        )
        assert answer.usage.prompt_tokens_details.cached_tokens >= known - 32
        known, message = answer.usage.prompt_tokens, answer.choices[0].message
        results = (
            {"role": "tool", "tool_call_id": it.id, "content": "9"} for it in message.tool_calls
        )
        messages += [message, *results]


TEXT = {"type": "string", "minLength": 80, "maxLength": 80}
NOTE = {
    "type": "object",
    "properties": {"text": TEXT},
    "required": ["text"],
    "additionalProperties": False,
}
CALLED = {"tools": [tool("note", NOTE)], "tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def pair(random_model):
    source = template(HERMES_CALL, ending="<think>")
    with Cluster(random_model, "--replicas", 2, "--chat-template", source) as pair:
        yield pair


@pytest.mark.parametrize(
    ("inside", "fields"),
    [
        ("reasoning_content", CALLED),
        ("tool_calls", CALLED),
        ("content", {"structured_outputs": {"json": NOTE}}),
    ],
)
def test_a_stream_that_is_killed_ends_exactly_as_it_would_have(pair, inside, fields):
    asked = {
        "messages": [{"role": "user", "content": "Hi"}],
        "seed": 3,
        "thinking_token_budget": 60,
    }

    def listen(kill_at):
        texts, count = dict.fromkeys(["reasoning_content", "content", "tool_calls"], ""), 0
        with (
            pair.fault("slow-steps"),
            pair.stream("/v1/chat/completions", **asked, **fields) as response,
        ):
            for chunk in events(response):
                (choice,) = chunk["choices"]
                for name in texts.keys() & choice["delta"].keys():
                    new = choice["delta"][name]
                    texts[name] += new[0]["function"]["arguments"] if name == "tool_calls" else new
                    if name == inside and (count := count + 1) == kill_at:
                        pair.kill(response.headers["x-paceline-replica"])
        return texts, choice["finish_reason"]

    expected, before = listen(None), pair.metric("migrations_total")
    assert len(json.loads(expected[0]["tool_calls"] or expected[0]["content"])["text"]) == 80
    assert listen(12) == expected
    assert pair.metric("migrations_total") == before + 1
    pair.wait_until_ready()
