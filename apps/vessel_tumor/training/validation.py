"""Cases that a run scores models on. They wait on disk, so a label that is edited meanwhile cannot tilt the result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.metrics import Overlap, overlap_of
from vessel_tumor.learning.model import Model
from vessel_tumor.store.models.cards import CaseUse
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import Example


class Cost(NamedTuple):
    seconds: float = 0.0
    pixels: int = 0


@dataclass(frozen=True)
class Scored:
    """A model's mask against the label, and against the served version's mask."""

    with_label: Overlap
    with_served: Overlap


@dataclass(frozen=True, eq=False)
class ValidationCase:
    task: Task
    use: CaseUse
    patient: str
    file: Path
    grid: Grid
    missing: tuple[str, ...]
    has_parts: bool
    is_empty: bool
    unknown: frozenset[str]
    # The classes that the served version does not know.
    new_classes: frozenset[str]
    # What scoring it costs: the seconds that the served version took or, if that gave no mask, its pixels.
    cost: Cost

    @classmethod
    def write(
        cls,
        task: Task,
        use: CaseUse,
        patient: str,
        example: Example,
        served: np.ndarray,
        new_classes: frozenset[str],
        file: Path,
        cost: Cost,
    ) -> "ValidationCase":
        """Store an example with the `served` version's mask of it."""
        checked = np.empty(0) if example.checked is None else example.checked
        np.savez(file, example.label.voxels, served, checked, *example.scan.channels)
        scan = example.scan
        return cls(
            task,
            use,
            patient,
            file,
            scan.grid,
            scan.missing,
            example.has_parts(task),
            not example.label.voxels.any(),
            example.unknown,
            new_classes,
            cost,
        )

    def score(self, model: Model | None) -> Scored:
        """Score a model or, without one, the served version."""
        with np.load(self.file) as stored:
            truth, served, checked, *channels = stored.values()
        mask = (
            model.segment(Scan(tuple(channels), self.grid, self.missing), self.use.slab).labels.voxels
            if model
            else served
        )
        # What is now of a new class was bound to be something else to the served version.
        old_classes = (
            ~np.isin(mask, [self.task.labels[name] for name in self.new_classes]) if self.new_classes else None
        )
        with_served = overlap_of(self.task, mask, served, old_classes)
        if checked.size:
            mask = mask * checked
        part = slice(*self.use.slab) if self.use.slab else slice(None)
        with_label = Overlap.of(
            self.task, mask[..., part], truth[..., part], outline_only=not self.has_parts, unknown=self.unknown
        )
        return Scored(with_label, with_served)


def by_patient(scores: Iterable[tuple[ValidationCase, Scored]]) -> dict[str, Overlap]:
    """Return each patient's overlap with their labels, pooled over their cases, under the id of their first case."""
    names: dict[str, str] = {}
    pooled: dict[str, Overlap] = {}
    for case, scored in scores:
        name = names.setdefault(case.patient, case.use.case)
        pooled[name] = pooled[name] + scored.with_label if name in pooled else scored.with_label
    return pooled


def cost_of(cases: Sequence[ValidationCase]) -> Cost:
    return Cost(sum(case.cost.seconds for case in cases), sum(case.cost.pixels for case in cases))
