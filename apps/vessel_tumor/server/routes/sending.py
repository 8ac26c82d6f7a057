"""Sending one of the web page's results to the archive."""

from typing import Any

from vessel_tumor.errors import Refusal
from vessel_tumor.reporting.sending import NO_ARCHIVE, SENT, send_seg
from vessel_tumor.server.auth.access import CLINICIAN, Who, guarded_router, needs
from vessel_tumor.server.routes import Served
from vessel_tumor.server.routes.page import open_result
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION

router = guarded_router(prefix="/app")


@router.post("/results/{result}/send")
@needs(CLINICIAN, did=SENT)
def send(service: Served, who: Who, result: str) -> dict[str, Any]:
    """Store the model's mask that the page shows in the archive, as a DICOM SEG that counts as no label."""
    shown = open_result(service, who, result)
    # The SEG holds nothing of an angiogram that is shown with it.
    who.other_subjects = []
    if not service.workspace.archive:
        raise Refusal(NO_ARCHIVE)
    # A copy may keep the archive's UIDs under another name or with other voxels, and the SEG would carry those.
    if shown.facts["uploaded"]:
        raise Refusal("A result of your own files is not sent. Open the archive's own case, and send that.")
    path, _ = shown.download(f"result{SEG_EXTENSION}")
    return send_seg(service.workspace, path, shown.facts)
