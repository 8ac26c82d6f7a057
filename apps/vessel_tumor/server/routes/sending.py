"""Sending one of the web page's results to the archive."""

from typing import Any

from vessel_tumor.errors import Refusal
from vessel_tumor.reporting.page_result import PageResult
from vessel_tumor.reporting.sending import NO_ARCHIVE, SENT, send_seg
from vessel_tumor.server.auth.access import CLINICIAN, Who, guarded_router, needs
from vessel_tumor.server.routes import Served
from vessel_tumor.server.routes.page import UPLOAD
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION

router = guarded_router(prefix="/app")


@router.post("/results/{result}/send")
@needs(CLINICIAN, did=SENT)
def send(service: Served, who: Who, result: str) -> dict[str, Any]:
    """Store the model's mask that the page shows in the archive, as a DICOM SEG that counts as no label."""
    shown = PageResult(service.workspace.results.open(who.name, result))
    who.subject = UPLOAD if shown.facts["uploaded"] else shown.facts["case"]
    who.detail = shown.facts.get("model_version") or ""
    if not service.workspace.archive:
        raise Refusal(NO_ARCHIVE)
    path, _ = shown.download(f"result{SEG_EXTENSION}")
    return send_seg(service.workspace, path, shown.facts)
