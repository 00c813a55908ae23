"""The routes that turn text into tokens and tokens into text."""

from array import array

from fastapi import APIRouter, Request, Response

from paceline.api.bodies.chat import ChatRequest, TokenizeRequest
from paceline.api.bodies.generation import CompletionRequest, DetokenizeRequest
from paceline.api.lanes import off_loop
from paceline.api.lookup import find_model
from paceline.api.openapi import MAY_STREAM
from paceline.api.reply import Reply, json_response
from paceline.api.text.openai_format import ChatFormat, CompletionFormat
from paceline.api.text.prepare import chat_job, chat_tokens, completion_job
from paceline.errors import RequestError

router = APIRouter()


@router.post("/v1/chat/completions", responses=MAY_STREAM)
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    job = await chat_job(request, body)
    return Reply(job, ChatFormat(job, body, body.logprobs), body.stream)


@router.post("/v1/completions", responses=MAY_STREAM)
async def completions(body: CompletionRequest, request: Request) -> Response:
    job = await completion_job(request, body)
    return Reply(job, CompletionFormat(job, body, body.logprobs is not None), body.stream)


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, request: Request) -> Response:
    model = find_model(request, body.model)
    if bool(body.messages) == (body.prompt is not None):
        raise RequestError("give either prompt or messages")
    adds = body.add_special_tokens
    chat = body.messages and await chat_tokens(request, model, body.messages, body, bool(adds))

    def answer() -> Response:
        tokens = chat or array("i")
        if body.prompt is not None:
            tokens = model.encode(body.prompt, adds is not False, "prompt")
        pieces = list(map(model.tokenizer.piece, tokens)) if body.return_token_strs else None
        fields = {"count": len(tokens), "max_model_len": model.context, "tokens": tokens.tolist()}
        return json_response(fields | {"token_strs": pieces})

    return await off_loop(request, model.deployment.quota, 1, answer)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, request: Request) -> Response:
    model = find_model(request, body.model)

    def answer() -> Response:
        tokenizer = model.tokenizer
        tokenizer.check_tokens(body.tokens, max(model.vocabulary, tokenizer.size), "tokens")
        return json_response({"prompt": tokenizer.decode(body.tokens)})

    return await off_loop(request, model.deployment.quota, 1, answer)
