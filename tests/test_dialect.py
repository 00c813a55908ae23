"""What is learnt from a template, and what is written where it falls short."""

import json

import pytest
import tiny
from toolkit import HERMES_CALL, TOOLS, template

from paceline.api.bodies.chat import ChatMessage, Tool
from paceline.chat.template import ChatTemplate
from paceline.chat.tokenizer import Tokenizer
from paceline.chat.tool_formats import FORMATS, Call

ARGUMENTS = "{{ c.arguments | tojson }}"
ONE_ONLY = "{% if loop.index > 1 %}{{ raise_exception('one call') }}{% endif %}"
SHORT_ID = "{% if t.id | length != 9 %}{{ raise_exception('a long id') }}{% endif %}"
BEGIN = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>"


def pairs(spelling):
    return "{% for k, v in c.arguments.items() %}" + spelling + "{% endfor %}"


TEMPLATES = {
    "hermes": template(HERMES_CALL),
    "smollm2": tiny.TEMPLATE,
    "qwen3-coder": template(
        "<tool_call>\n<function={{ c.name }}>\n"
        + pairs("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>"
    ),
    "glm-4.5": template(
        "<tool_call>{{ c.name }}\n"
        + pairs("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v }}</arg_value>\n")
    ),
    "glm-4.7": template(
        "<tool_call>{{ c.name }}"
        + pairs("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
    ),
    # These two join the arguments as text, which fails, and list no tools.
    "deepseek-v3": template(BEGIN + "{{ 'function<｜tool▁sep｜>\n```json' + c.arguments }}", ""),
    "deepseek-v3.1": template(BEGIN + "{{ c.name + '<｜tool▁sep｜>' + c.arguments }}", ""),
    "mistral": template(SHORT_ID + '[TOOL_CALLS] [{{ (c | tojson)[:-1] }}, "id": "{{ t.id }}"}]'),
    "mistral-small-3.2": template(
        SHORT_ID + "[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ t.id }}[ARGS]" + ARGUMENTS
    ),
    "ministral-3": template("[TOOL_CALLS]{{ c.name }}[ARGS]" + ARGUMENTS),
    "llama-3": template(ONE_ONLY + '{"name": "{{ c.name }}", "parameters": ' + ARGUMENTS + "}"),
    "glm-4": "{{ tools }}{% for m in messages if m.role != 'tool' %}"
    "<|{{ m.role }}|>{{ m.metadata }}\n{{ m.content }}{% endfor %}",
}
ASKED = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    tiny.save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return lambda source: ChatTemplate(Tokenizer(folder), folder, source)


def render(loaded, *messages, tools=TOOLS):
    chat = [ChatMessage.model_validate(it).for_template() for it in messages]
    return loaded.render(chat, [Tool.model_validate(it).for_template() for it in tools], {})


def called(*arguments, content=None):
    calls = [
        {"id": f"call_{number}" * 4, "function": {"name": "get_weather", "arguments": it}}
        for number, it in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(content, number=0):
    return {"role": "tool", "tool_call_id": f"call_{number}" * 4, "content": content}


@pytest.mark.parametrize("name", FORMATS)
def test_the_format_follows_the_template_and_nothing_vanishes(load, name):
    loaded = load(TEMPLATES[name])
    assert loaded.dialect.form is FORMATS[name]
    history = called('{"city": "Oslo"}', '{"city": "Rome"}'), result("fog"), result("sun", 1)
    first, prompt = render(loaded, ASKED), render(loaded, ASKED, *history)
    assert prompt.startswith(first.removesuffix("[assistant]"))
    for text in ("Does get_weather", "Oslo", "Rome", "fog", "sun"):
        assert prompt.count(text) == 1
    assert "None" not in prompt


def test_a_plain_prompt_has_past_calls_as_a_grammar_would_have_written_them(load):
    prompt = render(
        load(tiny.TEMPLATE), {"role": "system", "content": "Be brief."}, ASKED, called("{}")
    )
    assert prompt.count("[system]") == 1
    assert "[system]Be brief.\n\n" in prompt
    assert f"[assistant]{FORMATS['smollm2'].write([Call('', 'get_weather', {})])}\n" in prompt


def test_a_template_with_no_system_role_still_gets_the_tools(load):
    source = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert "Does get_weather" in render(load(source), ASKED)


def test_a_template_named_for_tools_is_used_with_them(tmp_path):
    sources = {"default": tiny.TEMPLATE, "tool_use": TEMPLATES["hermes"]}
    tiny.save_tokenizer(tmp_path, template=sources)
    loaded = ChatTemplate(Tokenizer(tmp_path), tmp_path, None)
    assert loaded.dialect.form is FORMATS["hermes"]
    assert render(loaded, ASKED).startswith('[{"type": "function"')
    assert "fog" in render(loaded, ASKED, called("{}"), result("fog"), tools=[])


@pytest.mark.parametrize("name", ["hermes", "smollm2"])
def test_null_content_and_a_list_of_parts_give_the_same_prompt_as_strings(load, name):
    loaded = load(TEMPLATES[name])
    parts = render(loaded, ASKED, called("{}"), result([{"type": "text", "text": "7"}]))
    assert parts == render(loaded, ASKED, called("{}", content=""), result("7"))


@pytest.mark.parametrize(
    ("given", "shown"),
    [('{"sku":4}', {"sku": 4}), ("", {}), ("{", {"arguments": "{"}), ("[1]", {"arguments": "[1]"})],
)
def test_a_template_gets_past_arguments_as_an_object(load, given, shown):
    prompt = render(load(TEMPLATES["hermes"]), ASKED, called(given))
    assert f'"arguments": {json.dumps(shown)}}}\n</tool_call>' in prompt


def test_every_system_message_reaches_a_template_that_keeps_only_one(load):
    source = "{{ (messages | selectattr('role', '==', 'system') | list or [{}])[-1].content }}"
    orders = [{"role": role, "content": f"By {role}."} for role in ("system", "developer")]
    prompt = render(load(source + "{{ messages[-1].content }}"), *orders, ASKED)
    assert all(it in prompt for it in ("By system.", "By developer.", "Does get_weather"))


@pytest.mark.parametrize("name", ["hermes", "smollm2"])
def test_a_user_may_speak_after_a_result_where_roles_must_alternate(load, name):
    strict = (
        "{% for m in messages %}{% if m.role == 'user' and not loop.first"
        " and loop.previtem.role in ('user', 'tool') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
    )
    history = ASKED, called("{}"), result("fog"), {"role": "user", "content": "And Rome?"}
    assert "And Rome?" in render(load(strict + TEMPLATES[name]), *history)
