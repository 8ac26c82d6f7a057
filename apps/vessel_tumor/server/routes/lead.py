"""Promoting and rolling back from the web page's team view."""

from vessel_tumor.server.auth.access import ADMIN, Who, guarded_router, needs
from vessel_tumor.server.routes import Served
from vessel_tumor.store.models.versions import STARTER
from vessel_tumor.training import serving

router = guarded_router(prefix="/app")


@router.post("/models/{model}/promote")
@needs(ADMIN, did="promoted")
def promote(service: Served, who: Who, model: str, version: str, served: str = "") -> dict[str, str]:
    """Serve a version in place of `served`, which the caller takes to be served now."""
    versions, task = service.workspace.versions, service.workspace.tasks.named(model)
    who.detail = versions.get(task, version).id
    # The served version is not opened, since its card may be what is damaged.
    serving.promote(versions, task, version, versions.get(task, served).id if served == STARTER else served or None)
    return {"served": who.detail}


@router.post("/models/{model}/roll-back")
@needs(ADMIN, did="rolled back")
def roll_back(service: Served, who: Who, model: str, version: str, served: str) -> dict[str, str]:
    """Go back from `served` to `version`, so that the same request twice rolls back once."""
    versions, task = service.workspace.versions, service.workspace.tasks.named(model)
    who.detail = serving.roll_back(versions, task, (served, version)).id
    return {"served": who.detail}
