"""The routes that turn text into tokens and tokens into text."""

import asyncio
from array import array
from typing import Any

from fastapi import APIRouter, Request, Response

from paceline.api.formats import ChatFormat, CompletionFormat
from paceline.api.job import Job, Prompt
from paceline.api.reply import Reply
from paceline.api.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Generation,
    TokenizeRequest,
)
from paceline.api.served import ServedModel
from paceline.chat.answer import TextOptions
from paceline.cluster.record import TokenChain
from paceline.errors import RequestError
from paceline.kv.keys import chain_root

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    model = _admit(request, body, body.n)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")

    def prepare() -> list[Prompt]:
        text = model.render(body.messages, body)
        tokens = model.prompt_tokens(text, body.add_special_tokens, "messages")
        logprobs = body.top_logprobs if body.logprobs else None
        return [
            Prompt(
                _chain(request, model, body, tokens),
                model.sampling(body, len(tokens), logprobs=logprobs),
            )
        ]

    prompts = await asyncio.to_thread(prepare)
    job = _job(request, model, body, prompts, starts_text=not body.continue_final_message)
    return Reply(job, ChatFormat(model, job, body, body.logprobs), body.stream)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request) -> Response:
    model = _admit(request, body, body.n * len(body.prompt))
    logprobs = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}

    def prepare(prompt: str | list[int]) -> Prompt:
        tokens = model.prompt_tokens(prompt, body.add_special_tokens, "prompt")
        sampling = model.sampling(body, len(tokens), **logprobs)
        chain = _chain(request, model, body, tokens)
        if not body.echo:
            return Prompt(chain, sampling)
        text = prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt)
        return Prompt(chain, sampling, text)

    prompts = await asyncio.to_thread(lambda: [prepare(prompt) for prompt in body.prompt])
    job = _job(request, model, body, prompts, starts_text=False)
    return Reply(job, CompletionFormat(model, job, body, body.logprobs is not None), body.stream)


@router.post("/tokenize")
def tokenize(body: TokenizeRequest, request: Request) -> dict[str, Any]:
    model: ServedModel = request.app.state.catalog.find(body.model)
    if body.messages and body.prompt is None:
        text = model.render(body.messages, body)
        tokens = model.encode(text, body.add_special_tokens or False, "messages")
    elif body.prompt is not None and not body.messages:
        tokens = model.encode(body.prompt, body.add_special_tokens is not False, "prompt")
    else:
        raise RequestError("give either prompt or messages")
    return {
        "count": len(tokens),
        "max_model_len": model.context,
        "tokens": tokens.tolist(),
        "token_strs": list(map(model.tokenizer.piece, tokens)) if body.return_token_strs else None,
    }


@router.post("/detokenize")
def detokenize(body: DetokenizeRequest, request: Request) -> dict[str, str]:
    model: ServedModel = request.app.state.catalog.find(body.model)
    model.tokenizer.check_tokens(body.tokens, max(model.vocabulary, model.tokenizer.size), "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens)}


def _admit(request: Request, body: Generation, choices: int) -> ServedModel:
    """Refuse what the queue has no room for before spending time on its text."""
    model: ServedModel = request.app.state.catalog.find(body.model)
    model.deployment.quota.check(request.scope["tenant"], choices)
    return model


def _chain(
    request: Request, model: ServedModel, body: Generation, tokens: "array[int]"
) -> TokenChain:
    fingerprint = model.deployment.facts.fingerprint
    return TokenChain(chain_root(fingerprint, request.scope["tenant"], body.cache_salt), tokens)


def _job(
    request: Request, model: ServedModel, body: Generation, prompts: list[Prompt], starts_text: bool
) -> Job:
    text = TextOptions(
        body.stop,
        body.include_stop_str_in_output,
        body.skip_special_tokens,
        body.min_tokens,
        starts_text,
    )
    return Job(model, prompts, body.n, text, request.scope["tenant"])
