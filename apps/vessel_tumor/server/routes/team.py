"""The next sample, and where the team stands."""

from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from vessel_tumor.active_learning.strategies import DEFAULT_STRATEGY
from vessel_tumor.errors import NotFound
from vessel_tumor.options import PickOptions
from vessel_tumor.reporting import dashboard, model_history
from vessel_tumor.server.auth.access import ANNOTATOR, REVIEWER, Who, guarded_router, needs
from vessel_tumor.server.routes import Params, Served
from vessel_tumor.server.upload_titles import Titles
from vessel_tumor.store.labels.record import annotator_of

router = guarded_router()


@router.post("/activelearning/{strategy}")
@needs(ANNOTATOR, did="took case")
async def next_sample(service: Served, who: Who, request: Request, strategy: str, params: Params) -> dict[str, Any]:
    if strategy not in service.strategies:
        raise NotFound(f"There is no strategy {strategy!r}. Choose from: {', '.join(service.strategies)}.")
    # OHIF's stock panel cannot submit, so under a name it would be handed its reserved case for ever.
    signed = params if params.get("client_id") == "ohif" else who.signed(params)
    sample = await run_in_threadpool(service.strategies[strategy], signed, service.datastore)
    if "id" not in sample:
        return sample
    who.subject = service.workspace.studies.at_hand.view(sample["id"]).case.id
    Titles.of(service.workspace, request, who, params).forget(sample["id"])
    if who.way == "header" and PickOptions.parse(params).download_ticket:
        sample["id"] = service.callers.with_ticket(who, sample["id"])
    return sample


@router.post("/activelearning/")
@router.post("/activelearning", include_in_schema=False)
@needs(ANNOTATOR, did="took case")
async def next_sample_by_default(service: Served, who: Who, request: Request, params: Params) -> dict[str, Any]:
    return await next_sample(service, who, request, DEFAULT_STRATEGY, params)


@router.delete("/team/reservation")
@needs(ANNOTATOR, did="skipped case")
def skip(service: Served, who: Who, image: str, client_id: str = "") -> dict[str, Any]:
    """Free a reserved case. A reviewer may free anyone's."""
    workspace, holder = service.workspace, annotator_of({"client_id": client_id})
    case_id = workspace.studies.catalog.view(image).case.id
    if who.token and (who.role < REVIEWER or not holder):
        held = workspace.reservations.current().get(case_id)
        holder = "" if held and not held.annotator else who.name
    workspace.reservations.skip(case_id, holder)
    return {}


@router.get("/team/")
@needs(REVIEWER, saw="team")
def team(service: Served) -> dict[str, Any]:
    return dashboard.overview(service.workspace)


@router.get("/app/team")
@needs(REVIEWER, saw="team")
def team_view(service: Served) -> dict[str, Any]:
    return dashboard.team_view(service.workspace)


@router.get("/app/training")
@needs(REVIEWER)
def training(service: Served) -> list[dict[str, Any]]:
    reported: dict[str, bool] = {}
    for job in service.training.unfinished():
        reported.setdefault(job["request"]["model"], bool(job["details"]))
    return model_history.run_rows(service.workspace, reported)
