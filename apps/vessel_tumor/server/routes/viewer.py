"""MONAI Label's build of OHIF, with this app's settings and its labelling mode."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import monailabel
from fastapi import APIRouter, Response
from fastapi.responses import FileResponse, RedirectResponse

from vessel_tumor.errors import NotFound
from vessel_tumor.server.routes import Served
from vessel_tumor.tasks import TASKS
from vessel_tumor.workspace.dicom_cases import case_id
from vessel_tumor.workspace.labels import FINAL

router = APIRouter(include_in_schema=False)
BUNDLED = Path(monailabel.__file__).parent / "endpoints" / "static" / "ohif"
OWN = Path(__file__).parents[1] / "viewer"
# Browsers refuse modules of another type, and some systems register .js as plain text.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".wasm": "application/wasm"}
FROM_OTHER_HOSTS = re.compile(r'<link [^>]*href="https://[^>]*>|@import url\(https://[^)]*\);')
MAIN_SCRIPT = re.compile(r"app\.bundle\.\w+\.js")
# OHIF's SEG writer sorts the images by position but not the mask's slices, which mirrors the mask of most series.
SORTED, UNSORTED = b"return b[0] - a[0];", b"return 0;"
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


@cache
def _mended(script: Path) -> bytes:
    return script.read_bytes().replace(SORTED, UNSORTED)


@router.get("/ohif")
def start_page() -> RedirectResponse:
    return RedirectResponse("/ohif/")


@router.get("/ohif/tasks.json")
def tasks() -> dict[str, Any]:
    """The stock /info lacks the sequences, and leaves out a task that has no model yet."""
    return {name: {"sequences": task.sequences, "names": task.names} for name, task in TASKS.items()}


@router.get("/ohif/usual-series.json")
def usual_series(service: Served, study: str) -> str:
    """The UID of the series to open a study on: the one that its label was drawn on, or else its case's first."""
    for task in sorted(TASKS.values(), key=lambda task: -len(task.sequences)):
        with suppress(NotFound):
            view = service.workspace.studies.view(case_id(study, task))
            drawn_on = service.workspace.labels.info(view.case, FINAL).get("sequence", "")
            if series := view.case.sequences.get(drawn_on, view.source).series:
                return series.uid
    raise NotFound("No series of this study is known as one that a model uses. Say what they are under Choose series.")


@router.get("/ohif/{address:path}")
def viewer_file(address: str) -> Response:
    # An address without an extension is one of the viewer's own pages.
    path = _files().get(address if "." in address else "index.html")
    if not path:
        raise NotFound(f"The viewer has no file {address!r}.")
    headers, media_type = {"Content-Security-Policy": POLICY}, MEDIA_TYPES.get(path.suffix)
    if MAIN_SCRIPT.fullmatch(path.name):
        return Response(_mended(path), media_type=media_type, headers=headers | {"Cache-Control": "max-age=86400"})
    if path.suffix in (".html", ".css") or path.is_relative_to(OWN):
        # These keep their names from one release to the next.
        text = FROM_OTHER_HOSTS.sub("", path.read_text(encoding="utf-8"))
        # A browser may still hold the unmended script, from a stock server on this port.
        text = MAIN_SCRIPT.sub(r"\g<0>?mended", text)
        return Response(text, media_type=media_type, headers=headers | {"Cache-Control": "no-cache"})
    return FileResponse(path, media_type=media_type, headers=headers)
