"""Sending a model's result to the archive as a DICOM SEG."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Refusal
from vessel_tumor.inference.segment import Segmentation
from vessel_tumor.reporting.findings import RESEARCH_ONLY
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION, is_own_draft, write_label_as_seg
from vessel_tumor.store.workspace import Workspace

# In the audit trail.
SENT = "sent result to the archive"
NO_ARCHIVE = "These studies are not a DICOMweb archive, so there is none to send to."


def send_result(workspace: Workspace, view: View, result: Segmentation) -> dict[str, Any]:
    """Store a model's mask in the workspace's archive."""
    with workspace.temporary_folder() as folder:
        path = folder / f"result{SEG_EXTENSION}"
        write_label_as_seg(path, view, result.label)
        return send_seg(workspace, path, result.summary())


def send_seg(workspace: Workspace, path: Path, summary: Mapping[str, Any]) -> dict[str, Any]:
    """Store a model's SEG in the workspace's archive, with the notices and notes of its summary.

    Return its series' UID, and whether the archive held this very mask already and so got nothing.
    """
    from vessel_tumor.imaging.dicom.seg_sending import outgoing_seg

    if not workspace.archive:
        raise Refusal(NO_ARCHIVE)
    # A copy of a label would come back from the archive as a newer label, by nobody.
    if not is_own_draft(path):
        raise Refusal("Only a model's mask is sent. A person's label goes to the archive when it is submitted.")
    warnings = [notice["text"] for notice in summary["notices"]]
    seg = outgoing_seg(path, warnings, [*summary["notes"], "Made by a model, and checked by nobody.", RESEARCH_ONLY])
    held = workspace.archive.series_now(seg.study_uid)
    if not held.issuperset(seg.source_uids):
        raise Refusal("The archive does not hold the scan that this result was made from, so it is not sent.")
    if seg.series_uid not in held:
        workspace.archive.client.store([seg.content])
    return {"SeriesInstanceUID": seg.series_uid, "already_there": seg.series_uid in held}
