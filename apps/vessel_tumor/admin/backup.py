"""All that cannot be made again, as one file, taken while the server runs."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from vessel_tumor.admin.bundles import Manifest, packing
from vessel_tumor.errors import Refusal
from vessel_tumor.store.cases import datasets
from vessel_tumor.store.cases.listing import list_files
from vessel_tumor.store.database import INDEX, LOCK_WAIT_SECONDS
from vessel_tumor.store.labels.stock_index import STOCK_INDEX
from vessel_tumor.store.locations import Location
from vessel_tumor.store.repair import check_databases
from vessel_tumor.store.workspace import Workspace

# The folders of a backup, and the name of studies that are one zip.
WORKSPACE, STUDIES, ZIP = "workspace", "studies", "studies.zip"


def kind_of(studies: Location) -> str:
    if isinstance(studies, str):
        return "archive"
    return "zip" if studies.suffix.lower() == ".zip" and not studies.is_dir() else "folder"


def back_up(workspace: Workspace, path: Path, *, scans: bool) -> Manifest:
    """Write a backup. With `scans`, it also holds every other file of the studies."""
    kind = kind_of(workspace.location)
    if scans and kind == "archive":
        raise Refusal("An archive has backups of its own. Its labelled studies are always included: leave out --scans.")
    workspace.require_outside(path)
    check_databases(workspace.folder)
    about = {"studies": kind, "scans": "included" if scans else "not included"}
    with workspace.no_deletion(), workspace.temporary_folder() as staging, packing(path, "backup", about) as packer:
        _snapshot(workspace, staging)
        for file in sorted(file for file in staging.rglob("*") if file.is_file()):
            packer.add(file.relative_to(staging).as_posix(), file)
        # These never change, and are listed after the index was copied, so that it names none that is missing.
        for name, file in _lasting_files(workspace, scans):
            if name.encode(errors="replace").decode() != name:
                raise Refusal(f"The name of {name!r} is not in UTF-8. Rename it.")
            # It may have been withdrawn meanwhile.
            with suppress(FileNotFoundError):
                if name not in packer.manifest.files:
                    packer.add(name, file)
    return packer.manifest


def _snapshot(workspace: Workspace, staging: Path) -> None:
    """Copy the labels and databases. Saves wait only for the labels that changed meanwhile, and the index."""
    labels, copies = workspace.writable_root / "labels", staging / STUDIES / "labels"
    copied = _mirror(labels, copies, {})
    with workspace.labels.transactions.changing():
        _mirror(labels, copies, copied)
        _copy_database(workspace.folder / INDEX, staging / WORKSPACE / INDEX)
    for files in workspace.stored_files():
        if files.backup == "database" and files.pattern != INDEX:
            for file in files.under(workspace.folder):
                _copy_database(file, staging / WORKSPACE / file.name)


def _mirror(source: Path, target: Path, copied: dict[Path, object]) -> dict[Path, object]:
    """Copy the files that changed since they were `copied`. Returns the state that each had before its copy."""
    states: dict[Path, object] = {}
    for file in list_files(source):
        with suppress(FileNotFoundError):
            status = file.stat()
            if copied.get(file) != (state := (status.st_ino, status.st_size, status.st_mtime_ns)):
                (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                copy.unlink(missing_ok=True)
                shutil.copy2(file, copy)
            states[file] = state
    for file in copied.keys() - states.keys():
        (target / file.relative_to(source)).unlink()
    return states


def _copy_database(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(source, LOCK_WAIT_SECONDS)) as live, closing(sqlite3.connect(target)) as copy:
        copy.execute("PRAGMA synchronous = OFF")
        live.backup(copy)


def _lasting_files(workspace: Workspace, scans: bool) -> Iterator[tuple[str, Path]]:
    root, folder = workspace.root, workspace.folder
    among_scans = {*workspace.studies.uploaded_files()}
    # Labels that came with the scans, and the files that say what their values mean.
    catalog = workspace.studies.refresh()
    among_scans |= {group.label for group in catalog.groups.values() if group.label}
    for case in catalog.cases.values():
        among_scans |= {*filter(None, [case.label_file]), *(seg.file.path for seg in case.segs if not seg.file.member)}
    listing, marks = list_files(root, folder), workspace.deletions.marks()
    deleted = marks.files_among(listing, root)
    deleted |= {file for file, alone in workspace.dicom_index.holding(marks, listing).items() if alone}
    if (outer := root.parent / datasets.FILE_NAME) in listing and root / outer.name not in listing:
        yield f"{STUDIES}/{outer.name}", outer
    for file in sorted(listing.keys() - deleted):
        wanted = scans or file in among_scans or file.name in (STOCK_INDEX, datasets.FILE_NAME)
        if wanted and file.is_relative_to(root) and file.is_file():
            yield f"{STUDIES}/{file.relative_to(root).as_posix()}", file
    if workspace.writable_root != root:
        yield from ((f"{STUDIES}/{file.name}", file) for file in sorted(workspace.studies.uploaded_files()))
        labels = workspace.labels
        shown = (file for tag in labels.tags() for files in labels.files(tag).values() for file in files)
        yield from ((f"{STUDIES}/labels/{file.parent.name}/{file.name}", file) for file in shown)
    if scans and isinstance(workspace.location, Path) and workspace.location != root:
        yield ZIP, workspace.location
    yield from _workspace_files(workspace)


def _workspace_files(workspace: Workspace) -> Iterator[tuple[str, Path]]:
    for files in workspace.stored_files():
        if files.backup and files.backup != "database":
            found = files.under(workspace.folder)
            for file in files.backup(found) if callable(files.backup) else found:
                name = file.relative_to(workspace.folder).as_posix()
                if file.is_file() and "/." not in name:
                    yield f"{WORKSPACE}/{name}", file
