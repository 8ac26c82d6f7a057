"""The next sample, and where the team stands."""

from typing import Annotated, Any

from fastapi import APIRouter, Header

from vessel_tumor.errors import NotFound
from vessel_tumor.server.routes import Params, Served
from vessel_tumor.workflows.lineup import DEFAULT_STRATEGY
from vessel_tumor.workflows.overview import overview
from vessel_tumor.workspace.label_info import annotator_of

router = APIRouter()


@router.post("/activelearning/{strategy}")
def next_sample(
    service: Served, strategy: str, params: Params, referer: Annotated[str, Header()] = ""
) -> dict[str, Any]:
    # OHIF's stock panel, as a browser may still hold it, asks for random whatever its user wants, and gives no id.
    if strategy == "random" and "client_id" not in params and "/ohif/" in referer:
        strategy = DEFAULT_STRATEGY
    if strategy not in service.strategies:
        raise NotFound(f"There is no strategy {strategy!r}. Choose from: {', '.join(service.strategies)}.")
    return service.strategies[strategy](params, service.datastore)


@router.post("/activelearning/")
@router.post("/activelearning", include_in_schema=False)
def next_sample_by_default(service: Served, params: Params) -> dict[str, Any]:
    return next_sample(service, DEFAULT_STRATEGY, params)


@router.delete("/team/reservation")
def skip(service: Served, image: str, client_id: str = "") -> dict[str, Any]:
    workspace = service.workspace
    workspace.reservations.skip(workspace.studies.catalog.view(image).case.id, annotator_of({"client_id": client_id}))
    return {}


@router.get("/team/")
def team(service: Served) -> dict[str, Any]:
    return overview(service.workspace)
