"""A backup as a workspace again. All of it is checked before any is put in place, and it replaces no file."""

import filecmp
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vessel_tumor.admin.backup import STUDIES, WORKSPACE, ZIP, kind_of
from vessel_tumor.admin.bundles import PRIVATE, Manifest, opened
from vessel_tumor.errors import Conflict, DamagedDatabase, Refusal
from vessel_tumor.imaging.formats import read_header, split_name
from vessel_tumor.imaging.names import fold_name
from vessel_tumor.store.accounts.store import Accounts
from vessel_tumor.store.database import ACCOUNTS, INDEX, Database, now
from vessel_tumor.store.files import UNFINISHED, unfinished
from vessel_tumor.store.labels.folder import LabelFolder
from vessel_tumor.store.labels.record import LabelRecord
from vessel_tumor.store.labels.records import LabelRecords
from vessel_tumor.store.labels.store import checked_count
from vessel_tumor.store.locations import (
    Location,
    default_workspace,
    require_safe_place,
    require_usable,
    writable_root,
)
from vessel_tumor.store.repair import Repaired, check_databases, repair_databases


class Restored(NamedTuple):
    manifest: Manifest
    # Files of the studies that differ from the backup's, or labels that it lacks, which were left as they are.
    kept: list[Path]
    repaired: list[Repaired]


def restore(file: Path, studies: Location, folder: Path | None = None, *, repair: bool = False) -> Restored:
    """Make a workspace from a backup. One with a damaged database is refused, unless it is to `repair` that."""
    kind = kind_of(studies)
    if isinstance(studies, str):
        require_usable(studies)
    elif kind == "folder" and studies.is_file():
        raise Refusal(f"{studies} is a file, and no zip.")
    require_safe_place(studies, folder)
    folder = folder or default_workspace(studies)
    root = studies if isinstance(studies, Path) and kind == "folder" else folder / STUDIES
    if _is_in_use(folder):
        raise Conflict(
            f"{folder} exists, and may hold newer work or be a running server's. "
            "Restore to another place, or stop the server and move that folder away."
        )
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    with (
        opened(file, "backup", shutil.disk_usage(nearest).free) as bundle,
        tempfile.TemporaryDirectory(dir=nearest, prefix=UNFINISHED) as passing,
    ):
        manifest, staging = bundle.manifest, Path(passing)
        _require_fitting(manifest, studies)
        for name in manifest.files:
            bundle.unpack(name, staging / name)
        repaired = repair_databases(staging / WORKSPACE) if repair else []
        _require_sound(staging / WORKSPACE)
        index = Database(staging / WORKSPACE / INDEX)
        if (accounts := staging / WORKSPACE / ACCOUNTS).exists():
            accounts.chmod(PRIVATE)
            Accounts(accounts).lock_all()
        # Many times quicker than a flush for each file.
        os.sync()
        kept = []
        if kind == "folder" and writable_root(root, folder) == root:
            kept = _place_studies(staging / STUDIES, root, index)
        elif (staging / STUDIES).exists():
            _drop_those_present(staging / STUDIES, root)
            (staging / STUDIES).rename(staging / WORKSPACE / STUDIES)
        if isinstance(studies, Path) and ZIP in manifest.files and not _place(staging / ZIP, studies):
            kept.append(studies)
        _place_workspace(staging / WORKSPACE, folder, private=kind != "folder")
    return Restored(manifest, kept, repaired)


def _is_in_use(folder: Path) -> bool:
    return any(not entry.name.startswith((UNFINISHED, "lost+found")) for entry in folder.glob("*"))


def _require_fitting(manifest: Manifest, studies: Location) -> None:
    if (was := manifest.about.get("studies")) != (kind := kind_of(studies)):
        raise Refusal(f"The backup is of studies in a {was}, and {studies} names a {kind}.")
    if kind == "zip" and ZIP not in manifest.files:
        require_usable(studies)
    if f"{WORKSPACE}/{INDEX}" not in manifest.files:
        raise Refusal("The backup has no index.")
    for name in manifest.files:
        if "/." in name or not (name == ZIP or name.startswith((f"{WORKSPACE}/", f"{STUDIES}/"))):
            raise Refusal(f"The backup holds {name!r}, which is no part of a workspace.")


def _require_sound(staged: Path) -> None:
    try:
        check_databases(staged)
    except DamagedDatabase as damage:
        raise Refusal(
            f"The backup's {damage.name} was damaged or emptied before it was backed up, so nothing was restored. "
            "Use an earlier backup, or add --repair to keep what can still be read."
        ) from None


def _place(file: Path, target: Path) -> bool:
    """Move a file into place. Returns False if a different one is there."""
    if os.path.lexists(target):
        return target.is_file() and filecmp.cmp(file, target, shallow=False)
    Path(shutil.move(file, unfinished(target))).rename(target)
    return True


def _drop_those_present(staged: Path, studies: Path) -> None:
    """Delete the staged files that read-only studies still hold, but for labels that differ there."""
    for file in [file for file in staged.rglob("*") if file.is_file()]:
        name = file.relative_to(staged)
        if (studies / name).is_file() and (name.parts[0] != "labels" or filecmp.cmp(file, studies / name, False)):
            file.unlink()


def _place_studies(staged: Path, root: Path, index: Database) -> list[Path]:
    present = {tag.name: LabelFolder(tag).files() for tag in root.glob("labels/*")}
    kept = [
        file
        for tag, labels in present.items()
        for stem in labels.keys() - LabelFolder(staged / "labels" / tag).files().keys()
        for file in labels[stem]
    ]
    for file in sorted(file for file in staged.rglob("*") if file.is_file()):
        name, stem = file.relative_to(staged), fold_name(split_name(file.name)[0])
        rivals = present.get(name.parent.name, {}).get(stem) if name.parent.parent == Path("labels") else None
        if rivals and root / name not in rivals:
            kept += rivals
        elif not _place(file, root / name):
            kept.append(root / name)
    root.mkdir(parents=True, exist_ok=True)
    _reset_records(index, [file for file in kept if file.parent.parent == root / "labels"])
    return kept


def _reset_records(index: Database, labels: list[Path]) -> None:
    """Give these labels fresh records: the backup's author and verdict are those of an earlier label."""
    records = LabelRecords(index)
    ids = {(fold_name(case_id), tag): case_id for case_id, tag in records.all()}
    with index.writing() as connection:
        for label in labels:
            stem, tag = split_name(label.name)[0], label.parent.name
            with suppress(Refusal):
                notes = read_header(label).notes
                record = LabelRecord(
                    saved_at=now("milliseconds"),
                    model_version=notes.get("model_version"),
                    checked_slices=checked_count(notes),
                )
                records.put(connection, ids.get((fold_name(stem), tag), stem), tag, record)


def _place_workspace(staged: Path, folder: Path, *, private: bool) -> None:
    for version in staged.glob("models/*/*/*"):
        version.chmod(0o444)
    if _is_in_use(folder):
        raise Conflict(f"Another program has begun to use {folder}. Stop it, move that folder away, and try again.")
    folder.mkdir(parents=True, exist_ok=True)
    if private:
        folder.chmod(0o700)
    # The folder itself may be a mounted volume, so its entries are moved. No index opens without its accounts.
    for entry in sorted(staged.iterdir(), key=lambda entry: (entry.name == INDEX, entry.name != ACCOUNTS)):
        entry.rename(folder / entry.name)
    os.sync()
