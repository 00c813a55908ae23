"""The routes that launch, scale and stop models."""

import logging
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request

from paceline.api.access import ADMIN_ONLY
from paceline.api.bodies.base import JsonObject
from paceline.api.errors import translated
from paceline.api.hosting.catalog import Catalog, outcome
from paceline.api.hosting.spec import Counts, ModelSpec
from paceline.api.openapi import request_body
from paceline.api.xinference import launch_fields
from paceline.errors import RequestError, StartupError

log = logging.getLogger("paceline")
router = APIRouter(dependencies=ADMIN_ONLY)


@router.post("/v1/models", openapi_extra=request_body(ModelSpec, "application/json"))
async def launch(
    body: Annotated[JsonObject, Body()], request: Request, wait_ready: bool = True
) -> dict[str, Any]:
    """`model`, and any options of `paceline launch` with `_` for `-`. Or Xinference's body."""
    catalog: Catalog = request.app.state.catalog
    asks_for_code = ["trust_remote_code"] if body.pop("trust_remote_code", None) else []
    fields, warnings = (
        (body, []) if "model" in body or "model_name" not in body else launch_fields(body)
    )
    spec = translated(ModelSpec, fields)
    if (risky := asks_for_code + spec.code_arguments) and not catalog.premises.trust_remote_code:
        message = (
            f"{risky[0]} could run code, which only the server's own --trust-remote-code allows"
        )
        raise RequestError(message, status=403, param=risky[0])
    hosted = catalog.launch(spec)
    for warning in warnings:
        log.warning("%s: %s", hosted.name, warning)
    if wait_ready:
        await outcome(hosted.starting)
        if hosted.error:
            raise RequestError(hosted.error, code="launch_failed")
    return {
        "id": hosted.name,
        "model_uid": hosted.name,
        "state": hosted.state,
        "warnings": warnings,
    }


@router.post("/v1/models/{name:path}/scale")
async def scale(name: str, body: Counts, request: Request) -> dict[str, Any]:
    """It answers once the new replicas serve and the old ones have gone."""
    catalog: Catalog = request.app.state.catalog
    if not body.replicas and not body.prefill:
        raise RequestError("give --replicas, or --prefill and --decode")
    try:
        await catalog.scale(name, body)
    except StartupError as error:
        log.warning("%s was not scaled: %s", name, error)
        raise RequestError(
            f"a new replica could not start: {error}", code="scale_failed"
        ) from error
    return {"id": name, "replicas": catalog.find(name).deployment.describe_replicas()}


@router.post("/v1/models/{name:path}/cancel")
async def cancel(name: str, request: Request) -> dict[str, Any]:
    """Stop a model, but only if it is still starting."""
    if request.app.state.catalog.hosted(name).starting.done():
        raise RequestError(f"{name} is no longer starting", status=409)
    return await stop(name, request)


@router.delete("/v1/models/{name:path}")
async def stop(name: str, request: Request) -> dict[str, Any]:
    try:
        await request.app.state.catalog.stop(name)
    except StartupError as error:
        raise RequestError(str(error), status=500) from error
    return {"id": name, "object": "model", "deleted": True}


@router.post("/v1/model-instances/cancel")
async def cancel_by_query(model_uid: str, request: Request) -> dict[str, Any]:
    """As Xinference's client asks, for a name with a slash."""
    return await cancel(model_uid, request)


@router.delete("/v1/model-instances")
async def stop_by_query(model_uid: str, request: Request) -> dict[str, Any]:
    """As Xinference's client asks, for a name with a slash."""
    return await stop(model_uid, request)
