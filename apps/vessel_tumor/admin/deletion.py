"""Deleting a patient. They are first marked as deleted, and the rest goes by the marks, so it can be repeated."""

import json
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from vessel_tumor.admin.patients import Patient
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.store.cases.deleted import DeletionMarks, Kind
from vessel_tumor.store.cases.listing import list_files, stamp_of
from vessel_tumor.store.cleanup import remove
from vessel_tumor.store.files import UNFINISHED, replacing, sha256
from vessel_tumor.store.labels import stock_index
from vessel_tumor.store.workspace import Workspace

# Any table's column of one of these names says whose the row is.
COLUMNS: dict[str, Kind] = {"case_id": "case", "study": "uid", "scan": "voxels"}
OTHER_COLUMNS: dict[str, tuple[str, Kind]] = {
    "case_ids": ("id", "case"),
    "uploads": ("path", "file"),
    "segs": ("uid", "uid"),
}
# By then, every request that began before a deletion has ended.
SETTLING_SECONDS = 600


@dataclass(frozen=True)
class Traces:
    # What this app wrote or was sent.
    files: list[Path]
    # The user's own scans and labels.
    own_files: list[Path]
    # Never deleted: files skipped beside those, files behind a linked folder, and zips that hold something else too.
    strays: list[Path]
    # By table, the rows' ids.
    rows: dict[str, list[int]]


def traces_of(workspace: Workspace, marks: DeletionMarks) -> Traces:
    root, folder = workspace.root, workspace.folder
    listing = list_files(root, folder)
    scans, sent = marks.files_among(listing, root, ("file",)), workspace.studies.uploaded_files()
    named = marks.files_among(sent, workspace.writable_root, ("file",))
    uploads = {file for file in named if file.exists() and sent[file] == sha256(file)}
    labels = {*_label_files(workspace, marks)}
    read_only = {file for file in labels if not file.is_relative_to(workspace.writable_root)}
    files = {*(labels - read_only), *uploads}
    for stored in workspace.stored_files():
        if stored.of_patients:
            files.update(stored.of_patients(stored.under(folder), marks))
    if isinstance(zipped := workspace.location, Path) and zipped != root:
        listing[zipped] = stamp_of(zipped)
    dicom = workspace.dicom_index.holding(marks, listing)
    theirs = (scans - uploads) | dicom.keys() | read_only
    own = {file for file in theirs if dicom.get(file, True) and file.parent.resolve().is_relative_to(root)}
    strays = marks.files_among(listing, root, ("stray",)) | (theirs - own)
    return Traces(sorted(files), sorted(own), sorted(strays), dict(_rows(workspace, marks)))


def _label_files(workspace: Workspace, marks: DeletionMarks) -> Iterator[Path]:
    cases = workspace.studies.at_hand.cases.values()
    # A file's name may have passed to another case since.
    others = {name for case in cases if not marks.has("case", case.id) for name in (case.id.casefold(), *case.aliases)}
    for file in (file for folder in workspace.labels.folders for file in folder.glob("*/*")):
        stem = re.sub(rf"^({re.escape(UNFINISHED)}|\.)[0-9a-f]{{8}}-", "", split_name(file.name)[0])
        if marks.has("stem", stem) and stem.casefold() not in others:
            yield file


def _purge(workspace: Workspace, *kinds: str) -> None:
    for files in workspace.stored_files():
        for path in files.under(workspace.folder) if files.purge in kinds else ():
            remove(path)


def _rows(workspace: Workspace, marks: DeletionMarks) -> Iterator[tuple[str, list[int]]]:
    read = workspace.database.read
    query = "SELECT t.name, c.name FROM sqlite_schema AS t, pragma_table_info(t.name) AS c WHERE t.type = 'table'"
    telling = {table: (column, COLUMNS[column]) for table, column in read(query) if column in COLUMNS}
    for table, (column, kind) in (telling | OTHER_COLUMNS).items():
        rows = read(f"SELECT rowid, {column} FROM {table}")
        # A segmentation's key may go on with the state of its files.
        if found := [row for row, key in rows if marks.has(kind, key.partition(" ")[0] if table == "segs" else key)]:
            yield table, found


