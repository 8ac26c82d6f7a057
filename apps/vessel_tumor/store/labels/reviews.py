"""Reviewers' verdicts, and which of a case's labels counts."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from vessel_tumor.imaging.formats import split_name
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.cases.deleted import DeletionMarks
from vessel_tumor.store.cases.listing import stamp_of
from vessel_tumor.store.database import Database, now
from vessel_tumor.store.files import copy_durably, sha256
from vessel_tumor.store.labels.record import APPROVED, FLAGGED
from vessel_tumor.store.labels.store import LabelStore, labels_of_deleted
from vessel_tumor.store.labels.tags import FINAL, PARTIAL
from vessel_tumor.store.stored_files import StoredFiles


class EffectiveLabel(NamedTuple):
    tag: str
    paths: list[Path]

    @property
    def state(self) -> str:
        """A text that changes when the label does."""
        return f"{self.tag} {[stamp_of(path) for path in self.paths]}"

    def beside(self, version: str | None) -> str:
        return f"{version} {self.state}"


class Reviews:
    def __init__(self, database: Database, labels: LabelStore, refused: Path) -> None:
        self._database, self._labels, self._refused = database, labels, refused

    def stored_files(self) -> tuple[StoredFiles, ...]:
        def of_patients(files: list[Path], marks: DeletionMarks) -> Iterator[Path]:
            return labels_of_deleted(files, marks, self._database.read("SELECT file, case_id FROM refused"))

        return (StoredFiles("refused/[!.]*", backup=True, of_patients=of_patients),)

    def verdicts(self) -> dict[tuple[str, str], str]:
        return self._labels.records.verdicts()

    def counted(self, cases: Collection[Case], *, approvals: bool = True) -> dict[str, EffectiveLabel]:
        """Returns each case's label to use: that approved last, else the final, else the partial. None flagged."""
        verdicts, labels = self.verdicts(), self._labels
        approved = [key for key, status in verdicts.items() if approvals and status == APPROVED]
        found = {tag: labels.find(cases, tag) for tag in {FINAL, PARTIAL, *(tag for _, tag in approved)}}
        by_id = {case.id: case for case in cases}
        # An approval lapses with its scan, or it would stand in the way of the new scan's label.
        approved = [
            (case_id, tag)
            for case_id, tag in approved
            if case_id in found[tag] and not labels.was_replaced_under(by_id[case_id], found[tag][case_id][0])
        ]
        partly = found[PARTIAL].keys() & labels.records.checked_counts().keys()
        both = {case.id: case for case in cases if case.id in partly and case.id in found[FINAL]}
        whole = labels.whole(both, FINAL)
        for case_id in both:
            if case_id not in whole:
                del found[FINAL][case_id]
            elif verdicts.get((case_id, FINAL)) == FLAGGED:
                # Slices from before the flagged label were most likely part of it.
                final, partial = (labels.records.get(case_id, tag) for tag in (FINAL, PARTIAL))
                if final.is_newer_than(partial):
                    partly.discard(case_id)
        offered = [*((case_id, PARTIAL) for case_id in partly), *((case_id, FINAL) for case_id in found[FINAL])]
        # A later entry takes the place of an earlier one.
        return {
            case_id: EffectiveLabel(tag, found[tag][case_id])
            for case_id, tag in (*offered, *approved)
            if case_id in found[tag] and verdicts.get((case_id, tag)) != FLAGGED
        }

    def keep_refused(self, case: Case, tag: str, file: Path, reason: str) -> Path:
        """Keep a copy of a refused edit: Slicer's Reviewer shows no refusal, and then discards the edit."""
        kept = self._refused / f"{sha256(file)}{split_name(file.name)[1]}"
        copy_durably(file, kept)
        self._database.write("REPLACE INTO refused VALUES (?, ?, ?, ?, ?)", kept.name, case.id, tag, now(), reason)
        return kept

    def refused(self) -> list[tuple[Path, str, str, str, str]]:
        """Return each kept file that is still there, with its case id, tag, time and reason."""
        rows = self._database.read("SELECT * FROM refused ORDER BY at")
        return [(self._refused / name, *rest) for name, *rest in rows if (self._refused / name).exists()]
