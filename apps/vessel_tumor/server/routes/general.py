"""What the server is, whether it is up, and its records."""

import asyncio
from datetime import date
from typing import Annotated, Any

from fastapi import Query, Request
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse

from vessel_tumor.server.auth.access import ADMIN, CLINICIAN, PUBLIC, guarded_router, needs
from vessel_tumor.server.recent_log import RECENT_LOG
from vessel_tumor.server.routes import Served
from vessel_tumor.server.routes.auth import opens_a_page

router = guarded_router()
MOST_ENTRIES = 100_000


@router.get("/")
@needs(CLINICIAN)
async def greeting(request: Request) -> Any:
    """Greet a program, or send a browser to the page. Slicer's Reviewer takes any answer for a working connection."""
    if opens_a_page(request):
        return RedirectResponse("/app/", 303)
    return {"name": "vessel-tumor", "use": "Connect 3D Slicer's MONAI Label module here, or open /app/ or /ohif/."}


@router.get("/health")
@needs(PUBLIC)
async def health(service: Served) -> JSONResponse:
    """503 if one of the workspace's databases is damaged, or a task's file is broken."""
    # Not in the requests' threads, which may all be waiting for their turn to segment.
    if fault := await asyncio.to_thread(service.health.fault):
        return JSONResponse({"status": "damaged", "detail": fault}, 503)
    return JSONResponse({"status": "ok"})


@router.get("/info/")
@router.get("/info", include_in_schema=False)
@needs(CLINICIAN)
async def app_info(request: Request) -> dict[str, Any]:
    info: dict[str, Any] = await request.app.state.summary.get()
    return info


@router.get("/openapi.json", include_in_schema=False)
@needs(CLINICIAN)
def schema(request: Request) -> dict[str, Any]:
    described: dict[str, Any] = request.app.openapi()
    return described


@router.get("/logs/", response_class=PlainTextResponse)
@needs(ADMIN, saw="log")
async def log(lines: Annotated[int, Query(ge=0)] = 300) -> str:
    """The last lines of the log. 0 gives all that are kept."""
    return "\n".join(list(RECENT_LOG.lines)[-lines:])


@router.get("/audit/")
@needs(ADMIN, saw="audit trail")
def audit(
    service: Served,
    user: str = "",
    subject: str = "",
    since: date | None = None,
    last: Annotated[int, Query(ge=1, le=MOST_ENTRIES)] = 1000,
) -> list[dict[str, Any]]:
    return [entry._asdict() for entry in service.workspace.audit.latest(last, user, subject, str(since or ""))]
