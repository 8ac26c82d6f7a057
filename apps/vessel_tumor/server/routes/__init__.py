"""Routes are plain functions, which FastAPI runs in threads, so a slow one holds up no other."""

from typing import Annotated, Any

from fastapi import Depends, Request

from vessel_tumor.server.service import Service
from vessel_tumor.server.uploads import json_object


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _body(request: Request) -> dict[str, Any]:
    return json_object((await request.body()).decode(errors="replace"))


Served = Annotated[Service, Depends(_service)]
Params = Annotated[dict[str, Any], Depends(_body)]
