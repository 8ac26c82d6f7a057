"""Promoting and rolling back from the web page's team view."""

import torch

from vessel_tumor.errors import Conflict
from vessel_tumor.inference.segment import model_of
from vessel_tumor.server.auth.access import ADMIN, Who, guarded_router, needs
from vessel_tumor.server.routes import Served

router = guarded_router(prefix="/app")


@router.post("/models/{model}/promote")
@needs(ADMIN, did="promoted")
def promote(service: Served, who: Who, model: str, version: str, served: str = "") -> dict[str, str]:
    """`served` is the version that the caller takes to be served now."""
    versions, task = service.workspace.versions, service.workspace.tasks.named(model)
    chosen, rival = versions.get(task, version), versions.get(task, served) if served else None
    who.detail = chosen.id
    # Refuses weights that are damaged.
    model_of(chosen, torch.device("cpu"))
    if chosen == rival or not versions.promote(task, chosen, rival):
        raise Conflict(f"The served {task.name} version is {versions.served_id(task)} by now, so nothing was changed.")
    return {"served": chosen.id}


@router.post("/models/{model}/roll-back")
@needs(ADMIN, did="rolled back")
def roll_back(service: Served, who: Who, model: str, version: str, served: str) -> dict[str, str]:
    """From `served` to `version`, so that the same request twice rolls back once."""
    who.detail = service.workspace.versions.roll_back(service.workspace.tasks.named(model), (served, version)).id
    return {"served": who.detail}
