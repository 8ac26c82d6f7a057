"""A DICOMweb archive as cases. A study is listed from metadata, and copied here when somebody opens it."""

import hashlib
import math
import random
import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from vessel_tumor.errors import ArchiveFault, Refusal
from vessel_tumor.imaging.dicom.instances import RECORD_VERSION
from vessel_tumor.imaging.dicom.records import Series
from vessel_tumor.imaging.dicom.series import Contents
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.names import UNKNOWN, find_spelling
from vessel_tumor.store.archive.corrections import Corrections
from vessel_tumor.store.archive.dicomweb import SERIES_UID, DicomWeb, Match, value
from vessel_tumor.store.archive.listing import SEG, ArchiveListing, ListedSeries, identity_in
from vessel_tumor.store.cases.assignment import TaskAssignment
from vessel_tumor.store.cases.case import Case, Source, Study
from vessel_tumor.store.cases.dicom_cases import LEFT_OUT, Choices, case_id, cases_of, studies_of, tasks_of, uid_as_name
from vessel_tumor.store.cases.dicom_index import DicomIndex
from vessel_tumor.store.cases.identity import Identity
from vessel_tumor.store.cases.listing import Listing, Stamp, list_files
from vessel_tumor.store.cases.series_choices import ChoiceStore
from vessel_tumor.store.database import Database
from vessel_tumor.store.files import replacing, unless_disk_is_full
from vessel_tumor.store.labels.store import LabelStore
from vessel_tumor.store.labels.tags import FINAL, PARTIAL
from vessel_tumor.store.task_files import TaskFiles
from vessel_tumor.tasks import Task

# One request looks its case up several times; the archive is asked once.
FRESH_SECONDS = 2
MOST_UNLABELLED_BYTES = 20 << 30
NOT_YET_KNOWN = Header(Grid((1, 1, 1), np.eye(4), measured=False), 1)
LEADING_UID = re.compile(r"\d[\d.]*(?![^_@])", re.ASCII)


