"""The studies folder as it is now."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vessel_tumor.errors import ArchiveFault, Refusal
from vessel_tumor.store.cases.assignment import TaskAssignment
from vessel_tumor.store.cases.case import Case, Study, View
from vessel_tumor.store.cases.catalog import Catalog
from vessel_tumor.store.cases.deleted import NOBODY, Deletions
from vessel_tumor.store.cases.dicom_cases import cases_of, requested_choices, with_choices
from vessel_tumor.store.cases.dicom_index import DicomIndex
from vessel_tumor.store.cases.discovery import Discovery
from vessel_tumor.store.cases.listing import HeaderCache, Listing, Stamp, exact_stamp_of, list_files, stamp_of
from vessel_tumor.store.cases.series_choices import ChoiceStore
from vessel_tumor.store.database import Database
from vessel_tumor.store.files import unless_disk_is_full
from vessel_tumor.store.task_files import TaskFiles

if TYPE_CHECKING:
    from vessel_tumor.store.archive.mirror import Archive

# A listing is reused for this many times as long as it took, so a large archive is not walked on every request.
REST_FACTOR = 20
# Up to this many files are listed afresh every time.
FEW_FILES = 500


class Studies:
    def __init__(
        self,
        root: Path,
        writable_root: Path,
        database: Database,
        workspace: Path,
        index: DicomIndex,
        tasks: TaskFiles,
        elsewhere: "Path | Archive | None" = None,
    ) -> None:
        """Uploads lie under `writable_root`. Scans may also lie `elsewhere`: in a zip, or in an archive."""
        self.root, self.writable_root = root, writable_root
        self._database, self._choices = database, ChoiceStore(database)
        self._workspace, self._index, self._deletions = workspace, index, Deletions(database)
        self._zip = elsewhere if isinstance(elsewhere, Path) else None
        self._archive = None if isinstance(elsewhere, Path) else elsewhere
        self._tasks = tasks
        self._state: object = None
        self._deleted = NOBODY
        self._headers = HeaderCache()
        self.lock = threading.RLock()
        self._listing: Listing | None = None
        self._fresh_until, self._is_large = 0.0, False
        self._polled: Listing | None = None
        self._next_poll = self._walked_at = 0.0
        self._catalog = self.refresh()

    @property
    def catalog(self) -> Catalog:
        return self._catalog if time.monotonic() < self._fresh_until and self._has_present_tasks() else self.refresh()

    def _has_present_tasks(self) -> bool:
        return self._catalog.assignment.tasks is self._tasks.all()

    @property
    def last_catalog(self) -> Catalog:
        """The catalog without waiting for a large folder to be walked, so it may lack the newest files."""
        return self._catalog if self._is_large and self._has_present_tasks() else self.refresh()

    @property
    def at_hand(self) -> Catalog:
        """The catalog as last made, for background work, which leaves looking at the folder to `poll`."""
        return self._catalog

    def poll(self, pause: Callable[[], None] = lambda: None) -> None:
        """Take in new files once they have stopped coming: a case's id depends on its neighbours, and is kept."""
        if self._deletions.marks() != self._deleted or not self._has_present_tasks():
            self.refresh()
        if (started := time.monotonic()) < self._next_poll:
            return

        def pause_the_clock() -> None:
            nonlocal started
            paused = time.monotonic()
            pause()
            started += time.monotonic() - paused

        listing, before = self._walk(pause_the_clock), self._polled
        self._next_poll = time.monotonic() + REST_FACTOR * (time.monotonic() - started)
        # A second copy of every path would lengthen each garbage collection, for which all requests wait.
        self._polled = None if listing == self._listing else listing
        if self._archive or (listing == before and self._polled is not None):
            self.refresh()

    def _walk(self, pause: Callable[[], None] = lambda: None) -> dict[Path, Stamp]:
        listing = list_files(self.root, self._workspace, pause)
        if self.writable_root != self.root:
            listing |= list_files(self.writable_root)
        return listing | ({self._zip: stamp_of(self._zip)} if self._zip else {})

    def refresh(self) -> Catalog:
        asked = time.monotonic()
        with self.lock:
            # Those who waited for one walk share the next.
            if self._walked_at > asked:
                return self._catalog
            started = time.monotonic()
            listing, choices, deleted = self._walk(), self._choices.all(), self._deletions.marks()
            listed, copies = self._archive.state() if self._archive else (None, dict[Path, Stamp]())
            took = time.monotonic() - started
            if (state := (listing, choices, listed, copies, deleted, self._tasks.all())) != self._state:
                discoveries = self._discover(listing, self._headers)
                archived = self._archive.studies_and_cases(copies, choices) if self._archive else ((), ())
                self._state = None
                with unless_disk_is_full():
                    self._take_in(discoveries, archived)
                    self._state = state
                self._listing, self._deleted = listing, deleted
            # Until the ids are stored, every request tries again: no label may be filed under one that can change.
            self._is_large = self._state is not None and len(listing) + len(copies) > FEW_FILES
            self._walked_at = started
            self._fresh_until = time.monotonic() + (took * REST_FACTOR if self._is_large else 0)
            return self._catalog

    def _discover(self, listing: Listing, headers: HeaderCache, *new_uploads: Path) -> list[Discovery]:
        """Return the cases under each root."""
        assignment = TaskAssignment.read(self._database, self._tasks.all())
        labelled = {key for key, case_id in self.remembered_ids().items() if case_id in assignment.with_history}
        uploads = {*self.uploaded_files(), *new_uploads}
        listings = {self.root: listing}
        if self.writable_root != self.root:
            apart = {path: stamp for path, stamp in listing.items() if path.is_relative_to(self.writable_root)}
            listings = {self.root: {path: listing[path] for path in listing.keys() - apart}, self.writable_root: apart}
        choices, deleted = self._choices.all(), self._deletions.marks()
        return [
            Discovery(root, files, headers, (), self._index, choices, deleted, labelled, uploads, assignment)
            for root, files in listings.items()
        ]

    def remembered_ids(self) -> dict[str, str]:
        """Returns the ids that groups of files have been given, by the groups' keys."""
        return dict(self._database.read("SELECT key, id FROM case_ids"))

    def _take_in(self, discoveries: list[Discovery], archived: tuple[Sequence[Study], Sequence[Case]]) -> None:
        with self._database.writing() as connection:
            remembered = self.remembered_ids()
            self._catalog = Catalog(discoveries, remembered, archived)
            # An id passes to another folder only when its own files are gone, as after a move.
            new = [entry for entry in self._catalog.ids.items() if entry[0] not in remembered]
            passed = {case_id.casefold() for _, case_id in new}
            stale = [(key,) for key, case_id in remembered.items() if case_id.casefold() in passed]
            connection.executemany("DELETE FROM case_ids WHERE key = ?", stale)
            connection.executemany("INSERT INTO case_ids VALUES (?, ?)", new)
            stored, cases = self._catalog.assignment.stored, self._catalog.cases.values()
            moved = [(case.id, case.task.name) for case in cases if stored.get(case.id) != case.task.name]
            connection.executemany("REPLACE INTO case_tasks VALUES (?, ?)", moved)

    def view(self, name: str) -> View:
        """Returns the view that a name means. An archive's case is fetched first, with its corrections."""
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
            if self._deletions.has("case", view.case.id) or not self._has_present_tasks():
                return self.refresh().view(name)
            # A draft is kept by its scans' stamps, so those must be the present ones.
            sources = view.case.sequences.values()
            if self._is_large and not view.case.study and all(exact_stamp_of(one.path) == one.stamp for one in sources):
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
        with self.lock:
            study = self._choices.choose(self.refresh().study(name), requested)
            self.refresh()
        return study

    def view_with_series(self, name: str, text: str) -> View:
        """Return a case as it would be with this choice of series, which is not remembered."""
        requested, case_id = requested_choices(text), self.view(name).case.id
        if self._archive:
            self._archive.bring(name, requested.values())
        for case in cases_of(with_choices(self.refresh().study(name), requested)):
            if case.id == case_id:
                return View(case)
        raise Refusal("That choice leaves the case no sequence.")

    def uploaded_files(self) -> dict[Path, str]:
        """Return the files that clients sent, with their checksums."""
        return {self.writable_root / name: checksum for name, checksum in self._database.read("SELECT * FROM uploads")}

    def tried_with(self, target: Path, file: Path) -> Catalog:
        """Return the catalog as it would be if the file were uploaded to `target`."""
        assert self._listing is not None
        headers = self._headers.with_stand_in(target, file)
        discoveries = self._discover({**self._listing, target: ()}, headers, target)
        return Catalog(discoveries, self._catalog.ids)

    def all_info(self) -> dict[str, dict[str, Any]]:
        return {case_id: json.loads(info) for case_id, info in self._database.read("SELECT * FROM case_info")}

    def info(self, case: Case) -> dict[str, Any]:
        rows = self._database.read("SELECT info FROM case_info WHERE case_id = ?", case.id)
        return json.loads(rows[0][0]) if rows else {}

    def update_info(self, case: Case, info: dict[str, Any]) -> None:
        with self._database.writing() as connection:
            connection.execute("REPLACE INTO case_info VALUES (?, ?)", (case.id, json.dumps(self.info(case) | info)))
