"""vLLM's routes for loading and unloading LoRA adapters."""

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from paceline.api.access import ADMIN_ONLY
from paceline.api.bodies.base import ANY, Body
from paceline.api.hosting.hosted import fetch_adapter
from paceline.api.hosting.spec import Name, anchored
from paceline.api.lookup import find_model
from paceline.errors import RequestError, StartupError

router = APIRouter(default_response_class=PlainTextResponse, dependencies=ADMIN_ONLY)


class LoadRequest(Body):
    lora_name: Name
    lora_path: Name
    load_inplace: bool = False
    model: str | None = None


class UnloadRequest(Body):
    harmless = {"lora_int_id": ANY, "lora_path": ANY}

    lora_name: str


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadRequest, request: Request) -> str:
    base, path = find_model(request, body.model).name, anchored(body.lora_path)
    try:
        adapter = await fetch_adapter(path)
        request.app.state.catalog.add_adapter(
            base, body.lora_name, adapter, path, body.load_inplace
        )
    except (StartupError, OSError) as error:
        raise RequestError(str(error), code="invalid_adapter") from error
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadRequest, request: Request) -> str:
    request.app.state.catalog.remove_adapter(body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."