class Archive:
    def __init__(
        self,
        url: str,
        folder: Path,
        database: Database,
        labels: LabelStore,
        corrections: Corrections,
        index: DicomIndex,
        tasks: TaskFiles,
    ) -> None:
        self.client = DicomWeb(url)
        self.corrections = corrections
        # Why the latest full listing failed, if it did.
        self.fault: Refusal | None = None
        self._folder, self._labels, self._index = folder, labels, index
        self._listing, self._choices = ArchiveListing(self.client, database), ChoiceStore(database)
        self._database, self._tasks = database, tasks
        self._asked: dict[str, float] = {}
        # By study: whom the archive named when its copies were last checked.
        self._named: dict[str, dict[str, Identity]] = {}
        self._contents: dict[str, tuple[Listing, Contents]] = {}
        self._built: dict[str, tuple[object, Study, list[Case]]] = {}
        self._syncing = threading.Lock()

    def state(self) -> tuple[object, Listing]:
        return self._listing.state(), list_files(self._folder)

    def studies_and_cases(self, copies: Listing, choices: Choices) -> tuple[list[Study], list[Case]]:
        built, assignment = {}, self._assignment()
        own: dict[str, dict[Path, Stamp]] = defaultdict(dict)
        for path, stamp in copies.items():
            own[path.parent.name][path] = stamp
        for uid, entries in self._listing.studies().items():
            here = own[uid_as_name(uid)]
            state, earlier = (entries, here, choices.get(uid, {}), assignment.tasks), self._built.get(uid)
            built[uid] = (
                earlier
                if earlier and earlier[0] == state
                else (state, *self._cases(entries, here, choices, assignment))
            )
        self._built = built
        return [study for _, study, _ in built.values()], [case for *_, cases in built.values() for case in cases]

    def _cases(
        self, entries: list[ListedSeries], copies: Listing, choices: Choices, assignment: TaskAssignment
    ) -> tuple[Study, list[Case]]:
        """Returns a study and its cases. A case is made from the copies only if all of its series are here."""
        study, cases = self._study(entries, copies, choices, assignment), []
        whole = {case.task.name: case for case in cases_of(study)}
        for task in tasks_of(study):
            if any(self._copy(entry) not in copies for entry in _needed(entries, study.chosen, task)):
                listed = {study.sequence_of(series) for series in study.series}
                sources = {
                    name: Source(self._folder, 0, NOT_YET_KNOWN, ()) for name in task.sequences if name in listed
                }
                cases += (
                    [Case(case_id(study.uid, task), task, sources, {}, study=study, fetched=False)] if sources else []
                )
            elif task.name in whole:
                cases.append(whole[task.name])
        return study, [replace(case, fixed_stamp=study.stamp) for case in cases]

    def sync(self, patience: float | None = None) -> None:
        """List every study, and import the corrections that are new, or as many as `patience` seconds allow."""
        if not self._syncing.acquire(timeout=patience or -1):
            return
        try:
            known, found = self._listing.studies(), self._listing.search_all()
            labelled, choices = self._labelled(), self._choices.all()
            due = self._listing.due_for_counting(known)
            # Another version of the reader may know a series that the last one passed over.
            reviewed = self._folder / f".listed-{RECORD_VERSION}"
            review = not reviewed.exists()
            faults = []
            for uid in (*found, *(known.keys() - found.keys())):
                record = partial(self._record, uid, found.get(uid, []), known.get(uid, []), labelled, choices)
                faults.append(self._attempt(uid, partial(record, recount=uid in due, review=review)))
            if review:
                with unless_disk_is_full():
                    self._folder.mkdir(parents=True, exist_ok=True)
                    reviewed.touch()
            deadline = time.monotonic() + (patience or math.inf)
            waiting = [uid for uid, entries in self._listing.studies().items() if self._has_new_segs(entries, choices)]
            # In another order each round, so that studies which always fail cannot use up its time.
            for uid in random.sample(waiting, len(waiting)):
                if time.monotonic() < deadline:
                    faults.append(self._attempt(uid, partial(self._fetch, uid, only_if_labelled=True)))
            self.fault = next(filter(None, faults), None)
            self._make_room()
        except ArchiveFault as fault:
            self.fault = fault
            raise
        finally:
            self._syncing.release()

    def _attempt(self, uid: str, work: Callable[[], object]) -> Refusal | None:
        """Returns the refusal that one study's work ends in, if any. Raises if the whole archive is down."""
        try:
            work()
        except Refusal as fault:
            self._listing.search_study(uid)
            return fault
        return None

    def bring(self, name: str, also: Collection[str] = ()) -> Study | None:
        """Copy the study of a case or a series here, with the series that `also` names by number or UID."""
        if not (leading := LEADING_UID.match(name)):
            return None
        if not (uid := self._listing.study_of(leading[0]) or self._listing.find_study(leading[0])):
            return None
        if time.monotonic() - self._asked.get(uid, -FRESH_SECONDS) >= FRESH_SECONDS:
            try:
                matches = self._listing.search_study(uid)
                known = self._listing.of_study(uid)
                self._record(uid, matches, known, self._labelled(), self._choices.all(), recount=True)
                self._renew_if_renamed(uid, matches)
            except ArchiveFault:
                if not self._listing.of_study(uid):
                    raise
            finally:
                self._asked[uid] = time.monotonic()
        return self._fetch(uid, also)

    def _renew_if_renamed(self, uid: str, matches: list[Match]) -> None:
        """Copy again the series whose patient the archive has corrected. It may do that and keep every UID."""
        named = {str(value(match, SERIES_UID)): identity_in(match) for match in matches}
        if named == self._named.get(uid):
            return
        entries = {entry.uid: entry for entry in self._listing.of_study(uid) if self._copy(entry).exists()}
        if entries:
            folder = self._folder / uid_as_name(uid)
            with FileLock(folder / ".lock"):
                study = self._study([*entries.values()], list_files(folder), self._choices.all(), self._assignment())
                copies = (series for series in study.series if series.frames and not series.unused)
                # The series of one study share their patient.
                if (copy := next(copies, None)) and any(one.contradicts(Identity.of(copy)) for one in named.values()):
                    outdated = [entry for entry in entries.values() if entry.uid in named]
                    if fault := self._download(outdated, again=True):
                        raise fault
        self._named[uid] = named

    def studies_now(self) -> set[str]:
        """Ask the archive for the UIDs of its studies."""
        return {*self._listing.search_all()}

    def series_now(self, study: str) -> set[str]:
        """Ask the archive for the UIDs of a study's MR series and segmentations."""
        return {value(match, SERIES_UID) for match in self._listing.search_study(study)}

    def seg_descriptions(self, study: str) -> list[str]:
        """Return the series descriptions of a study's segmentations, as last listed."""
        return [entry.description for entry in self._listing.of_study(study) if entry.modality == SEG]

    def _record(
        self,
        uid: str,
        matches: list[Match],
        known: list[ListedSeries],
        labelled: set[str],
        choices: Choices,
        *,
        recount: bool,
        review: bool = False,
    ) -> None:
        """Store a study's listing. With `review`, its unused series are looked into again."""
        trusted = [entry for entry in known if not review or entry.sequence != UNKNOWN or entry.modality == SEG]
        listed = self._listing.entries_of(uid, matches, trusted, recount=recount)
        # A label is worth little without its scans, so they stay as they were when the archive purges them.
        for old in known if uid_as_name(uid) in labelled else ():
            new, is_chosen = listed.get(old.uid), _is_chosen(old, known, choices.get(uid, {}))
            if new != old and old.modality != SEG and self._copy(old).exists():
                listed[old.uid] = new if new and new.instances > old.instances and not is_chosen else old
        if {*listed.values()} != {*known}:
            self._listing.record(uid, listed.values())

    def _labelled(self) -> set[str]:
        """Return the folder names of the studies that have a label."""
        return self._labels.studies_with_labels((FINAL, PARTIAL))

    def _copy(self, entry: ListedSeries) -> Path:
        return self._folder / uid_as_name(entry.study) / f"{uid_as_name(entry.uid)}-{entry.instances}.zip"

    def _has_new_segs(self, entries: list[ListedSeries], choices: Choices) -> bool:
        uid = entries[0].study
        chosen = choices.get(uid, {})
        has_segs = any(entry.modality == SEG for entry in entries)
        has_case = has_segs and any(_needed(entries, chosen, task) for task in self._tasks.all().values())
        return has_case and not self.corrections.has_read(uid, _seg_state(entries, chosen))

    def _fetch(self, uid: str, also: Collection[str] = (), *, only_if_labelled: bool = False) -> Study | None:
        if not (entries := self._listing.of_study(uid)):
            return None
        folder = self._copy(entries[0]).parent
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            folder.touch()
            entries, choices = self._listing.of_study(uid) or entries, self._choices.all()
            chosen, unread = choices.get(uid, {}), self._has_new_segs(entries, choices)
            segs = [entry for entry in entries if entry.modality == SEG and unread]
            faults = [self._download(segs)]
            drafts_only = not any(
                seg.may_be_label for seg in self._study(entries, list_files(folder), choices, self._assignment()).segs
            )
            if not (only_if_labelled and drafts_only):
                faults += [self._download(_needed(entries, chosen, task)) for task in self._tasks.all().values()]
                faults.append(self._download([one for one in entries if one.uid in also or str(one.number) in also]))
            study = self._study(entries, list_files(folder), choices, self._assignment())
            if unread:
                self.corrections.read_all(study)
                damaged = {file.path: reason for file, reason in self._contents[uid][1].skipped}
                for entry in segs:
                    self.corrections.settle(entry.uid, damaged.get(self._copy(entry)))
            if fault := next(filter(None, faults), None):
                raise fault
            if unread:
                self.corrections.mark_read(uid, _seg_state(entries, chosen))
            for stale in set(folder.glob("[!.]*.zip")) - set(map(self._copy, entries)):
                stale.unlink()
        return study

    def _download(self, entries: list[ListedSeries], *, again: bool = False) -> Refusal | None:
        """Download all of these series, or else none and return the reason."""
        try:
            with ExitStack() as finishing:
                for entry in entries:
                    if again or not self._copy(entry).exists():
                        unfinished = finishing.enter_context(replacing(self._copy(entry)))
                        self.client.download(entry.study, entry.uid, entry.instances, unfinished)
        except Refusal as fault:
            return fault
        return None

    def _assignment(self) -> TaskAssignment:
        return TaskAssignment.read(self._database, self._tasks.all())

    def _contents_of(self, uid: str, copies: Listing) -> Contents:
        if not (known := self._contents.get(uid)) or known[0] != copies:
            self._contents[uid] = known = copies, self._index.contents(copies)
        return known[1]

    def _study(
        self, entries: list[ListedSeries], copies: Listing, choices: Choices, assignment: TaskAssignment
    ) -> Study:
        uid = entries[0].study
        own = {path: copies[path] for path in map(self._copy, entries) if path in copies}
        contents = self._contents_of(uid, own)
        here = {series.uid for series in contents.series}
        elsewhere = [_as_series(entry) for entry in entries if entry.uid not in here and entry.modality != SEG]
        segs = [replace(seg, study_uid=uid) for seg in contents.segs]
        series = [replace(series, study_uid=uid) for series in contents.series]
        study = next(iter(studies_of([*series, *elsewhere], segs, choices, assignment)), Study(uid, (), (), {}))
        stamp = _state([entry for entry in entries if entry.modality != SEG], study.chosen)
        return replace(study, in_archive=True, stamp=stamp)

    def _make_room(self) -> None:
        """Delete the copies of unlabelled studies that the archive has dropped, or that were opened longest ago."""
        listed, labelled = set(map(uid_as_name, self._listing.studies())), self._labelled()
        used = 0
        for folder in sorted(self._folder.glob("[!.]*"), key=lambda folder: -folder.stat().st_mtime):
            if folder.name not in labelled:
                used += sum(stamp[0] for stamp in list_files(folder).values() if stamp)
                if used > MOST_UNLABELLED_BYTES or folder.name not in listed:
                    shutil.rmtree(folder, ignore_errors=True)


