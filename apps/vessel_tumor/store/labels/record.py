"""What is recorded with a label: by whom, and what a reviewer made of it."""

import time
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypedDict

Info = dict[str, Any]
# As Slicer's Reviewer names them.
VERDICT, APPROVED, FLAGGED = "segmentationMeta", "approved", "flagged"
# What Slicer and this app's OHIF send for everyone who has not given a name.
SHARED_IDS = ("user-xyz", "ohif")
LONGEST_NAME = 200


class Draft(TypedDict):
    model_version: str
    digest: str


class Change(TypedDict):
    voxels: int
    share: float
    dice: dict[str, float | None]
    slices: int | None


class Agreement(TypedDict):
    annotator: str
    dice: dict[str, float | None]


@dataclass(frozen=True)
class LabelRecord:
    """The fields have their names in the stored JSON, which is also what clients see."""

    annotator: str | None = None
    saved_at: str | None = None
    reviewed_at: float | None = None
    # Set for a prediction, with the summary that Slicer takes its segments' names from.
    model_version: str | None = None
    params: Info | None = None
    sequence: str | None = None
    SeriesInstanceUID: str | None = None
    checked_slices: int | None = None
    # The UID and date of the DICOM segmentation that it came as.
    seg: str | None = None
    made_at: str | None = None
    draft: Draft | None = None
    change: Change | None = None
    agreement: list[Agreement] | None = None
    # What clients may set, the verdict among it, and `label_info`, the names of the values.
    extra: Info = field(default_factory=dict)
    # The fields that the JSON gives as null when they are None. It leaves the others out.
    nullable: frozenset[str] = frozenset()

    @classmethod
    def from_json(cls, info: Info) -> "LabelRecord":
        own = {key: value for key, value in info.items() if key in SERVERS_OWN}
        return cls(**own, extra=from_client(info), nullable=frozenset(key for key in own if own[key] is None))

    def to_json(self) -> Info:
        own = {key: value for key, value in vars(self).items() if key in SERVERS_OWN}
        return self.extra | {key: value for key, value in own.items() if value is not None or key in self.nullable}

    @property
    def author(self) -> str:
        """Empty if anonymous. A stock server recorded only the client's id."""
        return annotator_of({"client_id": self.extra.get("client_id")}) if self.annotator is None else self.annotator

    @property
    def status(self) -> str:
        return status_of(self.extra)

    def is_newer_than(self, other: "LabelRecord") -> bool:
        return (self.saved_at or "") > (other.saved_at or "")

    def updated(self, sent: Info) -> "LabelRecord":
        """Returns it with a client's fields. The Reviewer sends every verdict again, so only a change is dated."""
        record = replace(self, extra=self.extra | from_client(sent))
        return record if record.status == self.status else replace(record, reviewed_at=time.time())


# A client can neither send nor edit these.
SERVERS_OWN = {one.name for one in fields(LabelRecord)} - {"extra", "nullable"}


def annotator_of(request: Info) -> str:
    """Returns the sender's name, empty if anonymous. Slicer's Reviewer sends no id, but names the reviewer."""
    verdict = request.get(VERDICT)
    given = request.get("client_id") or (verdict.get("approvedBy") if isinstance(verdict, dict) else None)
    name = " ".join(str(given or "").split())[:LONGEST_NAME]
    return "" if name in SHARED_IDS else name


def status_of(request: Info) -> str:
    verdict = request.get(VERDICT)
    return str(verdict.get("status") or "") if isinstance(verdict, dict) else ""


def sign_verdict(account: str, before: LabelRecord, sent: Info) -> Info:
    """Returns the request with its verdict in the name of the account that changed it, whatever was typed."""
    if not account or not isinstance(verdict := sent.get(VERDICT), dict):
        return sent
    unchanged = before.status and before.status == status_of(sent)
    reviewer = before.extra[VERDICT].get("approvedBy", "") if unchanged else account
    return sent | {VERDICT: verdict | {"approvedBy": reviewer}}


def from_client(info: Info) -> Info:
    return {key: value for key, value in info.items() if key not in SERVERS_OWN}
