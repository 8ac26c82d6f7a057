"""Answering a request that failed, or that the end of the server cut off."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vessel_tumor.errors import FULL_DISK, SystemFault, disk_is_full
from vessel_tumor.failures import failure_reason, log_failure

# How long requests may go on after SIGTERM. Docker kills at 10 s.
GRACE_SECONDS = 8
STOPPING = "The server is stopping. Send this again when it is back."


def fault_response(error: Exception) -> JSONResponse:
    if disk_is_full(error):
        return JSONResponse({"detail": FULL_DISK}, 507)
    if isinstance(error, SystemFault):
        return JSONResponse({"detail": str(error)}, 503)
    return JSONResponse({"detail": f"The server failed. {failure_reason(error)}"}, 500)


class FaultBarrier:
    """Lets no exception reach uvicorn, which would log its text."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        answering = False

        async def answer(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        try:
            return await self._app(scope, receive, answer)
        except ClientDisconnect:
            return None
        except asyncio.CancelledError:
            response = JSONResponse({"detail": STOPPING}, 503)
        except Exception as error:
            log_failure("A request", error)
            response = fault_response(error)
        if not answering:
            await response(scope, receive, send)