def trained_on(workspace: Workspace, marks: DeletionMarks) -> list[tuple[str, str, str]]:
    """Return the task and id of each version that has learned from the patient, and how."""
    found = []
    for task in workspace.tasks.all().values():
        starter, learned = workspace.versions.starter(task), set[str]()
        for version in workspace.versions.all(task):
            card = version.card
            # Another server's p1 is another patient.
            ours = version != starter and not card.imported_as
            if any(marks.has("voxels", use.scan) or (ours and marks.has("case", use.case)) for use in card.trained_on):
                how = "trained on them"
            elif card.started_from in learned:
                how = f"started from {card.started_from}"
            elif any(marks.has("voxels", scan) for scan in card.seen):
                how = "started from a version that was trained on them"
            else:
                continue
            learned.add(card.id)
            found.append((task.name, card.id, how))
    return found


def delete(workspace: Workspace, patient: Patient, by: str, *, own_files: bool) -> None:
    """Delete a patient. It is refused while a trainer runs, which holds copies of its cases."""
    if own_files and not os.access(workspace.root, os.W_OK):
        raise Refusal("The studies are read-only, so their files cannot be deleted from here. Leave out --scans.")
    workspace.runs.displace_automatic()
    with workspace.no_deletion(), workspace.runs.exclusive(), ExitStack() as entries:
        detail = "with scans" if own_files else ""
        for case_id in patient.ids:
            entries.enter_context(workspace.audit.change(by, "deleted patient", case_id, detail))
        with workspace.database.writing() as connection:
            workspace.deletions.record(connection, patient.marks.digests)
            _drop_reports(connection, patient.ids)
        if own_files:
            _delete_own_files(workspace, patient.marks)
        _purge(workspace, "once", "again")
        _sweep(workspace, patient.marks)


def _drop_reports(connection: sqlite3.Connection, ids: list[str]) -> None:
    """Delete the records of runs whose notes name these cases."""
    named = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, ids))})(?![\w-])")
    for task, state in connection.execute("SELECT task, state FROM runs").fetchall():
        if named.search(json.dumps(json.loads(state), ensure_ascii=False)):
            connection.execute("DELETE FROM runs WHERE task = ?", (task,))


def _delete_own_files(workspace: Workspace, marks: DeletionMarks) -> None:
    traces = traces_of(workspace, marks)
    scans = [*traces.own_files, *(file for file in traces.files if file.parent == workspace.root)]
    for index in {file.with_name(stock_index.STOCK_INDEX) for file in scans}:
        if stock_index.entries_in(index.parent):
            content = json.loads(index.read_bytes())
            stems = {split_name(scan.name)[0] for scan in scans if scan.parent == index.parent}
            content["objects"] = {name: entry for name, entry in content["objects"].items() if name not in stems}
            with replacing(index) as partial:
                partial.write_text(json.dumps(content, indent=2), encoding="utf-8")
    for file in traces.own_files:
        file.unlink()
        # A folder is often named after its patient.
        with suppress(OSError):
            for folder in file.parents[: len(file.relative_to(workspace.root).parts) - 1]:
                folder.rmdir()


def _sweep(workspace: Workspace, marks: DeletionMarks) -> None:
    workspace.studies.refresh()
    # Rows go last, since they say which files are the patient's.
    with workspace.labels.transactions.changing() as change:
        traces = traces_of(workspace, marks)
        for file in traces.files:
            remove(file)
        for table, rows in traces.rows.items():
            change.connection.executemany(f"DELETE FROM {table} WHERE rowid = ?", [(row,) for row in rows])
    # Freed pages keep what they held.
    workspace.database.read("VACUUM")
    workspace.dicom_index.forget(marks)
    workspace.studies.refresh()


def follow_up(workspace: Workspace) -> None:
    """Delete what a server's requests have cached since, and finish a deletion that was cut off."""
    before = time.time() - SETTLING_SECONDS
    if (marks := workspace.deletions.unsettled(before)).digests:
        with suppress(Timeout), workspace.no_deletion().acquire(timeout=0):
            _purge(workspace, "again")
            for left in workspace.scratch.iterdir():
                # A later run's folder may be as old, and holds nothing of theirs.
                if left.name != "training" and (stamp := stamp_of(left)) and stamp[1] < before * 1e9:
                    remove(left)
            _sweep(workspace, marks)
            workspace.deletions.settle(before)
