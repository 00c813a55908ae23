"""The routes of embedding and reranking models."""

import asyncio
import base64
import secrets
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from paceline.api.bodies.base import Body, with_kwargs
from paceline.api.bodies.generation import Prompt, as_prompts
from paceline.api.hosting.served import ServedModel
from paceline.api.lanes import off_loop
from paceline.api.lookup import find_model
from paceline.api.reply import json_response
from paceline.api.vectors.job import VectorJob
from paceline.api.vectors.text_reader import Text, TextReader, VectorRequest
from paceline.chat.tool_formats import Json
from paceline.errors import RequestError

MAX_INPUTS = 2048
_QUICK_NUMBERS = 1 << 14  # more take a while to spell, and would hold up other requests

router = APIRouter()


class EmbeddingRequest(VectorRequest):
    input: Annotated[
        list[Prompt],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(as_prompts, json_schema_input_type=Prompt | list[Prompt]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)


class Document(Body):
    text: str


class RerankRequest(VectorRequest):
    query: str
    documents: list[
        Annotated[
            Document,
            BeforeValidator(
                lambda it: {"text": it} if isinstance(it, str) else it,
                json_schema_input_type=str | Document,
            ),
        ]
    ] = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True
    return_len: bool = False

    @classmethod
    def respelled(cls, body: Json) -> Json:
        return with_kwargs(body)


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingRequest, request: Request) -> Response:
    model = find_model(request, body.model, "embed")
    if body.dimensions and body.dimensions > (size := model.deployment.facts.vector_size):
        raise RequestError(f"the model's vectors have {size} dimensions", param="dimensions")

    def prepare() -> list[Text]:
        return list(
            map(TextReader(model, body, request.scope["tenant"], "input").single, body.input)
        )

    def answer(vectors: np.ndarray, usage: Json) -> object:
        if body.dimensions and body.dimensions < vectors.shape[1]:
            vectors = vectors[:, : body.dimensions]
            if model.pooling and model.pooling.normalizes:
                vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        is_text = body.encoding_format == "base64"
        spelled = (
            base64.b64encode(it.tobytes()).decode() if is_text else it.tolist() for it in vectors
        )
        data = [
            {"object": "embedding", "index": index, "embedding": it}
            for index, it in enumerate(spelled)
        ]
        return {"object": "list", "model": model.name, "data": data, "usage": usage}

    return await _run(request, model, prepare, answer)


@router.post("/v1/rerank")
@router.post("/v2/rerank")
@router.post("/rerank")
async def rerank(body: RerankRequest, request: Request) -> Response:
    model = find_model(request, body.model, "rerank")

    def prepare() -> list[Text]:
        reader = TextReader(model, body, request.scope["tenant"], "documents")
        return reader.pairs(body.query, [it.text for it in body.documents])

    def answer(vectors: np.ndarray, usage: Json) -> object:
        scores = vectors[:, 0].tolist()
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": body.documents[index].text}} if body.return_documents else {})
            for index in best
        ]
        head = {"id": f"rerank-{secrets.token_hex(12)}", "model": model.name}
        meta = {"tokens": {"input_tokens": usage["prompt_tokens"], "output_tokens": 0}}
        return (
            head
            | {"results": results, "usage": usage}
            | ({"meta": meta} if body.return_len else {})
        )

    return await _run(request, model, prepare, answer)


async def _run(
    request: Request,
    model: ServedModel,
    prepare: Callable[[], list[Text]],
    answer: Callable[[np.ndarray, Json], object],
) -> Response:
    texts = await off_loop(request, model.deployment.quota, 1, prepare)
    job = VectorJob(model, texts, request.scope["tenant"])
    vectors = np.frombuffer(b"".join(await job.run(request)), np.float32).reshape(len(texts), -1)

    def spell() -> Response:
        tokens = sum(len(chain.tokens) for chain, _ in texts)
        return json_response(answer(vectors, {"prompt_tokens": tokens, "total_tokens": tokens}))

    response = await asyncio.to_thread(spell) if vectors.size > _QUICK_NUMBERS else spell()
    response.headers["x-paceline-replica"] = job.records[0].replica or ""
    return response
