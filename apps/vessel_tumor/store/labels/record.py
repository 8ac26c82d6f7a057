"""What is recorded with a label: by whom, and what a reviewer made of it."""

import time
from typing import Any

Info = dict[str, Any]
# As Slicer's Reviewer names them.
VERDICT, APPROVED, FLAGGED = "segmentationMeta", "approved", "flagged"
# What Slicer and this app's OHIF send for everyone who has not given a name.
SHARED_IDS = ("user-xyz", "ohif")
LONGEST_NAME = 200
# Only the server says these, so a client can neither send nor edit them.
SERVERS_OWN = (
    *("params", "model_version", "saved_at", "made_at", "seg", "sequence", "SeriesInstanceUID"),
    *("annotator", "draft", "change", "agreement", "checked_slices", "reviewed_at"),
)


def annotator_of(request: Info) -> str:
    """Empty if anonymous. Slicer's Reviewer sends no id, but names the reviewer."""
    verdict = request.get(VERDICT)
    given = request.get("client_id") or (verdict.get("approvedBy") if isinstance(verdict, dict) else None)
    name = " ".join(str(given or "").split())[:LONGEST_NAME]
    return "" if name in SHARED_IDS else name


def author_of(info: Info) -> str:
    """Of a stored label, whose reviewer is someone else."""
    return str(info.get("annotator", annotator_of({"client_id": info.get("client_id")})) or "")


def status_of(info: Info) -> str:
    verdict = info.get(VERDICT)
    return str(verdict.get("status") or "") if isinstance(verdict, dict) else ""


def judged_by(account: str, before: Info, sent: Info) -> Info:
    """With accounts, a verdict bears the name of whoever changed it, not one that was typed into the Reviewer."""
    if not account or not isinstance(verdict := sent.get(VERDICT), dict):
        return sent
    unchanged = status_of(before) and status_of(before) == status_of(sent)
    return sent | {VERDICT: verdict | {"approvedBy": before[VERDICT].get("approvedBy", "") if unchanged else account}}


def from_client(info: Info) -> Info:
    return {key: value for key, value in info.items() if key not in SERVERS_OWN}


def with_review_time(before: Info, after: Info) -> Info:
    """The Reviewer sends every version's verdict again whenever one changes, so only a change is dated."""
    return after if status_of(after) == status_of(before) else after | {"reviewed_at": time.time()}
