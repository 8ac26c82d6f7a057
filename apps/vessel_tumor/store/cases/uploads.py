"""Scans that clients add to the studies: the name that each is stored under, and the case that it may join."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.formats import read_scan, split_name
from vessel_tumor.imaging.geometry import Volume, same_voxels
from vessel_tumor.imaging.names import fold_name, parse_name
from vessel_tumor.imaging.same_head import show_one_head
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.cases.catalog import Catalog
from vessel_tumor.store.cases.deleted import DELETED, DeletionMarks, Deletions
from vessel_tumor.store.cases.studies import Studies
from vessel_tumor.store.database import Database
from vessel_tumor.store.files import copy_durably, safe_name, sha256
from vessel_tumor.store.labels.store import LabelStore
from vessel_tumor.store.stored_files import StoredFiles
from vessel_tumor.tasks import stands_alone

# Slicer names a DICOM volume by its series' number and description, which many patients share.
_SERIES_TITLE = re.compile(r"\d+: ")
_NUMBERED = re.compile(r"_upload(\d+)$")
MOST_NUMBERS_TRIED = 100


def file_stem(title: str) -> str:
    """Return a volume's title as a file's name. A series' description may hold a slash."""
    return safe_name(title.replace("/", "_") if _SERIES_TITLE.match(title) else title)


def holds(view: View, volume: Volume) -> bool:
    """Return whether the volume is the view's own scan, or with no sequence chosen, any of the case's."""
    names = [view.chosen] if view.chosen else view.case.sequences
    alike = [name for name in names if same_voxels(view.case.grids[name], volume.grid)]
    return bool(alike) and any(own.digest() == volume.digest() for own in view.case.read(alike).values())


def _of_deleted(scans: list[Path], marks: DeletionMarks) -> Iterator[Path]:
    for scan in scans:
        stem = split_name(scan.name)[0]
        with suppress(Refusal):
            if marks.has("stem", stem) or marks.has("case", parse_name(stem).patient):
                yield scan


TRASH = StoredFiles("trash/*/*", backup=True, of_patients=_of_deleted)


