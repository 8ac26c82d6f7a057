"""The studies folder as it is now, and the scans that clients add to it."""

import json
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vessel_tumor.errors import ArchiveFault, Conflict, NotFound, Refusal
from vessel_tumor.imaging.formats import read_scan, split_name
from vessel_tumor.imaging.geometry import Volume, same_voxels
from vessel_tumor.imaging.names import parse_name
from vessel_tumor.workspace.cases import Case, Study, View, task_of
from vessel_tumor.workspace.catalog import Catalog
from vessel_tumor.workspace.choices import ChoiceStore
from vessel_tumor.workspace.database import Database
from vessel_tumor.workspace.deleted import NOBODY, Deletions
from vessel_tumor.workspace.dicom_cases import requested_choices
from vessel_tumor.workspace.dicom_index import DicomIndex
from vessel_tumor.workspace.discovery import Discovery
from vessel_tumor.workspace.files import copy_durably, safe_name, sha256, unless_disk_is_full
from vessel_tumor.workspace.listing import HeaderCache, Listing, Stamp, list_files, stamp_of

if TYPE_CHECKING:
    from vessel_tumor.workspace.archive import Archive

# A listing is reused for this many times as long as it took, so a large archive is not walked on every request.
REST_FACTOR = 20
# Up to this many files are listed afresh every time.
FEW_FILES = 500
RENAME = "In Slicer, rename the volume, press Upload Volume, then submit."


