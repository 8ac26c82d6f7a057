"""Stored labels: the current one of each tag in labels/<tag>/, and every earlier one in the workspace."""

import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.imaging.checked import canonical_planes
from vessel_tumor.imaging.dicom.records import Seg
from vessel_tumor.imaging.formats import read_header, split_name, write_volume
from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.labels import Label, read_label, sequence_under
from vessel_tumor.imaging.legends import Legend, names_for_slicer, slicer_legend
from vessel_tumor.imaging.names import UNKNOWN, fold_name, strip_label_word
from vessel_tumor.imaging.tumor_anatomy import has_glioma_classes
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.cases.deleted import DeletionMarks, require_not_deleted
from vessel_tumor.store.cases.listing import exact_stamp_of, stamp_of
from vessel_tumor.store.cases.series_choices import record_choice
from vessel_tumor.store.database import Database, now
from vessel_tumor.store.files import UNFINISHED, sha256, unless_disk_is_full
from vessel_tumor.store.labels import stock_index
from vessel_tumor.store.labels.file_transactions import FileTransaction, FileTransactions
from vessel_tumor.store.labels.folder import Files, LabelFolder
from vessel_tumor.store.labels.numbering import Numbering, require_plausible
from vessel_tumor.store.labels.record import APPROVED, Info, LabelRecord
from vessel_tumor.store.labels.records import LabelRecords
from vessel_tumor.store.labels.seg_labels import UNCHANGED_DRAFT, label_of_seg, repeats_a_draft, require_by_a_person
from vessel_tumor.store.labels.tags import CORRECTION, DRAFT, FINAL, PARTIAL, SET_ASIDE, is_tag, tag_order
from vessel_tumor.store.memo import Memo
from vessel_tumor.store.stored_files import StoredFiles
from vessel_tumor.tasks import TUMOR, Task

Cases = Mapping[str, Case]


def possible_tasks(case: Case) -> list[Task]:
    """Returns the tasks that its label may be of. An unnamed volume's tumour label is kept, though it cannot train."""
    return [case.task, TUMOR] if case.reference == UNKNOWN else [case.task]


def was_drawn_on(case: Case, notes: Notes, volumes: Mapping[str, Volume]) -> bool:
    """Return False if a label's notes name a scan that is not among the case's."""
    return _names_a_scan_of(case, notes, lambda sequence: volumes[sequence].digest())


def _names_a_scan_of(case: Case, notes: Notes, digest_of: Callable[[str], str]) -> bool:
    if "scan" not in notes:
        return True
    named, digest = notes["scan"]
    likeliest_first = sorted(case.sequences, key=lambda sequence: sequence != named)
    return any(digest_of(sequence) == digest for sequence in likeliest_first)


def checked_count(notes: Notes) -> int | None:
    """Returns how many slices a partial label's notes list as checked."""
    return sum(map(len, notes["checked"])) if "checked" in notes else None


def labels_of_deleted(files: list[Path], marks: DeletionMarks, owners: list[tuple[str, str]]) -> Iterator[Path]:
    """Yields the deleted patients' files among those named by content, by which two cases may share one."""
    theirs = {name for name, case_id in owners if marks.has("case", case_id)}
    needed = {name for name, case_id in owners if not marks.has("case", case_id)}
    for file in files:
        if file.name in needed:
            continue
        if file.name in theirs or ((scan := _notes(file).get("scan")) and marks.has("voxels", scan[1])):
            yield file


