"""Dropping a request that waits for the cores once its client has gone."""

from contextlib import AbstractContextManager

from anyio import from_thread
from starlette.requests import ClientDisconnect, Request

from vessel_tumor.inference.turns import checking_caller


def while_connected(request: Request) -> AbstractContextManager[None]:
    """Return a block for a route whose answer is all that it gives. Work that stores anything must not use it."""

    def require_client() -> None:
        if from_thread.run(request.is_disconnected):
            raise ClientDisconnect

    return checking_caller(require_client)
