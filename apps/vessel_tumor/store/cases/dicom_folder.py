"""The DICOM studies among a folder's files, with the label files that lie beside them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom.records import Seg
from vessel_tumor.imaging.formats import SUPPORTED, split_name
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.imaging.labels import sequence_under
from vessel_tumor.imaging.names import UNKNOWN, fold_name, strip_label_word
from vessel_tumor.store.cases.assignment import TaskAssignment
from vessel_tumor.store.cases.case import Case, Study
from vessel_tumor.store.cases.deleted import DeletionMarks
from vessel_tumor.store.cases.dicom_cases import Choices, cases_of, series_of_seg, studies_of
from vessel_tumor.store.cases.dicom_index import DicomIndex, can_read_dicom
from vessel_tumor.store.cases.groups import Skipped
from vessel_tumor.store.cases.listing import Listing
from vessel_tumor.store.labels.seg_labels import MODELS_DRAFT

NOT_A_SCAN = f"It is not DICOM, {SUPPORTED}."


class DicomFolder:
    def __init__(
        self, listing: Listing, index: DicomIndex, choices: Choices, deleted: DeletionMarks, assignment: TaskAssignment
    ) -> None:
        self.studies: list[Study] = []
        self.cases: list[Case] = []
        self.skipped = [Skipped(path, NOT_A_SCAN) for path in listing]
        if not listing or not can_read_dicom():
            return
        contents = index.contents(listing, deleted)
        self.studies = studies_of(contents.series, contents.segs, choices, assignment)
        self.cases = [case for study in self.studies for case in cases_of(study)]
        self.skipped = [entry for entry in self.skipped if not index.holds_dicom(entry.path)]
        self.skipped += [Skipped(file.path, reason, file.member) for file, reason in contents.skipped]
        labels = {seg for case in self.cases for seg in case.segs}
        for study in self.studies:
            for series in study.series:
                if not series.grid or study.sequence_of(series) == UNKNOWN:
                    file = series.files[0]
                    self.skipped.append(Skipped(file.path, f"It is part of {series}. {series.unused}", file.member))
        by_uid = {study.uid: study for study in self.studies}
        for seg in (seg for seg in contents.segs if seg not in labels):
            reason = _why_no_label(by_uid.get(seg.study_uid), seg)
            self.skipped.append(Skipped(seg.file.path, reason, seg.file.member))

    def attach(self, labels: list[Path], header_of: Callable[[Path], Header]) -> set[Path]:
        """Give cases the label files that name them, or that lie with their study alone. Returns those taken."""
        claims: dict[int, list[Path]] = defaultdict(list)
        places: dict[object, list[Case]] = defaultdict(list)
        for case in self.cases if labels else ():
            for place in (case.id, *case.aliases, *case.sequences[case.reference].path.parents):
                places[place].append(case)
        for path in labels:
            near = places[fold_name(strip_label_word(split_name(path.name)[0]))] or places[path.parent]
            if near and all(case.study is near[0].study for case in near):
                fitting = [case for case in near if _fits(case, path, header_of)]
                if len(fitting) == 1:
                    claims[id(fitting[0])].append(path)
        taken = {key: paths[0] for key, paths in claims.items() if len(paths) == 1}
        self.cases = [replace(case, label_file=taken.get(id(case))) for case in self.cases]
        return set(taken.values())


def _why_no_label(study: Study | None, seg: Seg) -> str:
    if not seg.may_be_label:
        return MODELS_DRAFT
    if study and not seg.source_uid:
        try:
            series_of_seg(study, seg)
        except Refusal as refusal:
            return str(refusal)
    return "It was not drawn on a usable series that is here."


def _fits(case: Case, label: Path, header_of: Callable[[Path], Header]) -> bool:
    try:
        return bool(sequence_under(header_of(label), case.grids))
    except Refusal:
        return False
