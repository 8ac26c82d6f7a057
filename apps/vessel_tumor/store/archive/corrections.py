"""Taking an archive's segmentation objects in as labels: each once, only a person's, and the newest wins."""

from datetime import UTC, datetime

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom.records import Seg
from vessel_tumor.store.cases.case import Case, Study
from vessel_tumor.store.cases.dicom_cases import UNDATED, view_of_seg
from vessel_tumor.store.database import Database
from vessel_tumor.store.labels.record import LabelRecord
from vessel_tumor.store.labels.seg_labels import require_by_a_person
from vessel_tumor.store.labels.store import LabelStore
from vessel_tumor.store.labels.submissions import Submissions
from vessel_tumor.store.labels.tags import FINAL

OUTDATED = "It is dated before the case's current label."


class Corrections:
    def __init__(self, database: Database, labels: LabelStore, submissions: Submissions) -> None:
        self._database, self._labels, self._submissions = database, labels, submissions

    def has_read(self, study: str, state: str) -> bool:
        return bool(self._database.read("SELECT 1 FROM segs_read WHERE study = ? AND state = ?", study, state))

    def refusals(self) -> dict[str, str]:
        """Return, by UID, why each segmentation in the archive is not a label."""
        return dict(self._database.read("SELECT uid, refusal FROM segs WHERE refusal IS NOT NULL"))

    def mark_read(self, study: str, state: str) -> None:
        self._database.write("REPLACE INTO segs_read VALUES (?, ?)", study, state)

    def read_all(self, study: Study) -> None:
        """Import a study's new segmentations. A refused one is tried again: its series may have come since."""
        query = "SELECT 1 FROM segs WHERE uid = ? AND (refusal IS NULL OR refusal = ?)"
        for seg in study.segs:
            if not self._database.read(query, seg.uid, OUTDATED):
                self.take(study, seg)

    def take(
        self, study: Study, seg: Seg, annotator: str = "", *, just_saved: bool = False, checked: bool = False
    ) -> str | None:
        """Import a segmentation, or return why it does not count. A draft that needed no change may be `checked`."""
        now, refusal = datetime.now(UTC), None
        made_at = now if just_saved else min(seg.made_at or UNDATED, now)
        try:
            require_by_a_person(seg)
            case = view_of_seg(study, seg).case
            label = self._labels.read_seg(case, seg, checked=checked)
            if made_at < self._current_since(case):
                raise Refusal(OUTDATED)
            self._submissions.save(case, FINAL, label, LabelRecord(annotator, seg=seg.uid, made_at=made_at.isoformat()))
        except Refusal as error:
            refusal = str(error)
        self.settle(seg.uid, refusal)
        return refusal

    def settle(self, uid: str, refusal: str | None = None) -> None:
        self._database.write("REPLACE INTO segs VALUES (?, ?)", uid, refusal)

    def _current_since(self, case: Case) -> datetime:
        record = self._labels.records.get(case.id, FINAL)
        since = record.made_at or record.saved_at
        return datetime.fromisoformat(since) if since else UNDATED