def _state(entries: list[ListedSeries], chosen: Mapping[str, str]) -> str:
    return hashlib.sha256(repr((entries, sorted(chosen.items()))).encode()).hexdigest()[:32]


def _seg_state(entries: list[ListedSeries], chosen: Mapping[str, str]) -> str:
    """Returns what decides whether a study's segmentations count: its series, the choices, and the reader."""
    return f"{_state(entries, chosen)} {RECORD_VERSION}"


def _is_chosen(entry: ListedSeries, entries: list[ListedSeries], chosen: Mapping[str, str]) -> bool:
    """Returns whether a series is chosen, or may be a slab of a chosen volume, whose UID no archive lists."""
    listed = (None, LEFT_OUT, *(other.uid for other in entries))
    return entry.uid in chosen.values() or chosen.get(entry.sequence) not in listed


def _needed(entries: list[ListedSeries], chosen: Mapping[str, str], task: Task) -> list[ListedSeries]:
    named = {uid: sequence for sequence, uid in chosen.items()}
    spellings = TaskAssignment({task.name: task}).spellings
    named = {entry.uid: found[1] for entry in entries if (found := find_spelling(entry.description, spellings))} | named
    return [entry for entry in entries if named.get(entry.uid, entry.sequence) in task.sequences]


def _as_series(entry: ListedSeries) -> Series:
    unused = entry.unused or "The archive's files for it cannot be read."
    return Series(
        entry.uid, entry.study, entry.number, entry.description, entry.sequence, unused, None, (), None, False, ()
    )
