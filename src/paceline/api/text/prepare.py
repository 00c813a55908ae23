"""Turns a request into a job that is ready to start."""

from array import array
from functools import partial

from fastapi import Request

from paceline.api.bodies.chat import ChatMessage, ChatRequest, TemplateOptions
from paceline.api.bodies.generation import (
    MAX_ECHOED_LOGPROBS,
    MAX_PROMPT_TOKENS,
    CompletionRequest,
    Generation,
)
from paceline.api.hosting.served import ServedModel
from paceline.api.lanes import off_loop
from paceline.api.lookup import find_generator
from paceline.api.text.image_files import image_files
from paceline.api.text.job import Job, Prompt
from paceline.api.text.rules import chat_markup, content_rule, thinking_limit, write_grammar
from paceline.chat.answer import TextOptions
from paceline.chat.markup import Markup
from paceline.cluster.record import TokenChain
from paceline.errors import RequestError

_MAX_GRAMMAR_COPIES_BYTES = 64 << 20  # each choice's replica is sent the grammar
_MAX_IMAGE_COPIES_BYTES = 256 << 20


async def chat_job(request: Request, body: ChatRequest, clamp: bool = False) -> Job:
    """With `clamp`, `max_tokens` is lowered to what the context has room for."""
    model = find_generator(request, body)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
    files = await image_files(request, model, body.messages)
    if body.n * sum(len(file.content) for file in files) > _MAX_IMAGE_COPIES_BYTES:
        limit = f"{_MAX_IMAGE_COPIES_BYTES >> 20} MiB"
        raise RequestError(f"the images' size times the choices is over {limit}", param="n")

    def prepare() -> tuple[list[Prompt], Markup]:
        text, rule = model.render(body.messages, body), content_rule(model, body)
        root = model.root(request.scope["tenant"], body.cache_salt)
        chain = model.chat_chain(text, files, root, body.add_special_tokens)
        markup = chat_markup(model, body, text, rule is not None)
        sampling = model.sampling(
            body,
            len(chain.tokens),
            clamp,
            logprobs=body.top_logprobs if body.logprobs else None,
            grammar=write_grammar(model, markup, rule),
            thinking_limit=thinking_limit(model, markup.thinking, body.thinking_token_budget),
        )
        return [Prompt(chain, sampling)], markup

    lane = "image" if files else _lane(body)
    prompts, markup = await off_loop(request, model.deployment.quota, body.n, prepare, lane)
    return await _job(request, model, body, prompts, markup, not body.continue_final_message)


async def chat_tokens(
    request: Request,
    model: ServedModel,
    messages: list[ChatMessage],
    options: TemplateOptions,
    add_special_tokens: bool,
) -> array[int]:
    files, root = await image_files(request, model, messages), model.root(request.scope["tenant"])

    def encode() -> array[int]:
        return model.unlimited_tokens(
            model.render(messages, options), files, root, add_special_tokens
        )

    return await off_loop(request, model.deployment.quota, 1, encode, "image" if files else None)


async def completion_job(request: Request, body: CompletionRequest) -> Job:
    model, echoed = (
        find_generator(request, body),
        body.logprobs if body.echo else None,
    )

    def prepare_one(prompt: str | list[int], grammar: str | None) -> Prompt:
        tokens = model.prompt_tokens(prompt, body.add_special_tokens, "prompt")
        sampling = model.sampling(
            body, len(tokens), logprobs=body.logprobs, prompt_logprobs=echoed, grammar=grammar
        )
        chain = TokenChain(model.root(request.scope["tenant"], body.cache_salt), tokens)
        if not body.echo:
            return Prompt(chain, sampling)
        text = prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt)
        return Prompt(chain, sampling, text)

    def prepare() -> tuple[list[Prompt], Markup]:
        rule = content_rule(model, body)
        grammar = write_grammar(model, markup := Markup(is_enforced=rule is not None), rule)
        return [prepare_one(prompt, grammar) for prompt in body.prompt], markup

    choices = body.n * len(body.prompt)
    prompts, markup = await off_loop(request, model.deployment.quota, choices, prepare, _lane(body))
    if echoed is not None:
        count = sum(len(prompt.chain.tokens) for prompt in prompts) * body.n * (1 + echoed)
        if count > MAX_ECHOED_LOGPROBS:
            message = f"echo would give {count} logprobs; the limit is {MAX_ECHOED_LOGPROBS}"
            raise RequestError(message, param="logprobs")
    return await _job(request, model, body, prompts, markup, starts_text=False)


def _lane(body: Generation) -> str | None:
    return "grammar" if body.structured_outputs and body.structured_outputs.grammar else None


async def _job(
    request: Request,
    model: ServedModel,
    body: Generation,
    prompts: list[Prompt],
    markup: Markup,
    starts_text: bool,
) -> Job:
    tenant, grammar = request.scope["tenant"], prompts[0].sampling.grammar
    text = TextOptions(
        stops=body.stop,
        keep_stop=body.include_stop_str_in_output,
        skip_special=body.skip_special_tokens,
        min_tokens=body.min_tokens,
        starts_text=starts_text and not grammar,  # a grammar's first space is meant
        end_tokens=model.end_tokens,
        markup=markup,
    )
    if (total := body.n * sum(len(prompt.chain.tokens) for prompt in prompts)) > MAX_PROMPT_TOKENS:
        message = f"the choices have {total} prompt tokens in all; the limit is {MAX_PROMPT_TOKENS}"
        raise RequestError(message, param="n")
    if grammar and len(grammar) * body.n * len(prompts) > _MAX_GRAMMAR_COPIES_BYTES:
        limit = f"{_MAX_GRAMMAR_COPIES_BYTES >> 20} MiB"
        raise RequestError(f"the grammar's size times the choices is over {limit}", param="n")
    if grammar and not model.grammars.has_passed(grammar, tenant):
        fields = "response_format", "structured_outputs"
        param = next((it for it in fields if getattr(body, it)), "tools")
        check = partial(model.grammars.check, grammar, tenant, param)
        await off_loop(request, model.deployment.quota, 1, check, lane="grammar")
    return Job(model, prompts, body.n, text, tenant)