class Studies:
    def __init__(
        self,
        root: Path,
        database: Database,
        workspace: Path,
        index: DicomIndex,
        elsewhere: "Path | Archive | None" = None,
    ) -> None:
        """Scans may also lie `elsewhere`: in a zip, or in an archive."""
        self.root = root
        self._database, self._choices = database, ChoiceStore(database)
        self._workspace, self._index, self._deletions = workspace, index, Deletions(database)
        self._zip = elsewhere if isinstance(elsewhere, Path) else None
        self._archive = None if isinstance(elsewhere, Path) else elsewhere
        self._state: object = None
        self._deleted = NOBODY
        self._headers = HeaderCache()
        self._lock = threading.RLock()
        self._listing: Listing | None = None
        self._fresh_until, self._is_large = 0.0, False
        self._polled: Listing | None = None
        self._next_poll = self._walked_at = 0.0
        self._catalog = self.refresh()

    @property
    def catalog(self) -> Catalog:
        return self._catalog if time.monotonic() < self._fresh_until else self.refresh()

    @property
    def last_catalog(self) -> Catalog:
        """Never waits for a large folder to be walked, so it lacks the files that came since someone did."""
        return self._catalog if self._is_large else self.refresh()

    @property
    def at_hand(self) -> Catalog:
        """For background work, which leaves looking at the folder to `poll`."""
        return self._catalog

    def poll(self) -> None:
        """Take in new files once they have stopped coming: a case's id depends on its neighbours, and is kept."""
        if self._deletions.marks() != self._deleted:
            self.refresh()
        if (started := time.monotonic()) < self._next_poll:
            return
        listing, before = self._walk(), self._polled
        self._polled, self._next_poll = listing, time.monotonic() + REST_FACTOR * (time.monotonic() - started)
        if self._archive or listing == before != self._listing:
            self.refresh()

    def _walk(self) -> dict[Path, Stamp]:
        return list_files(self.root, self._workspace) | ({self._zip: stamp_of(self._zip)} if self._zip else {})

    def refresh(self) -> Catalog:
        asked = time.monotonic()
        with self._lock:
            # Those who waited for one walk share the next.
            if self._walked_at > asked:
                return self._catalog
            started = time.monotonic()
            listing, choices, deleted = self._walk(), self._choices.all(), self._deletions.marks()
            listed, copies = self._archive.state() if self._archive else (None, dict[Path, Stamp]())
            took = time.monotonic() - started
            if (state := (listing, choices, listed, copies, deleted)) != self._state:
                discovery = Discovery(
                    self.root, listing, self._headers, index=self._index, choices=choices, deleted=deleted
                )
                archived = self._archive.studies_and_cases(copies, choices) if self._archive else ((), ())
                self._state = None
                with unless_disk_is_full():
                    self._take_in(discovery, archived)
                    self._state = state
                self._listing, self._deleted = listing, deleted
            # Until the ids are stored, every request tries again: no label may be filed under one that can change.
            self._is_large = self._state is not None and len(listing) + len(copies) > FEW_FILES
            self._walked_at = started
            self._fresh_until = time.monotonic() + (took * REST_FACTOR if self._is_large else 0)
            return self._catalog

    def _take_in(self, discovery: Discovery, archived: tuple[Sequence[Study], Sequence[Case]]) -> None:
        with self._database.writing() as connection:
            remembered = dict(connection.execute("SELECT key, id FROM case_ids"))
            self._catalog = Catalog(self.root, discovery, remembered, archived)
            # An id passes to another folder only when its own files are gone, as after a move.
            new = [entry for entry in self._catalog.ids.items() if entry[0] not in remembered]
            passed = {case_id.casefold() for _, case_id in new}
            stale = [(key,) for key, case_id in remembered.items() if case_id.casefold() in passed]
            connection.executemany("DELETE FROM case_ids WHERE key = ?", stale)
            connection.executemany("INSERT INTO case_ids VALUES (?, ?)", new)

    def view(self, name: str) -> View:
        """An archive's case is fetched first, with the corrections that it has by now."""
        try:
            if self._archive and self._archive.bring(name):
                return self.refresh().view(name)
        except ArchiveFault:
            # What failed may be another case of the study.
            with suppress(Refusal):
                if (view := self.refresh().view(name)).case.fetched:
                    return view
            raise
        with suppress(Refusal):
            view = self._catalog.view(name)
            if self._deletions.has("case", view.case.id):
                return self.refresh().view(name)
            # A draft is kept by its scans' stamps, so those must be the present ones.
            sources = view.case.sequences.values()
            if self._is_large and not view.case.study and all(stamp_of(one.path) == one.stamp for one in sources):
                return view
            if view.case.study:
                return self.catalog.view(name)
        return self.refresh().view(name)

    def fetched(self, case: Case) -> Case:
        return case if case.fetched else self.view(case.id).case

    def choose_series(self, name: str, text: str) -> Study:
        """Remember which series a study's sequences are, for every later draft and for training."""
        requested = requested_choices(text)
        if self._archive:
            self._archive.bring(name, requested.values())
        with self._lock:
            study = self._choices.choose(self.refresh().study(name), requested)
            self.refresh()
        return study

    def add(self, name: str, file: Path, *, id_has_label: bool) -> View:
        """Store an uploaded scan. Sending a stored scan again changes nothing; any other clash is refused."""
        name = safe_name(name)
        header, channels = read_scan(file)
        with self._lock:
            before = self.refresh()
            try:
                existing = before.view(name)
            except NotFound:
                pass
            except Refusal as refusal:
                raise Conflict(f"The name {name!r} is taken. {refusal} {RENAME}") from None
            else:
                if not any(
                    holds(existing, Volume(channels[..., index], header.grid)) for index in range(header.channels)
                ):
                    raise Conflict(f"Another scan is already stored as {name!r}, and stays. Use a new name. {RENAME}")
                return existing
            parsed = parse_name(name)
            if parsed.is_label or header.segments or header.notes:
                raise Refusal(f"{name!r} is a label, or named like one. Submit labels to /datastore/label.")
            if len(task_of(parsed.sequence).sequences) > 1 and not parsed.patient:
                raise Refusal(f"{name!r} does not say whose scan it is. Name it like patient7_{name}. {RENAME}")
            target = self.root / f"{name}{split_name(file.name)[1].removeprefix('.seg')}"
            if id_has_label or os.path.lexists(target):
                raise Conflict(f"A label or a file named {name!r} is already stored. Use a new name. {RENAME}")
            self._require_harmless(name, file, target, before)
            with self._database.writing() as connection:
                if os.path.lexists(target):
                    raise Conflict(f"A file named {name!r} is already stored. Use a new name.")
                copy_durably(file, target)
                connection.execute("REPLACE INTO uploads VALUES (?, ?)", (target.name, sha256(file)))
            return self.refresh().view(name)

    def _require_harmless(self, name: str, file: Path, target: Path, before: Catalog) -> None:
        """Try the upload out: it must become part of a case, and change no other case."""
        assert self._listing is not None
        headers = self._headers.with_stand_in(target, file)
        discovery = Discovery(
            self.root, {**self._listing, target: ()}, headers, index=self._index, deleted=self._deletions.marks()
        )
        after = Catalog(self.root, discovery, before.ids)
        if skipped := next((skipped for skipped in after.skipped if skipped.path == target), None):
            raise Refusal(f"{name!r} cannot be stored. {skipped.reason}")
        for old in (case for case in before.cases.values() if not case.study):
            new = after.cases.get(old.id)
            if not new or new.label_file != old.label_file or not old.sequences.keys() <= new.sequences.keys():
                raise Conflict(f"A scan named {name!r} would change the case {old.id}. Use a new name. {RENAME}")

    def remove(self, case: Case, trash: Path) -> None:
        """Move an uploaded case's files to `trash`."""
        files = {source.path for source in case.sequences.values()}
        with self._lock:
            with self._database.writing() as connection:
                for path in files:
                    connection.execute("DELETE FROM uploads WHERE path = ?", (path.name,))
                    copy_durably(path, trash / path.name)
                connection.execute("DELETE FROM case_info WHERE case_id = ?", (case.id,))
                for path in files:
                    path.unlink()
            self.refresh()

    def was_uploaded(self, case: Case) -> bool:
        uploads = {self.root / name: digest for name, digest in self._database.read("SELECT * FROM uploads")}
        return not case.study and all(
            uploads.get(source.path) == sha256(source.path) for source in case.sequences.values()
        )

    def all_info(self) -> dict[str, dict[str, Any]]:
        return {case_id: json.loads(info) for case_id, info in self._database.read("SELECT * FROM case_info")}

    def info(self, case: Case) -> dict[str, Any]:
        rows = self._database.read("SELECT info FROM case_info WHERE case_id = ?", case.id)
        return json.loads(rows[0][0]) if rows else {}

    def update_info(self, case: Case, info: dict[str, Any]) -> None:
        with self._database.writing() as connection:
            connection.execute("REPLACE INTO case_info VALUES (?, ?)", (case.id, json.dumps(self.info(case) | info)))


def holds(view: View, volume: Volume) -> bool:
    """Whether the volume is the view's own scan, or with no sequence chosen, any of the case's."""
    stored = view.case.read([view.chosen] if view.chosen else None).values()
    return any(same_voxels(own.grid, volume.grid) and own.digest() == volume.digest() for own in stored)