class LabelStore:
    def __init__(
        self, studies: Path, writable_root: Path, workspace: Path, database: Database, cases: Callable[[], Cases]
    ) -> None:
        """Labels are written under `writable_root`. Where that is not the studies, they hide those that lie there."""
        self._folder = writable_root / "labels"
        self.folders = list(dict.fromkeys([studies / "labels", self._folder]))
        self._fits: dict[Path, tuple[object, bool]] = {}
        self._listed: dict[Path, LabelFolder] = {}
        self._seg_refusals: dict[str, str | None] = {}
        self._database, self._all_cases = database, cases
        self._memo, self._history = Memo(workspace / "checks"), workspace / "history"
        self._numberings: dict[str, tuple[Cases, object, Numbering]] = {}
        self.records = LabelRecords(database)
        self.transactions = FileTransactions(database, self._folder, self._history)

    def stored_files(self) -> tuple[StoredFiles, ...]:
        def of_patients(files: list[Path], marks: DeletionMarks) -> Iterator[Path]:
            return labels_of_deleted(files, marks, self.records.history_files())

        history = StoredFiles("history/[!.]*", backup=True, of_patients=of_patients)
        return history, StoredFiles("checks/*", purge="again")

    def studies_with_labels(self, tags: Iterable[str]) -> set[str]:
        """Returns the DICOM studies, by their ids, that have a file under one of these tags."""
        return {stem.partition("_")[0] for tag in tags for stem in self.files(tag)}

    def tags(self) -> list[str]:
        paths = (path for folder in self.folders for path in folder.glob("[!.]*"))
        found = (path.name for path in paths if path.is_dir() and is_tag(path.name))
        return sorted({FINAL, *found}, key=tag_order)

    def files(self, tag: str) -> Files:
        """Return the tag's files by folded stem."""
        own = self._files_in(self._folder / tag)
        return own if len(self.folders) == 1 else self._files_in(self.folders[0] / tag) | own

    def _files_in(self, path: Path) -> Files:
        folder = self._listed.get(path) or LabelFolder(path)
        if files := folder.files():
            self._listed[path] = folder
        return files

    def find(self, cases: Iterable[Case], tag: str) -> dict[str, list[Path]]:
        """Return each labelled case's files. More than one is an ambiguity, which reading refuses."""
        files = self.files(tag)
        found = {}
        for case in cases:
            own = fold_name(case.id)
            paths = files.get(own) or [path for name in (f"{own}_seg", *case.aliases) for path in files.get(name, ())]
            if not paths and tag == FINAL:
                seg = self._seg_of(case)
                paths = [seg.file.path] if seg else [case.label_file] if case.label_file else []
            if paths:
                found[case.id] = stock_index.current_among(paths)
        return found

    def _seg_of(self, case: Case) -> Seg | None:
        return next((seg for seg in case.segs if not self.refusal_of(case, seg)), None)

    def refusal_of(self, case: Case, seg: Seg) -> str | None:
        """Returns why a segmentation among the scans is no label. Telling takes a second, so the answer is kept."""
        key = f"{seg.uid} {case.stamp} {stamp_of(seg.file.path)}"
        if key not in self._seg_refusals:
            if not (rows := self._database.read("SELECT refusal FROM segs WHERE uid = ?", key)):
                try:
                    self.read_seg(case, seg)
                    rows = [(None,)]
                except Refusal as refusal:
                    rows = [(str(refusal),)]
                with unless_disk_is_full():
                    self._database.write("REPLACE INTO segs VALUES (?, ?)", key, rows[0][0])
            self._seg_refusals[key] = rows[0][0]
        return self._seg_refusals[key]

    def finished(self, cases: Cases) -> set[str]:
        """Returns the ids of the labelled cases: those with a whole label, final or approved, of their present scans.

        Nobody need draw these again. `Reviews.counted` says which label to read, if any.
        """
        finished = self.whole(cases, FINAL)
        approved: dict[str, dict[str, Case]] = defaultdict(dict)
        for (case_id, tag), status in self.records.verdicts().items():
            if status == APPROVED and case_id in cases and case_id not in finished:
                approved[tag][case_id] = cases[case_id]
        return finished.union(*(self.whole(some, tag) for tag, some in approved.items()))

    def whole(self, cases: Cases, tag: str) -> set[str]:
        """Returns the ids of the cases whose label of this tag, by its header, is a person's of the whole scan."""
        found = self.find(cases.values(), tag)
        return {case_id for case_id, paths in found.items() if len(paths) == 1 and self._fit(cases[case_id], paths[0])}

    def _fit(self, case: Case, path: Path) -> bool:
        if not case.fetched or _is_seg(case, path):
            return True
        state = exact_stamp_of(path), case.cache_key
        if self._fits.get(path, (None,))[0] != state:
            try:
                header = read_header(path)
                sequence_under(header, case.grids)
                is_whole = not _is_prediction(path, header.notes) and "checked" not in header.notes
                self._fits[path] = state, is_whole and self.is_on_scan(case, header.notes)
            except Refusal:
                self._fits[path] = state, False
        return self._fits[path][1]

    def is_on_scan(self, case: Case, notes: Notes) -> bool:
        """Return what `was_drawn_on` does, without reading a scan whose digest is known."""
        return _names_a_scan_of(case, notes, lambda sequence: self.scan_digest(case, sequence))

    def scan_digest(self, case: Case, sequence: str, known: str | None = None) -> str:
        """Return the digest of one of the case's scans, and keep it. A caller who has just read it says it."""
        question = ("digest", case.cache_key, sequence)
        return self._memo.answer(question, lambda: known or case.read([sequence])[sequence].digest())

    def was_replaced_under(self, case: Case, path: Path) -> bool:
        """Return whether a label was drawn on a scan that the case no longer has."""
        with suppress(Refusal):
            return case.fetched and not self.is_on_scan(case, _notes(path))
        return False

    def read(self, case: Case, tag: str = FINAL, volumes: Mapping[str, Volume] | None = None) -> Label:
        """Returns a label, checked against its case. `volumes` spares reading the case's scans again."""
        paths = self.find([case], tag).get(case.id)
        if not paths:
            raise NotFound(f"{case.id} has no label with the tag {tag!r}.")
        if len(paths) > 1:
            raise Refusal(f"{case.id} has several labels: {', '.join(path.name for path in paths)}. Keep one.")
        while True:
            # A save between reading the header and the voxels would pair one label's slices with another's mask.
            stamp = stamp_of(paths[0])
            try:
                label = self._read(case, tag, paths[0], volumes)
            except Refusal:
                if stamp_of(paths[0]) == stamp:
                    raise
            else:
                if stamp_of(paths[0]) == stamp:
                    return label

    def _read(self, case: Case, tag: str, path: Path, volumes: Mapping[str, Volume] | None) -> Label:
        if _is_seg(case, path) and (seg := self._seg_of(case)):
            return label_of_seg(case, seg)
        notes = read_header(path).notes
        if tag == FINAL and _is_prediction(path, notes):
            raise Refusal(f"{path.name} is a model's prediction, not a person's label. Review it and submit it.")
        recorded = None if notes else self._recorded_legend(case, tag, path)
        fallback = recorded or (case.legend if case.legend_is_certain else None)
        named = case.aliases.get(fold_name(strip_label_word(split_name(path.name)[0])))
        corrected = stock_index.values_corrected(path) if tag.startswith(CORRECTION) and not notes else None
        numbering = self._numbering(case.task) if has_glioma_classes(case.task) and not (notes or fallback) else None
        label = read_label(
            path,
            possible_tasks(case),
            case.grids,
            drawn_on=named,
            fallback=fallback,
            possible=case.legend,
            corrected=corrected,
            own_values=bool(numbering and numbering.has_own_values(path)),
        )
        if label.checked is None and tag != FINAL and self.records.get(case.id, tag).checked_slices:
            raise Refusal(f"{tag}/{path.name} no longer says which slices were checked. Submit it again.")
        if not (was_drawn_on(case, label.notes, volumes) if volumes else self.is_on_scan(case, label.notes)):
            raise Conflict(f"The label of {case.id} was drawn on another scan. Was the scan replaced?")
        require_plausible(case, label, volumes)
        if label.unnamed and numbering:
            numbering.require_settled(path)
        return label

    def cache_key(self, case: Case, tag: str, path: Path) -> str:
        """Return a text that changes with all that reading a label depends on, but for the case's scans."""
        parts: list[object] = [tag, exact_stamp_of(path), self.records.get(case.id, tag).to_json(), case.legend]
        if has_glioma_classes(case.task) and not self._has_names(case, path):
            numbering = self._numbering(case.task)
            parts += [numbering.has_own_values(path), numbering.doubt(path)]
        return repr(parts)

    def _numbering(self, task: Task) -> Numbering:
        """Returns the numbering of the task's final labels whose values have no names."""
        cases, stamps = self._all_cases(), [stamp_of(folder / FINAL) for folder in self.folders]
        known = self._numberings.get(task.name)
        if not known or known[0] is not cases or known[1] != stamps:
            found = self.find((case for case in cases.values() if case.task is task), FINAL)
            labels = [(cases[case_id], paths[0]) for case_id, paths in found.items()]
            unnamed = [(case, path) for case, path in labels if not self._has_names(case, path)]
            known = self._numberings[task.name] = cases, stamps, Numbering(unnamed, self._memo)
        return known[2]

    def _has_names(self, case: Case, path: Path) -> bool:
        with suppress(Refusal):
            header = read_header(path)
            return bool(header.segments or header.notes or case.legend or self._recorded_legend(case, FINAL, path))
        return True

    def read_seg(self, case: Case, seg: Seg, *, checked: bool = False) -> Label:
        """Returns a DICOM segmentation as a person's label. They may have `checked` a draft that needed no change."""
        require_by_a_person(seg)
        label = label_of_seg(case, seg)
        given_out = {
            digest for (digest,) in self._database.read("SELECT digest FROM drafts WHERE case_id = ?", case.id)
        }
        if not checked and (
            label.volume.digest() in given_out or repeats_a_draft(case, seg, label, others_given_out=bool(given_out))
        ):
            raise Refusal(UNCHANGED_DRAFT)
        return label

    def note_draft(self, case: Case, draft: Label) -> None:
        """Remember a draft, so that it is known again if a viewer stores it as DICOM."""
        if case.study:
            self._database.write("REPLACE INTO drafts VALUES (?, ?)", case.id, draft.volume.digest())

    def save(
        self, case: Case, tag: str, label: Label, info: LabelRecord | Info, model_version: str | None = None
    ) -> None:
        """Store a label as it is or, with `model_version`, a prediction. People's work comes through `Submissions`."""
        record = info if isinstance(info, LabelRecord) else LabelRecord.from_json(info)
        if model_version and tag == FINAL:
            raise Conflict("A prediction cannot be stored as `final`, which is for labels that a person has checked.")
        if label.checked is not None and tag == FINAL:
            raise Conflict("A partly checked label cannot be stored as `final`.")
        series = case.sequences[label.sequence].series
        changing = self.transactions.changing() if model_version else self._making_way(case, tag, record.author)
        with self._stage(case, label, record, model_version) as (file, record), changing as change:
            require_not_deleted(change.connection, case.id)
            replaced = self._filed_under_id(case, tag)
            if model_version and any(self._is_by_a_person(path, tag) for path in replaced):
                raise Conflict(f"{case.id} has a person's label under {tag!r}; a prediction cannot replace it.")
            for path in replaced:
                if not self._is_draft(path):
                    self._keep(change, case, tag, path, LabelRecord())
            if not model_version:
                self._keep(change, case, tag, file, record, again=True)
            self._put(change, case, tag, file, record)
            if tag in (FINAL, PARTIAL) and series:
                # A series that arrives later must not take the place of the one that was labelled.
                record_choice(change.connection, series.study_uid, label.sequence, series.uid)

    def _put(self, change: FileTransaction, case: Case, tag: str, file: Path, record: LabelRecord) -> None:
        change.put(file, self._folder / tag / f"{case.id}.nii.gz", self._filed_under_id(case, tag))
        self.records.put(change.connection, case.id, tag, record)

    def _keep(
        self, change: FileTransaction, case: Case, tag: str, file: Path, record: LabelRecord, *, again: bool = False
    ) -> None:
        """Add a file to the history, where it is named by its content."""
        if file.exists():
            kept = self._history / f"{sha256(file)}{split_name(file.name)[1]}"
            if not kept.exists():
                change.put(file, kept)
            self.records.add_to_history(change.connection, (case.id, tag), kept.name, record, again=again)

    def keep_in_history(self, case: Case, tag: str, label: Label, record: LabelRecord) -> None:
        with self._stage(case, label, record, None) as staged, self.transactions.changing() as change:
            require_not_deleted(change.connection, case.id)
            self._keep(change, case, tag, *staged)

    @contextmanager
    def _stage(
        self, case: Case, label: Label, record: LabelRecord, model_version: str | None
    ) -> Iterator[tuple[Path, LabelRecord]]:
        """Write the label to a temporary file, and yield that with the completed record."""
        digest = self.scan_digest(case, label.sequence)
        # An empty draft may still say that it is only an outline.
        classes = label.notes["labels"] if model_version else label.names
        notes = Notes(labels=classes, scan=(label.sequence, digest), model_version=model_version)
        names = [{"name": name, "idx": value} for name, value in names_for_slicer(label.task, classes).items()]
        series = case.sequences[label.sequence].series
        if label.checked is not None:
            if not (planes := canonical_planes(Volume(label.checked, label.volume.grid))):
                raise Refusal("The checked part of a label must be whole slices of its scan.")
            notes["checked"] = planes
        record = replace(
            record,
            saved_at=now("milliseconds"),
            reviewed_at=time.time() if record.status else None,
            model_version=model_version,
            sequence=label.sequence,
            SeriesInstanceUID=series.uid if series else None,
            checked_slices=checked_count(notes),
            extra=record.extra | {"label_info": names},
            nullable=record.nullable | {"model_version"},
        )
        self._history.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._history, prefix=UNFINISHED) as folder:
            write_volume(file := Path(folder, "label.nii.gz"), label.volume, notes)
            yield file, record

    @contextmanager
    def _making_way(self, case: Case, tag: str, next_author: str) -> Iterator[FileTransaction]:
        """Begin a change that sets the present label aside, if it is another person's or approved."""
        while True:
            before, copy = self.records.get(case.id, tag), None
            with ExitStack() as stack:
                if tag in (FINAL, PARTIAL) and (before.author != next_author or before.status == APPROVED):
                    # One that cannot be read stays in the history.
                    with suppress(Refusal):
                        copy = stack.enter_context(self._stage(case, self.read(case, tag), before, None))
                change = stack.enter_context(self.transactions.changing())
                # Copying takes too long to hold the lock for, so a verdict or a label may have come meanwhile.
                if self.records.get(case.id, tag) == before:
                    if copy:
                        self._set_aside(change, case, *copy, before)
                    yield change
                    return

    def _set_aside(self, change: FileTransaction, case: Case, file: Path, copy: LabelRecord, was: LabelRecord) -> None:
        tags = (f"{SET_ASIDE}{number}" for number in itertools.count(1))
        free = next(tag for tag in tags if fold_name(case.id) not in self.files(tag))
        as_it_was = replace(
            copy, saved_at=was.saved_at or "", reviewed_at=was.reviewed_at, model_version=was.model_version
        )
        self._put(change, case, free, file, as_it_was)

    def remove(self, case: Case, tag: str) -> bool:
        """Withdraw a label; its history stays. False if nothing is filed under the case's id."""
        with self.transactions.changing() as change:
            paths = self._filed_under_id(case, tag)
            for path in paths:
                self._keep(change, case, tag, path, LabelRecord())
                change.delete(path)
            self.records.remove(change.connection, case.id, tag)
        return bool(paths)

    def history(self, case: Case, tag: str) -> list[Info]:
        """Returns every version as clients see it, oldest first, each with its `file`."""
        return [entry | {"file": str(self._history / entry["file"])} for entry in self.records.history(case.id, tag)]

    def all_info(self) -> dict[tuple[str, str], Info]:
        return {key: record.to_json() for key, record in self.records.all().items()}

    def info(self, case: Case, tag: str) -> Info:
        """Returns a label's record as clients see it."""
        return self.records.get(case.id, tag).to_json()

    def update_info(self, case: Case, tag: str, sent: Info) -> None:
        with self._database.writing() as connection:
            self.records.put(connection, case.id, tag, self.records.get(case.id, tag).updated(sent))

    def _filed_under_id(self, case: Case, tag: str) -> list[Path]:
        return self._files_in(self._folder / tag).get(fold_name(case.id), [])

    @staticmethod
    def _is_draft(path: Path) -> bool:
        return bool(_notes(path).get("model_version"))

    def _is_by_a_person(self, path: Path, tag: str) -> bool:
        # Other MONAI Label tools file their predictions under the draft tag, unmarked.
        return not self._is_draft(path) and (tag != DRAFT or bool(_notes(path)))

    def _recorded_legend(self, case: Case, tag: str, path: Path) -> Legend | None:
        """Return the names that a server kept for a file which has none of its own."""
        # Editing one of this store's files in another program drops the names in its header.
        if path.parent.parent in self.folders and (names := self.records.get(case.id, tag).extra.get("label_info")):
            return slicer_legend(names)
        return record.legend if (record := stock_index.record_of(path)) else None


def _is_seg(case: Case, path: Path) -> bool:
    return any(path == seg.file.path for seg in case.segs)


def _is_prediction(path: Path, notes: Notes) -> bool:
    return bool(notes.get("model_version")) if notes else stock_index.is_prediction(path)


def _notes(path: Path) -> Notes:
    try:
        return read_header(path).notes
    except Refusal:
        # A damaged label can still be replaced or withdrawn.
        return {}
