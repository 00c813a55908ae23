"""The routes that describe the server."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from paceline.api.served import Served
from paceline.errors import RequestError

router = APIRouter()


@router.get("/live")
async def live() -> dict[str, str]:
    """200 while the gateway runs."""
    return {"status": "ok"}


@router.get("/health")
async def health(request: Request) -> dict[str, str]:
    """200 while the model can answer."""
    if not request.app.state.catalog.find(None).deployment.can_answer:
        raise RequestError("every replica is restarting; requests will wait", status=503)
    return {"status": "ok"}


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": list(map(_describe, request.app.state.catalog.listed()))}


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> dict[str, Any]:
    return _describe(request.app.state.catalog.find(name))


@router.get("/v1/cluster")
async def cluster(request: Request) -> dict[str, Any]:
    return {"replicas": request.app.state.catalog.deployment.describe_replicas()}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    registry = request.app.state.catalog.deployment.metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def _describe(served: Served) -> dict[str, Any]:
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "paceline",
        "max_model_len": served.context or None,
        "parent": served.deployment.name if served.adapter else None,
    }
