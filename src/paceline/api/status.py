"""The routes that describe the server."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from paceline.api.access import is_admin
from paceline.api.hosting.catalog import Catalog
from paceline.api.hosting.hosted import Hosted
from paceline.api.hosting.served import Served
from paceline.cluster.deployment import Deployment
from paceline.cluster.metrics import AllMetrics
from paceline.errors import RequestError

_TYPES = {"generate": "LLM", "embed": "embedding", "rerank": "rerank", "paint": "image"}

router = APIRouter()


@router.get("/live")
async def live() -> dict[str, str]:
    """200 while the gateway runs."""
    return {"status": "ok"}


@router.get("/health")
async def health(request: Request) -> dict[str, str]:
    """200 while the model that was given to `serve` can answer, or if there is none."""
    catalog: Catalog = request.app.state.catalog
    if catalog.first and not catalog.find(catalog.first.name).deployment.can_answer:
        raise RequestError("every replica is restarting; requests will wait", status=503)
    return {"status": "ok"}


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    """Those that can answer."""
    catalog: Catalog = request.app.state.catalog
    if catalog.first and not catalog.first.starting.done():
        catalog.find(catalog.first.name)  # scripts wait on this route, as they do for vLLM
    return {"object": "list", "data": [_describe(request, it) for it in catalog.listed()]}


@router.get("/v1/models/{name:path}/progress")
async def progress(name: str, request: Request) -> dict[str, Any]:
    catalog: Catalog = request.app.state.catalog
    if name not in catalog.models and name in catalog.failures and is_admin(request):
        raise RequestError(catalog.failures[name], code="launch_failed")
    return _standing(request, catalog.hosted(name))


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> dict[str, Any]:
    catalog: Catalog = request.app.state.catalog
    return _describe(request, catalog.find(name))


@router.get("/v1/model-instances")
async def model_by_query(model_uid: str, request: Request) -> dict[str, Any]:
    """As Xinference's client asks, for a name with a slash."""
    return await model(model_uid, request)


@router.get("/v1/cluster")
async def cluster(request: Request) -> dict[str, Any]:
    return {
        "replicas": [it for own in _deployments(request) for it in own.describe_replicas()],
        "models": [_standing(request, it) for it in request.app.state.catalog.models.values()],
    }


@router.get("/v1/cluster/auth")
async def auth(request: Request) -> dict[str, bool]:
    """Whether a key is needed."""
    return {"auth": request.app.state.access.has_keys}


@router.get("/v1/cluster/requests")
async def requests(request: Request) -> dict[str, Any]:
    """The latest, without their text: the caller's own or, for the admin, everyone's."""
    tenant = None if is_admin(request) else request.scope["tenant"]
    return {"requests": request.app.state.journal.recent(tenant), "admin": tenant is None}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    merged = AllMetrics([it.metrics for it in _deployments(request)])
    return Response(generate_latest(merged), media_type=CONTENT_TYPE_LATEST)


def _deployments(request: Request) -> list[Deployment]:
    return [it.deployment for it in request.app.state.catalog.models.values() if it.deployment]


def _standing(request: Request, hosted: Hosted) -> dict[str, Any]:
    served, total = hosted.served.get(hosted.name), hosted.total_bytes
    return {
        "id": hosted.name,
        "model_type": served and _TYPES[served.task],
        "state": hosted.state,
        # Pollers take 1 to mean that it is ready.
        "progress": min(0.99, hosted.done_bytes / total)
        if total
        else float(hosted.state == "ready"),
        "done_bytes": hosted.done_bytes,
        "total_bytes": total,
        "error": hosted.error if is_admin(request) else None,
    }


def _describe(request: Request, served: Served) -> dict[str, Any]:
    spec = request.app.state.catalog.hosted(served.deployment.name).spec
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "paceline",
        "max_model_len": served.context or None,
        "parent": spec.name if served.adapter else None,
        # As Anthropic has them.
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(served.created, UTC),
        "lifecycle": "active",
        # As Xinference has them.
        "model_name": spec.model if is_admin(request) else spec.name,  # it may be a path
        "model_type": _TYPES[served.task],
        "model_ability": served.abilities,
        "context_length": served.context or None,
        "quantization": spec.quantization or "none",
        "revision": spec.revision,
        "replica": len(served.deployment.replicas),
    }
