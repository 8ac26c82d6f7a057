"""The HTTP interface: what stock MONAI Label clients expect, accounts and the web page."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from vessel_tumor import __version__, errors
from vessel_tumor.server.auth.guards import Guard
from vessel_tumor.server.faults import FaultBarrier, fault_response
from vessel_tumor.server.info_cache import InfoCache
from vessel_tumor.server.routes import (
    auth,
    datastore,
    dicomweb,
    general,
    infer,
    jobs,
    labelling,
    lead,
    models,
    page,
    patients,
    proxy,
    sending,
    team,
    viewer,
)
from vessel_tumor.server.service import Service

STATUS = {
    errors.NotSignedIn: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.Refusal: 422,
    errors.Busy: 429,
    errors.ArchiveFault: 502,
}
# The viewer takes every other address under /ohif/, so it comes after those that have one there.
ROUTES = (
    general,
    auth,
    infer,
    datastore,
    team,
    jobs,
    models,
    proxy,
    dicomweb,
    labelling,
    viewer,
    page,
    sending,
    lead,
    patients,
)


async def _answer_refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, errors.Refusal)
    signed_out = isinstance(error, errors.NotSignedIn)
    if signed_out and auth.opens_a_page(request):
        return auth.to_login(request)
    detail = str(error).encode(errors="replace").decode()
    status = next(STATUS[kind] for kind in type(error).__mro__ if kind in STATUS)
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if signed_out else None)


async def _answer_malformed(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    faults = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    return await _answer_refusal(request, errors.Refusal(f"Bad request. {faults}."))


async def _answer_http_error(request: Request, error: Exception) -> Response:
    """Report a full disk as such: FastAPI calls an upload malformed if it found no room for it."""
    assert isinstance(error, HTTPException)
    return fault_response(error) if errors.disk_is_full(error) else await http_exception_handler(request, error)


def create_api(service: Service, info: Callable[[], dict[str, Any]]) -> FastAPI:
    # FastAPI's own routes would be open to all, and its documentation pages load scripts from other hosts.
    api = FastAPI(title="vessel-tumor", version=__version__, openapi_url=None)
    api.state.service, api.state.summary = service, InfoCache(info, service.drafter.in_demand)
    api.add_middleware(Guard, callers=service.callers, plain_http=service.options.plain_http)
    api.add_middleware(FaultBarrier)
    api.add_exception_handler(errors.Refusal, _answer_refusal)
    api.add_exception_handler(RequestValidationError, _answer_malformed)
    api.add_exception_handler(HTTPException, _answer_http_error)
    for module in ROUTES:
        api.include_router(module.router)
    return api
