"""Masks kept at hand for each case: drafts that wait for an annotator, and what each annotator was last shown."""

import hashlib
import io
import json
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from vessel_tumor.imaging.checked import marked_names
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.cases.deleted import Deletions
from vessel_tumor.store.files import replacing
from vessel_tumor.store.stored_files import StoredFiles, named_by
from vessel_tumor.tasks import default_task

# By sequence, a draft that is `waiting`. By annotator, the draft that was `sent`, and what has been `shown` since.
# The rest say what Slicer's segments hold: see `ViewerState`.
Slot = Literal["waiting", "sent", "shown", "held", "covered", "guessed", "scribbled", "warned"]
# The key of a download, which does not say who asks for it. No annotator's name holds a line break.
ANYONE = "\n"
UNREADABLE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class CachedMask:
    # On the sequence's own grid.
    volume: Volume
    sequence: str
    facts: dict[str, Any]


class About(NamedTuple):
    # False if the case's files have been written since.
    is_current: bool
    facts: dict[str, Any]


def _name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def folder_name(case_id: str) -> str:
    return _name(case_id)


def _renumbering(case: Case, stored: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the task's present value for each of a stored mask's. Adding a class moves those after the classes."""
    names = stored["names"].tolist() if "names" in stored else marked_names(default_task(case.reference))
    present = marked_names(case.task)
    return np.array([0, *(present.get(name, 0) for name in names)], np.uint8)


class MaskCache:
    FILES = (
        StoredFiles("drafts/*", of_patients=named_by("cache")),
        # Without these, labels in progress could not name their draft.
        StoredFiles("drafts/*/sent-*", backup=True),
        StoredFiles("drafts/*/shown-*", backup=True),
        # Without these, a scribble that Slicer hides would be lost.
        *(StoredFiles(f"drafts/*/{slot}-*", backup=True) for slot in ("held", "covered", "guessed", "scribbled")),
    )

    def __init__(self, folder: Path, deletions: Deletions | None = None) -> None:
        self._folder, self._deletions = folder, deletions

    def _path(self, case: Case, slot: Slot, key: str) -> Path:
        return self._folder / folder_name(case.id) / f"{slot}-{_name(key)}.npz"

    def put(self, case: Case, slots: tuple[Slot, ...], key: str, mask: CachedMask) -> None:
        # A mask is nearly empty, and packing only its marked voxels is many times faster than packing all.
        voxels, packed = mask.volume.voxels.ravel("F"), io.BytesIO()
        marked = np.flatnonzero(voxels != 0)
        steps, about = np.diff(marked, prepend=0).astype(np.uint32), json.dumps([case.stamp, mask.sequence, mask.facts])
        np.savez_compressed(packed, steps=steps, values=voxels[marked], about=about, names=[*marked_names(case.task)])
        self._write(case, slots, key, packed.getvalue())

    def mark(self, case: Case, slot: Slot, key: str) -> None:
        """Fill a slot that needs no mask."""
        self._write(case, (slot,), key, b"")

    def has(self, case: Case, slot: Slot, key: str) -> bool:
        return self._path(case, slot, key).exists()

    def _write(self, case: Case, slots: tuple[Slot, ...], key: str, content: bytes) -> None:
        for slot in slots:
            with replacing(self._path(case, slot, key)) as path:
                path.write_bytes(content)
        # Afterwards, so that no deletion can slip in between.
        if self._deletions and self._deletions.has("case", case.id):
            self.clear(case)

    def get(self, case: Case, slot: Slot, key: str) -> CachedMask | None:
        """Returns the mask, or None if there is none, or it is damaged or belongs to other files."""
        try:
            with np.load(self._path(case, slot, key)) as stored:
                stamp, sequence, facts = json.loads(str(stored["about"]))
                if stamp != case.stamp:
                    return None
                grid = case.grids[sequence]
                voxels = np.zeros(np.prod(grid.shape), np.uint8)
                voxels[np.cumsum(stored["steps"], dtype=np.int64)] = _renumbering(case, stored)[stored["values"]]
        except UNREADABLE:
            return None
        return CachedMask(Volume(voxels.reshape(grid.shape, order="F"), grid), sequence, facts)

    def last_for(self, case: Case, slot: Slot, annotator: str) -> CachedMask | None:
        """Returns the annotator's own mask, or else the last that anyone downloaded."""
        return self.get(case, slot, annotator) or self.get(case, slot, ANYONE)

    def about(self, case: Case, slot: Slot, key: str) -> About | None:
        """Return what is known of a mask, without unpacking it. None if there is none, or it is damaged."""
        with suppress(*UNREADABLE), np.load(self._path(case, slot, key)) as stored:
            stamp, _, facts = json.loads(str(stored["about"]))
            return About(stamp == case.stamp, facts)
        return None

    def drop(self, case: Case, slot: Slot, key: str) -> None:
        self._path(case, slot, key).unlink(missing_ok=True)

    def clear(self, case: Case) -> None:
        shutil.rmtree(self._folder / folder_name(case.id), ignore_errors=True)
