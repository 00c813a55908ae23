"""The routes that turn text into tokens and tokens into text."""

from fastapi import APIRouter, Request, Response

from paceline.api.formats import ChatFormat, CompletionFormat
from paceline.api.job import Job, Prompt
from paceline.api.lanes import off_loop
from paceline.api.reply import Reply, json_response
from paceline.api.schemas import (
    MAX_ECHOED_LOGPROBS,
    MAX_PROMPT_TOKENS,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Generation,
    TokenizeRequest,
)
from paceline.api.served import ServedModel
from paceline.chat.answer import TextOptions
from paceline.errors import RequestError

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    model = _model(request, body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")

    def prepare() -> list[Prompt]:
        text = model.render(body.messages, body)
        tokens = model.prompt_tokens(text, body.add_special_tokens, "messages")
        logprobs = body.top_logprobs if body.logprobs else None
        sampling = model.sampling(body, len(tokens), logprobs=logprobs)
        return [Prompt(model.chain(tokens, request.scope["tenant"], body.cache_salt), sampling)]

    prompts = await off_loop(request, model.deployment.quota, body.n, prepare)
    job = _job(request, model, body, prompts, starts_text=not body.continue_final_message)
    return Reply(job, ChatFormat(model, job, body, body.logprobs), body.stream)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request) -> Response:
    model, echoed = _model(request, body.model), body.logprobs if body.echo else None

    def prepare(prompt: str | list[int]) -> Prompt:
        tokens = model.prompt_tokens(prompt, body.add_special_tokens, "prompt")
        sampling = model.sampling(body, len(tokens), logprobs=body.logprobs, prompt_logprobs=echoed)
        chain = model.chain(tokens, request.scope["tenant"], body.cache_salt)
        if not body.echo:
            return Prompt(chain, sampling)
        text = prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt)
        return Prompt(chain, sampling, text)

    choices, quota = body.n * len(body.prompt), model.deployment.quota
    prompts = await off_loop(request, quota, choices, lambda: list(map(prepare, body.prompt)))
    if echoed is not None:
        count = sum(len(prompt.chain.tokens) for prompt in prompts) * body.n * (1 + echoed)
        if count > MAX_ECHOED_LOGPROBS:
            message = f"echo would give {count} logprobs; the limit is {MAX_ECHOED_LOGPROBS}"
            raise RequestError(message, param="logprobs")
    job = _job(request, model, body, prompts, starts_text=False)
    return Reply(job, CompletionFormat(model, job, body, body.logprobs is not None), body.stream)


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, request: Request) -> Response:
    model = _model(request, body.model)

    def answer() -> Response:
        if body.messages and body.prompt is None:
            text = model.render(body.messages, body)
            tokens = model.encode(text, body.add_special_tokens or False, "messages")
        elif body.prompt is not None and not body.messages:
            tokens = model.encode(body.prompt, body.add_special_tokens is not False, "prompt")
        else:
            raise RequestError("give either prompt or messages")
        pieces = list(map(model.tokenizer.piece, tokens)) if body.return_token_strs else None
        fields = {"count": len(tokens), "max_model_len": model.context, "tokens": tokens.tolist()}
        return json_response(fields | {"token_strs": pieces})

    return await off_loop(request, model.deployment.quota, 1, answer)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, request: Request) -> Response:
    model = _model(request, body.model)

    def answer() -> Response:
        tokenizer = model.tokenizer
        tokenizer.check_tokens(body.tokens, max(model.vocabulary, tokenizer.size), "tokens")
        return json_response({"prompt": tokenizer.decode(body.tokens)})

    return await off_loop(request, model.deployment.quota, 1, answer)


def _model(request: Request, name: str | None) -> ServedModel:
    return request.app.state.catalog.find(name)


def _job(
    request: Request, model: ServedModel, body: Generation, prompts: list[Prompt], starts_text: bool
) -> Job:
    if (total := body.n * sum(len(prompt.chain.tokens) for prompt in prompts)) > MAX_PROMPT_TOKENS:
        message = f"the choices have {total} prompt tokens in all; the limit is {MAX_PROMPT_TOKENS}"
        raise RequestError(message, param="n")
    text = TextOptions(
        body.stop,
        body.include_stop_str_in_output,
        body.skip_special_tokens,
        body.min_tokens,
        starts_text,
    )
    return Job(model, prompts, body.n, text, request.scope["tenant"])
