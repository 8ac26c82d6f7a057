"""What is kept out of training to judge models on. A scan's part is settled once, by content, and never changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.tasks import Task
from vessel_tumor.workspace.cards import Slab
from vessel_tumor.workspace.database import Database

# The first scans are too precious to hold out whole; after them, every fifth is.
SCANS_WITH_SLABS = 4
PATIENT_EVERY = 5
# A slab spans these quantiles of the label's voxels, from below.
SLAB_QUANTILES = (0.58, 0.70)
GAP_SLICES = 3


@dataclass(frozen=True)
class Holdout:
    role: Literal["train", "slab", "patient"]
    slab: Slab | None = None

    @property
    def hidden(self) -> Slab | None:
        """The slab with its gap: neighbouring slices are near copies."""
        return (self.slab[0] - GAP_SLICES, self.slab[1] + GAP_SLICES) if self.slab else None


class HoldoutStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def settle(self, task: Task, scans: Sequence[str], label: Volume, *, already_learned: bool) -> Holdout:
        """The part of a case, known by its sequences' digests. A starter may have `already_learned` it.

        The label lies on the first sequence's canonical grid.
        """
        scan, *others = scans
        with self._database.writing() as connection:
            rows = connection.execute("SELECT scan, role, start, stop FROM holdouts WHERE task = ?", (task.name,))
            known = {
                digest: Holdout(role, (start, stop) if role == "slab" else None) for digest, role, start, stop in rows
            }
            if scan in known:
                return known[scan]
            if earlier := next((known[other] for other in others if other in known), None):
                # Another sequence gives the case its grid now, on which the slab's slices would be others.
                return Holdout("patient" if earlier.role == "patient" else "train")
            roles = [holdout.role for holdout in known.values()]
            patients = roles.count("patient")
            if not already_learned and patients < (len(roles) + 1) // PATIENT_EVERY and label.voxels.any():
                holdout = Holdout("patient")
            elif not patients and roles.count("slab") < SCANS_WITH_SLABS and (slab := _choose_slab(label.voxels)):
                holdout = Holdout("slab", slab)
            else:
                holdout = Holdout("train")
            start, stop = holdout.slab or (None, None)
            connection.execute(
                "INSERT INTO holdouts VALUES (?, ?, ?, ?, ?)", (task.name, scan, holdout.role, start, stop)
            )
            return holdout


def _choose_slab(label: np.ndarray) -> Slab | None:
    """None where the slab and its gap would take most of the label."""
    per_slice = np.count_nonzero(label, axis=(0, 1))
    total = per_slice.sum()
    if not total:
        return None
    start, last = (int(index) for index in np.searchsorted(per_slice.cumsum(), np.array(SLAB_QUANTILES) * total))
    hidden = per_slice[max(0, start - GAP_SLICES) : last + 1 + GAP_SLICES].sum()
    return (start, last + 1) if hidden < 0.8 * total else None
