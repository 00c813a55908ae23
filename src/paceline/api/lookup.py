"""Finds the model that a request names, and refuses one of another kind."""

from fastapi import Request

from paceline.api.bodies.generation import (
    Generation,
)
from paceline.api.hosting.served import Served, ServedModel
from paceline.api.hosting.served_pipeline import ServedPipeline
from paceline.errors import RequestError

_ROUTES = {
    "generate": "chat and completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "paint": "/v1/images",
}


def find_model(request: Request, name: str | None, task: str | None = None) -> ServedModel:
    model = request.app.state.catalog.find(name, task)
    if not isinstance(model, ServedModel) or (task and model.task != task):
        raise _other_kind(model)
    return model


def find_pipeline(request: Request, name: str | None) -> ServedPipeline:
    if not isinstance(model := request.app.state.catalog.find(name, "paint"), ServedPipeline):
        raise _other_kind(model)
    return model


def find_generator(request: Request, body: Generation) -> ServedModel:
    model = find_model(request, body.model, "generate")
    if not body.lora_name:
        return model
    adapted = find_model(request, body.lora_name)
    if not adapted.adapter or adapted.deployment is not model.deployment:
        raise RequestError(f"{adapted.name} is no adapter of {model.name}", param="lora_name")
    return adapted


def _other_kind(model: Served) -> RequestError:
    return RequestError(f"{model.name} is a model for {_ROUTES[model.task]}", param="model")
