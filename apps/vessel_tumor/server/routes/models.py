"""Reading model versions. Nothing here changes one."""

from typing import Any

from fastapi import HTTPException
from fastapi.responses import FileResponse

from vessel_tumor.server.access import ADMIN, REVIEWER, guarded_router, needs
from vessel_tumor.server.routes import Served
from vessel_tumor.tasks import task_named

router = guarded_router()


@router.get("/model/info/{model}")
@needs(REVIEWER)
def card(service: Served, model: str, version: str = "served") -> dict[str, Any]:
    return service.workspace.versions.get(task_named(model), version).card.model_dump()


@router.get("/model/{model}")
@needs(ADMIN, did="downloaded weights")
def weights(service: Served, model: str, version: str = "served") -> FileResponse:
    found = service.workspace.versions.get(task_named(model), version)
    return FileResponse(found.weights, filename=f"{model}-{found.id}.safetensors")


@router.put("/model/{model}")
@router.delete("/model/{model}")
@needs(ADMIN, did="changed weights")
async def refuse_change(model: str) -> None:
    reason = "Model versions are immutable, and a checkpoint from elsewhere is never opened: it could run code."
    raise HTTPException(403, f"{reason} Train a version, or choose one with `vessel-tumor models`.")
