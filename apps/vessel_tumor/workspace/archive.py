"""A DICOMweb archive as cases. A study is listed from metadata, and copied here when somebody opens it."""

import hashlib
import re
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from vessel_tumor.errors import ArchiveFault, Refusal
from vessel_tumor.imaging.dicom.records import Series
from vessel_tumor.imaging.dicom.series import Contents
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.names import UNKNOWN
from vessel_tumor.tasks import TASKS
from vessel_tumor.workspace.archive_listing import SEG, ArchiveListing, Entry
from vessel_tumor.workspace.cases import Case, Source, Study
from vessel_tumor.workspace.choices import ChoiceStore
from vessel_tumor.workspace.corrections import Corrections
from vessel_tumor.workspace.database import Database
from vessel_tumor.workspace.dicom_cases import Choices, case_id, cases_of, studies_of, uid_as_name
from vessel_tumor.workspace.dicom_index import DicomIndex
from vessel_tumor.workspace.dicomweb import DicomWeb, Match
from vessel_tumor.workspace.files import replacing
from vessel_tumor.workspace.labels import FINAL, LabelStore
from vessel_tumor.workspace.listing import Listing, list_files

# One request looks its case up several times; the archive is asked once.
FRESH_SECONDS = 2
MOST_UNLABELLED_BYTES = 20 << 30
NOT_YET_KNOWN = Header(Grid((1, 1, 1), np.eye(4), measured=False), 1)
LEADING_UID = re.compile(r"\d[\d.]*(?![^_@])", re.ASCII)


