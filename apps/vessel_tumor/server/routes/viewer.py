"""MONAI Label's build of OHIF, with this app's settings and its labelling mode."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import monailabel
from fastapi import APIRouter, Response
from fastapi.responses import FileResponse, RedirectResponse

from vessel_tumor.errors import NotFound
from vessel_tumor.tasks import TASKS

router = APIRouter(include_in_schema=False)
BUNDLED = Path(monailabel.__file__).parent / "endpoints" / "static" / "ohif"
OWN = Path(__file__).parents[1] / "viewer"
# Browsers refuse modules of another type, and some systems register .js as plain text.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".wasm": "application/wasm"}
FROM_OTHER_HOSTS = re.compile(r'<link [^>]*href="https://[^>]*>|@import url\(https://[^)]*\);')
# The page shows patients' data, so the browser is told to contact no other host, whatever a script asks for.
POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:; frame-ancestors 'self'"


@cache
def _files() -> dict[str, Path]:
    """By address. The app's own take the place of bundled ones."""
    return {
        path.relative_to(folder).as_posix(): path
        for folder in (BUNDLED, OWN)
        for path in folder.rglob("*")
        if path.is_file()
    }


@router.get("/ohif")
def start_page() -> RedirectResponse:
    return RedirectResponse("/ohif/")


@router.get("/ohif/tasks.json")
def tasks() -> dict[str, Any]:
    """The stock /info lacks the sequences, and leaves out a task that has no model yet."""
    return {name: {"sequences": task.sequences, "names": task.names} for name, task in TASKS.items()}


@router.get("/ohif/{address:path}")
def viewer_file(address: str) -> Response:
    # An address without an extension is one of the viewer's own pages.
    path = _files().get(address if "." in address else "index.html")
    if not path:
        raise NotFound(f"The viewer has no file {address!r}.")
    headers, media_type = {"Content-Security-Policy": POLICY}, MEDIA_TYPES.get(path.suffix)
    if path.suffix in (".html", ".css") or path.is_relative_to(OWN):
        # These keep their names from one release to the next.
        text = FROM_OTHER_HOSTS.sub("", path.read_text(encoding="utf-8"))
        return Response(text, media_type=media_type, headers=headers | {"Cache-Control": "no-cache"})
    return FileResponse(path, media_type=media_type, headers=headers)
