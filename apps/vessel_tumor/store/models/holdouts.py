"""What is kept out of training to judge models on. A scan's part is settled once, by content, and never changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.store.database import Database
from vessel_tumor.store.models.cards import Slab
from vessel_tumor.tasks import Task

# The first patients are too precious to hold out for good; from the tenth on, every fifth is.
SCANS_WITH_SLABS = 4
PATIENT_EVERY, FIRST_HELD_OUT = 5, 10
# A slab spans these quantiles of the label's voxels, from below.
SLAB_QUANTILES = (0.58, 0.70)
GAP_SLICES = 3
# Starts the role of a digest that goes with a case already counted.
AKIN = "with "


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
        """Return a case's part, by the digests of its sequences and patient, and settle it if it has none yet.

        The label lies on the first sequence's canonical grid.
        """
        with self._database.writing() as connection:
            rows = connection.execute("SELECT scan, role, start, stop FROM holdouts WHERE task = ?", (task.name,))
            known = {digest: part for digest, *part in rows}
            roles = [role for role, _, _ in known.values()]
            patients, cases = roles.count("patient"), sum(not role.startswith(AKIN) for role in roles)
            if earlier := next((scan for scan in scans if scan in known), None):
                role, start, stop = known[earlier]
                holdout = Holdout("patient" if role.endswith("patient") else "train")
                # On another sequence's grid, the slab's slices would be others.
                if role == "slab" and earlier == scans[0]:
                    holdout = Holdout("slab", (start, stop))
            elif (
                not already_learned and patients <= (cases + 1 - FIRST_HELD_OUT) // PATIENT_EVERY and label.voxels.any()
            ):
                holdout = Holdout("patient")
            elif not patients and roles.count("slab") < SCANS_WITH_SLABS and (slab := _choose_slab(label.voxels)):
                holdout = Holdout("slab", slab)
            else:
                holdout = Holdout("train")
            for scan in scans:
                role = holdout.role if scan == scans[0] and not earlier else AKIN + holdout.role
                row = task.name, scan, role, *(holdout.slab or (None, None))
                connection.execute("INSERT OR IGNORE INTO holdouts VALUES (?, ?, ?, ?, ?)", row)
            return holdout


def _choose_slab(label: np.ndarray) -> Slab | None:
    """Choose the slices to hold out, or None where they and their gap would take most of the label."""
    per_slice = np.count_nonzero(label, axis=(0, 1))
    total = per_slice.sum()
    if not total:
        return None
    start, last = (int(index) for index in np.searchsorted(per_slice.cumsum(), np.array(SLAB_QUANTILES) * total))
    hidden = per_slice[max(0, start - GAP_SLICES) : last + 1 + GAP_SLICES].sum()
    return (start, last + 1) if hidden < 0.8 * total else None