class Uploads:
    def __init__(self, studies: Studies, labels: LabelStore, database: Database) -> None:
        self._studies, self._labels, self._database = studies, labels, database
        self._parse = partial(parse_name, spellings=studies.at_hand.assignment.spellings)

    def add(self, title: str, file: Path, *, same_patient: bool = False) -> View:
        """Store a scan under its title or, if that is another scan's, under a numbered one.

        It joins a case of the same name only if it shows the same head, or the sender vouches for the `same_patient`.
        Sending a stored scan again changes nothing.
        """
        stem = file_stem(title)
        header, channels = read_scan(file)
        if self._parse(stem).is_label or header.segments or header.notes:
            raise Refusal(f"{title!r} is a label, or named like one. Submit labels to /datastore/label.")
        volumes = [Volume(channels[..., index], header.grid) for index in range(header.channels)]
        if any(Deletions(self._database).has("voxels", volume.digest()) for volume in volumes):
            raise Refusal(f"{title!r} cannot be stored. {DELETED}")
        extension, checksum = split_name(file.name)[1].removeprefix(".seg"), sha256(file)
        with self._studies.lock:
            before = self._studies.refresh()
            if stored := self._stored_copy(before, stem, volumes, checksum):
                return stored
            for name in self._names_for(stem):
                target = self._studies.writable_root / f"{name}{extension}"
                if self._is_free(before, target, file, None if same_patient else volumes[0]):
                    self._store(file, target, checksum)
                    return _view_of(self._studies.refresh(), target)
        raise Conflict(f"A scan named {title!r} would change another case. Rename it, and upload it again.")

    def _stored_copy(self, catalog: Catalog, stem: str, volumes: list[Volume], checksum: str) -> View | None:
        copies = self._database.read("SELECT path FROM uploads WHERE sha256 = ?", checksum)
        stems = (split_name(path)[0] for (path,) in copies)
        for name in (stem, *(name for name in stems if _NUMBERED.sub("", name) == stem)):
            try:
                view = catalog.view(name)
                if any(holds(view, volume) for volume in volumes):
                    return view
            except Refusal:
                continue
        return None

    def _names_for(self, stem: str) -> Iterator[str]:
        """Yield an upload's possible names: its own, if that says whose it is; the latest namesake's; and new ones."""
        name = self._parse(stem)
        is_one_of_several = not stands_alone(name.sequence)
        if not _SERIES_TITLE.match(stem) and (name.patient or not is_one_of_several):
            yield stem
        latest = 0
        for (path,) in self._database.read("SELECT path FROM uploads"):
            other = split_name(path)[0]
            if (number := _NUMBERED.search(other)) and self._parse(other[: number.start()]).patient == name.patient:
                latest = max(latest, int(number[1]))
        # Removed and deleted uploads keep their numbers, so several may have to be passed over.
        for count in range(max(latest, 1), latest + MOST_NUMBERS_TRIED):
            yield f"{stem}_upload{count}"

    def _is_free(self, before: Catalog, target: Path, file: Path, volume: Volume | None) -> bool:
        """Return whether the scan can lie at `target`: it joins no other patient, takes no label and harms no case."""
        stem = split_name(target.name)[0]
        names = {fold_name(stem), fold_name(self._parse(stem).patient)}
        if os.path.lexists(target) or before.knows(stem) or names & self._orphaned_labels(before):
            return False
        after = self._studies.tried_with(target, file)
        if skipped := next((skipped for skipped in after.skipped if skipped.path == target), None):
            is_namesake = any(target in group.files and len(group.files) > 1 for group in after.groups.values())
            if is_namesake or (skipped.reason == DELETED and _NUMBERED.search(stem)):
                return False
            raise Refusal(f"{stem!r} cannot be stored. {skipped.reason}")
        for old in (case for case in before.cases.values() if not case.study):
            new = after.cases.get(old.id)
            if not new or new.label_file != old.label_file or not old.sequences.keys() <= new.sequences.keys():
                return False
        joined = before.cases.get(_view_of(after, target).case.id)
        if joined and volume:
            return any(show_one_head(own, volume) for own in joined.read().values())
        return True

    def _orphaned_labels(self, catalog: Catalog) -> set[str]:
        """Return the folded names of the labels whose scans are gone. They must not pass to a new one."""
        stems = {stem for tag in self._labels.tags() for stem in self._labels.files(tag)}
        return stems - {fold_name(case_id) for case_id in catalog.cases}

    def _store(self, file: Path, target: Path, checksum: str) -> None:
        with self._database.writing() as connection:
            if os.path.lexists(target):
                raise Conflict(f"Another program has just stored a file named {target.name!r}. Upload it again.")
            copy_durably(file, target)
            connection.execute("REPLACE INTO uploads VALUES (?, ?)", (target.name, checksum))

    def remove(self, case: Case, trash: Path) -> None:
        """Move an uploaded case's files to `trash`."""
        files = {source.path for source in case.sequences.values()}
        with self._studies.lock:
            with self._database.writing() as connection:
                for path in files:
                    connection.execute("DELETE FROM uploads WHERE path = ?", (path.name,))
                    copy_durably(path, trash / path.name)
                connection.execute("DELETE FROM case_info WHERE case_id = ?", (case.id,))
                for path in files:
                    path.unlink()
            self._studies.refresh()

    def includes(self, case: Case) -> bool:
        """Return whether all of a case's scans were uploaded, and are still as they came."""
        checksums = self._studies.uploaded_files()
        sources = case.sequences.values()
        return not case.study and all(checksums.get(source.path) == sha256(source.path) for source in sources)


def _view_of(catalog: Catalog, path: Path) -> View:
    """Return the case that a file belongs to, on that file's sequence if it is one of several."""
    case_id, group = next(entry for entry in catalog.groups.items() if path in entry[1].files)
    return View(catalog.cases[case_id], group.files[path] if group.is_prefix else None)
