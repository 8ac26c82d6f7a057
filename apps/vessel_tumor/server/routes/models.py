"""Reading model versions. Nothing here changes one."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse

from vessel_tumor.server.routes import Served
from vessel_tumor.tasks import task_named

router = APIRouter()


@router.get("/model/info/{model}")
def card(service: Served, model: str, version: str = "served") -> dict[str, Any]:
    return service.workspace.versions.get(task_named(model), version).card.model_dump()


@router.get("/model/{model}")
def weights(service: Served, model: str, version: str = "served") -> FileResponse:
    found = service.workspace.versions.get(task_named(model), version)
    return FileResponse(found.weights, filename=f"{model}-{found.id}.safetensors")


@router.put("/model/{model}")
@router.delete("/model/{model}")
async def refuse_change(model: str, request: Request) -> None:
    # Read to the end unseen, or the sender gets a broken connection in place of the reason.
    async for _ in request.stream():
        pass
    reason = "Model versions are immutable, and a checkpoint from elsewhere is never opened: it could run code."
    raise HTTPException(403, f"{reason} Train a version, or choose one with `vessel-tumor models`.")
