"""vLLM's routes for loading and unloading LoRA adapters. The guard asks them for the admin key."""

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from pydantic import Field

from paceline.api.catalog import Catalog, fetch_adapter
from paceline.api.jobs import find_model
from paceline.api.schemas import ANY, Body
from paceline.errors import RequestError, StartupError

router = APIRouter(default_response_class=PlainTextResponse)


class LoadRequest(Body):
    lora_name: str
    lora_path: str = Field(pattern=r"^[^\x00]+$", max_length=4096)
    load_inplace: bool = False


class UnloadRequest(Body):
    harmless = {"lora_int_id": ANY, "lora_path": ANY}

    lora_name: str


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadRequest, request: Request) -> str:
    catalog: Catalog = request.app.state.catalog
    base = find_model(request, None)
    try:
        adapter = await fetch_adapter(body.lora_path)
        catalog.add_adapter(base, body.lora_name, adapter, body.load_inplace)
    except (StartupError, OSError) as error:
        raise RequestError(str(error), code="invalid_adapter") from error
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadRequest, request: Request) -> str:
    request.app.state.catalog.remove_adapter(body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."
