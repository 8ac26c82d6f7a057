"""Model versions in and out. Nothing here changes one, or which is served."""

from typing import Any

from fastapi import HTTPException, Response, UploadFile
from fastapi.responses import FileResponse

from vessel_tumor.admin.model_file import export_model, import_model
from vessel_tumor.server.auth.access import ADMIN, REVIEWER, Who, guarded_router, needs
from vessel_tumor.server.routes import Served

router = guarded_router()


@router.get("/model/info/{model}")
@needs(REVIEWER)
def card(service: Served, model: str, version: str = "served") -> dict[str, Any]:
    return service.workspace.versions.get(service.workspace.tasks.named(model), version).card.model_dump()


@router.get("/model/{model}")
@needs(ADMIN, did="downloaded weights")
def weights(service: Served, model: str, version: str = "served") -> FileResponse:
    found = service.workspace.versions.get(service.workspace.tasks.named(model), version)
    return FileResponse(found.weights, filename=f"{model}-{found.id}.safetensors")


@router.get("/model/file/{model}")
@needs(ADMIN, did="exported model")
def model_file(service: Served, who: Who, model: str, version: str = "served") -> Response:
    found = service.workspace.versions.get(service.workspace.tasks.named(model), version)
    who.detail = found.id
    with service.workspace.temporary_folder() as folder:
        export_model(found, folder / "model.zip")
        headers = {"Content-Disposition": f'attachment; filename="{model}-{found.id}.zip"'}
        return Response((folder / "model.zip").read_bytes(), headers=headers, media_type="application/zip")


@router.put("/model/{model}")
@needs(ADMIN, did="imported model")
def take_in(service: Served, who: Who, model: str, file: UploadFile) -> dict[str, Any]:
    version, is_new, notes = import_model(service.workspace, file.file, model)
    who.detail = version.id
    served = service.workspace.versions.served_id(service.workspace.tasks.named(model)) == version.id
    return {"version": version.id, "new": is_new, "served": served, "notes": notes}


@router.delete("/model/{model}")
@needs(ADMIN, did="changed weights")
async def refuse_deletion(model: str) -> None:
    raise HTTPException(403, "Model versions are immutable. Choose the served one with `vessel-tumor models`.")