class Archive:
    def __init__(self, url: str, folder: Path, database: Database, labels: LabelStore, index: DicomIndex) -> None:
        self.client = DicomWeb(url)
        self.corrections = Corrections(database, labels)
        # Why the latest full listing failed, if it did.
        self.fault: Refusal | None = None
        self._folder, self._labels, self._index = folder, labels, index
        self._listing, self._choices = ArchiveListing(self.client, database), ChoiceStore(database)
        self._asked: dict[str, float] = {}
        self._contents: dict[str, tuple[Listing, Contents]] = {}
        self._syncing = threading.Lock()

    def state(self) -> tuple[object, Listing]:
        return self._listing.state(), list_files(self._folder)

    def studies_and_cases(self, copies: Listing, choices: Choices) -> tuple[list[Study], list[Case]]:
        studies, cases = [], []
        for uid, entries in self._listing.studies().items():
            chosen = choices.get(uid, {})
            if all(self._copy(entry) in copies for entry in _needed(entries, chosen.values())):
                studies.append(self._study(entries, copies, choices))
                found = cases_of(studies[-1])
            else:
                found = list(self._listed_cases(entries, chosen))
            # So that a score stays valid while the study is not here.
            stamp = _state([entry for entry in entries if entry.modality != SEG], chosen)
            cases += [replace(case, fixed_stamp=stamp) for case in found]
        return studies, cases

    def sync(self, wait_seconds: float = -1) -> None:
        """List every study, and import the corrections that are new."""
        if not self._syncing.acquire(timeout=wait_seconds):
            return
        try:
            known, found = self._listing.studies(), self._listing.search_all()
            faults = [
                self._attempt(uid, partial(self._record, uid, found.get(uid, []), known.get(uid, [])))
                for uid in (*found, *(known.keys() - found.keys()))
            ]
            choices = self._choices.all()
            faults += [
                self._attempt(uid, partial(self._fetch, uid))
                for uid, entries in self._listing.studies().items()
                if self._has_new_segs(entries, choices)
            ]
            self.fault = next(filter(None, faults), None)
            self._make_room()
        except ArchiveFault as fault:
            self.fault = fault
            raise
        finally:
            self._syncing.release()

    def _attempt(self, uid: str, work: Callable[[], object]) -> Refusal | None:
        """One broken study must not hide the others, but an archive that is down ends the round."""
        try:
            work()
        except Refusal as fault:
            self._listing.search_study(uid)
            return fault
        return None

    def bring(self, name: str, also: Collection[str] = ()) -> Study | None:
        """Copy the study of a case or a series here, with the series that `also` names by number or UID.

        A study that is here already serves while the archive is down.
        """
        if not (leading := LEADING_UID.match(name)):
            return None
        if not (uid := self._listing.study_of(leading[0]) or self._listing.find_study(leading[0])):
            return None
        if time.monotonic() - self._asked.get(uid, -FRESH_SECONDS) >= FRESH_SECONDS:
            try:
                self._record(uid, self._listing.search_study(uid), self._listing.of_study(uid))
            except ArchiveFault:
                if not self._listing.of_study(uid):
                    raise
            finally:
                self._asked[uid] = time.monotonic()
        return self._fetch(uid, also)

    def _record(self, uid: str, matches: list[Match], known: list[Entry]) -> None:
        # A label is worth little without its scans, so they stay when the archive drops their study.
        if matches or not (known and uid_as_name(uid) in self._labelled()):
            self._listing.record(uid, matches, known)

    def _labelled(self) -> set[str]:
        """The folder names of the studies that have a label."""
        return {stem.partition("_")[0] for stem in self._labels.files(FINAL)}

    def _copy(self, entry: Entry) -> Path:
        return self._folder / uid_as_name(entry.study) / f"{uid_as_name(entry.uid)}-{entry.instances}.zip"

    def _has_new_segs(self, entries: list[Entry], choices: Choices) -> bool:
        uid = entries[0].study
        chosen = choices.get(uid, {})
        has_both = any(entry.modality == SEG for entry in entries) and _needed(entries, chosen.values())
        return bool(has_both) and not self.corrections.has_read(uid, _state(entries, chosen))

    def _fetch(self, uid: str, also: Collection[str] = ()) -> Study | None:
        if not (entries := self._listing.of_study(uid)):
            return None
        folder = self._copy(entries[0]).parent
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            folder.touch()
            entries, choices = self._listing.of_study(uid) or entries, self._choices.all()
            chosen, unread = choices.get(uid, {}), self._has_new_segs(entries, choices)
            segs = [entry for entry in entries if entry.modality == SEG and unread]
            self._download([*_needed(entries, (*also, *chosen.values())), *segs])
            for stale in set(folder.glob("[!.]*.zip")) - set(map(self._copy, entries)):
                stale.unlink()
            study = self._study(entries, list_files(folder), choices)
            if unread:
                self.corrections.read_all(study, _state(entries, chosen))
                damaged = {file.path: reason for file, reason in self._contents[uid][1].skipped}
                for entry in segs:
                    self.corrections.settle(entry.uid, damaged.get(self._copy(entry)))
        return study

    def _download(self, entries: list[Entry]) -> None:
        """All of them or none."""
        with ExitStack() as finishing:
            for entry in entries:
                if not self._copy(entry).exists():
                    unfinished = finishing.enter_context(replacing(self._copy(entry)))
                    self.client.download(entry.study, entry.uid, entry.instances, unfinished)

    def _study(self, entries: list[Entry], copies: Listing, choices: Choices) -> Study:
        uid = entries[0].study
        own = {path: copies[path] for path in map(self._copy, entries) if path in copies}
        if uid not in self._contents or self._contents[uid][0] != own:
            self._contents[uid] = own, self._index.contents(own)
        contents = self._contents[uid][1]
        here = {series.uid for series in contents.series}
        elsewhere = [_as_series(entry) for entry in entries if entry.uid not in here and entry.modality != SEG]
        segs = [replace(seg, study_uid=uid) for seg in contents.segs]
        series = [replace(series, study_uid=uid) for series in contents.series]
        study = next(iter(studies_of([*series, *elsewhere], segs, choices)), Study(uid, (), (), {}))
        return replace(study, in_archive=True)

    def _listed_cases(self, entries: list[Entry], chosen: Mapping[str, str]) -> Iterator[Case]:
        study = Study(entries[0].study, tuple(map(_as_series, entries)), (), chosen, in_archive=True)
        present = {study.sequence_of(series) for series in study.series}
        for task in TASKS.values():
            if sources := {
                name: Source(self._folder, 0, NOT_YET_KNOWN, ()) for name in task.sequences if name in present
            }:
                yield Case(case_id(study.uid, task), sources, {}, study=study, fetched=False)

    def _make_room(self) -> None:
        """Delete the copies of unlabelled studies that the archive has dropped, or that were opened longest ago."""
        listed, labelled = set(map(uid_as_name, self._listing.studies())), self._labelled()
        used = 0
        for folder in sorted(self._folder.glob("[!.]*"), key=lambda folder: -folder.stat().st_mtime):
            if folder.name not in labelled:
                used += sum(stamp[0] for stamp in list_files(folder).values() if stamp)
                if used > MOST_UNLABELLED_BYTES or folder.name not in listed:
                    shutil.rmtree(folder, ignore_errors=True)


def _state(entries: list[Entry], chosen: Mapping[str, str]) -> str:
    return hashlib.sha256(repr((entries, sorted(chosen.items()))).encode()).hexdigest()[:32]


def _needed(entries: list[Entry], named: Collection[str]) -> list[Entry]:
    return [
        entry
        for entry in entries
        if entry.modality != SEG and (entry.sequence != UNKNOWN or entry.uid in named or str(entry.number) in named)
    ]


def _as_series(entry: Entry) -> Series:
    unused = entry.unused or "The archive's files for it cannot be read."
    return Series(
        entry.uid, entry.study, entry.number, entry.description, entry.sequence, unused, None, (), None, False, ()
    )
