"""What a request lets its answer hold, and the grammar that holds it to that."""

from collections import Counter

from paceline.api.bodies.chat import ChatRequest
from paceline.api.bodies.generation import Generation
from paceline.api.hosting.served import ServedModel
from paceline.chat import grammar
from paceline.chat.markup import Markup, Thinking, ToolUse
from paceline.errors import RequestError
from paceline.protocol import ThinkingLimit

_ANY_OBJECT = {"type": "object"}


def content_rule(model: ServedModel, body: Generation) -> str | None:
    form, outputs = body.response_format, body.structured_outputs
    if form and outputs:
        raise RequestError(
            "give response_format or structured_outputs, not both", param="response_format"
        )
    if form and form.type != "text":
        return grammar.json_content(form.json_schema.schema_ if form.json_schema else _ANY_OBJECT)
    if not outputs:
        return None
    if outputs.regex is not None:
        return grammar.regex_content(outputs.regex)
    if outputs.choice:
        return grammar.choice_content(outputs.choice)
    if outputs.grammar:
        return model.grammars.to_lark(outputs.grammar)
    return grammar.json_content(_ANY_OBJECT if outputs.json_ is None else outputs.json_)


def chat_markup(model: ServedModel, body: ChatRequest, prompt: str, has_rule: bool) -> Markup:
    tools = _tool_use(model, body, has_rule)
    is_enforced = has_rule or bool(tools and tools.strict)
    begun = body.messages[-1].text if body.continue_final_message else ""
    if begun and (has_rule or (tools and tools.required)):
        message = "a message that has begun can't be continued under a schema or a required call"
        raise RequestError(message, param="messages")
    # A grammar leaves room for thinking only where it is expected. Else it is merely recognized.
    is_expected = model.template.knows_thinking and bool(
        body.variables.get("enable_thinking", True)
    )
    thinking = model.template.thinking(prompt, begun, may_open=is_expected or not is_enforced)
    return Markup(thinking, tools, is_enforced)


def write_grammar(model: ServedModel, markup: Markup, rule: str | None) -> str | None:
    if not markup.is_enforced:
        return None
    return grammar.Grammar(model.tokenizer.added_tokens, model.end_tokens).write(markup, rule)


def thinking_limit(
    model: ServedModel, thinking: Thinking | None, tokens: int | None
) -> ThinkingLimit | None:
    if not thinking or tokens is None:
        return None
    opener = "" if thinking.is_open else thinking.opener
    closing = tuple(model.tokenizer.encode(thinking.closer, False))
    return ThinkingLimit(tokens, opener.encode(), thinking.closer.encode(), closing)


def _tool_use(model: ServedModel, body: ChatRequest, has_rule: bool) -> ToolUse | None:
    choice, functions = body.tool_choice, {it.function.name: it.function for it in body.tools}
    if len(functions) < len(body.tools):
        ((name, _),) = Counter(it.function.name for it in body.tools).most_common(1)
        raise RequestError(f"two tools are named {name!r}", param="tools")
    if unknown := [name for name in choice.names or [] if name not in functions]:
        raise RequestError(
            f"tool_choice names {unknown[0]!r}, which is not in tools", param="tool_choice"
        )
    required = choice.mode == "required"
    if required and not functions:
        raise RequestError(
            "tool_choice requires a call, but there are no tools", param="tool_choice"
        )
    if not body.shown_tools:
        return None
    allowed = [functions[name] for name in choice.names or functions]
    # The model is shown every tool, so only a grammar can keep it to some of them.
    are_all_strict = required or bool(choice.names)
    return ToolUse(
        form=model.template.dialect.form,
        schemas={it.name: it.arguments_schema for it in allowed},
        required=required,
        parallel=body.parallel_tool_calls and not choice.once,
        strict=frozenset(it.name for it in allowed if it.strict or are_all_strict),
        instead_of_text=required or has_rule,
    )
