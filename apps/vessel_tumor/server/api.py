"""The HTTP interface: what stock MONAI Label clients expect, accounts and the web page."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from vessel_tumor import __version__
from vessel_tumor.errors import (
    ArchiveFault,
    Busy,
    Conflict,
    Forbidden,
    NotFound,
    NotSignedIn,
    Refusal,
    TooLarge,
    disk_is_full,
)
from vessel_tumor.server.auth.guards import Guard
from vessel_tumor.server.faults import FaultBarrier, fault_response
from vessel_tumor.server.info_cache import InfoCache
from vessel_tumor.server.routes import (
    auth,
    datastore,
    general,
    infer,
    jobs,
    lead,
    models,
    page,
    patients,
    proxy,
    team,
    viewer,
)
from vessel_tumor.server.service import Service

STATUS = {
    NotSignedIn: 401,
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    TooLarge: 413,
    Refusal: 422,
    Busy: 429,
    ArchiveFault: 502,
}
ROUTES = (general, auth, infer, datastore, team, jobs, models, proxy, viewer, page, lead, patients)


async def _refused(request: Request, error: Exception) -> Response:
    assert isinstance(error, Refusal)
    signed_out = isinstance(error, NotSignedIn)
    if signed_out and auth.opens_a_page(request):
        return auth.to_login(request)
    detail = str(error).encode(errors="replace").decode()
    status = next(STATUS[kind] for kind in type(error).__mro__ if kind in STATUS)
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if signed_out else None)


async def _malformed(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    faults = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    return await _refused(request, Refusal(f"Bad request. {faults}."))


async def _stopped(request: Request, error: Exception) -> Response:
    """FastAPI calls an upload malformed if it found no room for it."""
    assert isinstance(error, HTTPException)
    return fault_response(error) if disk_is_full(error) else await http_exception_handler(request, error)


def create_api(service: Service, info: Callable[[], dict[str, Any]]) -> FastAPI:
    # FastAPI's own routes would be open to all, and its documentation pages load scripts from other hosts.
    api = FastAPI(title="vessel-tumor", version=__version__, openapi_url=None)
    api.state.service, api.state.summary = service, InfoCache(info, service.drafter.in_demand)
    api.add_middleware(Guard, callers=service.callers, plain_http=service.options.plain_http)
    api.add_middleware(FaultBarrier)
    api.add_exception_handler(Refusal, _refused)
    api.add_exception_handler(RequestValidationError, _malformed)
    api.add_exception_handler(HTTPException, _stopped)
    for module in ROUTES:
        api.include_router(module.router)
    return api
