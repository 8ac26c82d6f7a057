"""The HTTP interface that stock MONAI Label clients expect, and nothing else."""

import errno
import sqlite3
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from vessel_tumor import __version__
from vessel_tumor.errors import ArchiveFault, Busy, Conflict, NotFound, Refusal, TooLarge
from vessel_tumor.server.guards import Guard
from vessel_tumor.server.routes import datastore, infer, jobs, models, proxy, team, viewer
from vessel_tumor.server.service import Service
from vessel_tumor.workflows.retrain import failure_reason

STATUS = {Refusal: 422, NotFound: 404, Conflict: 409, TooLarge: 413, Busy: 429, ArchiveFault: 502}


async def _refused(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, STATUS[type(error)])  # type: ignore[index]


async def _malformed(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, RequestValidationError)
    faults = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    return await _refused(request, Refusal(f"Bad request. {faults}."))


async def _failed(request: Request, error: Exception) -> JSONResponse:
    full_disk = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    if full_disk or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
        return JSONResponse({"detail": "The server's disk is full. Free some space and try again."}, 507)
    return JSONResponse({"detail": f"The server failed: {failure_reason(error)}"}, 500)


def create_api(service: Service, info: Callable[[], dict[str, Any]]) -> FastAPI:
    # The stock documentation pages load their scripts from other hosts.
    api = FastAPI(title="vessel-tumor", version=__version__, docs_url=None, redoc_url=None)
    api.state.service = service
    api.add_middleware(Guard)
    api.add_exception_handler(Refusal, _refused)
    api.add_exception_handler(RequestValidationError, _malformed)
    api.add_exception_handler(Exception, _failed)

    @api.get("/")
    async def greeting() -> dict[str, str]:
        return {"name": "vessel-tumor", "use": "Connect 3D Slicer's MONAI Label module here, or open /ohif/."}

    @api.get("/info/")
    @api.get("/info", include_in_schema=False)
    def app_info() -> dict[str, Any]:
        return info()

    for router in (
        infer.router,
        datastore.router,
        team.router,
        jobs.router,
        models.router,
        proxy.router,
        viewer.router,
    ):
        api.include_router(router)
    return api
