"""A model version's record: what it learned from, how, how well, and which scans it accepts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.names import titles
from vessel_tumor.recipes import Appearance, Recipe, Settings, Triple
from vessel_tumor.tasks import BUILT_IN, Task, parse_task

# A range of canonical axial slices.
Slab = tuple[int, int]
Scores = dict[str, float | None]
UNLEARNED_DICE = 0.05


def can_train_on(task: Task, recipe: Recipe, sequences: Collection[str]) -> bool:
    """Return whether the sequences are enough. Only a recipe that drops sequences can do without one."""
    return task.can_use(sequences) if recipe.augmentation.dropped_share else {*task.sequences} <= {*sequences}


class CaseUse(Settings):
    case: str
    # Digests of the voxels.
    scan: str
    label: str
    # In `trained_on`, the slab that was held out; in `scored_on`, the slab that was scored.
    slab: Slab | None
    # For a partly checked label, the share of the scan that was checked.
    checked: float | None = None


class PatientScores(Settings):
    rival: Scores
    own: Scores
    # The regions that the label does not mark, and that the patient's mean leaves out.
    unmarked: tuple[str, ...] = ()


class Comparison(Settings):
    """The version that was served at the time, scored on the same held-out data."""

    rival: str
    scores: Scores
    # By the id of each patient's first case.
    patients: dict[str, PatientScores] = Field(default_factory=dict)


class Card(Settings):
    format: Literal[1] = 1
    id: str
    task: str
    created: str
    recipe_name: str
    recipe: Recipe
    # Those that it or its ancestors were trained on.
    sequences: tuple[str, ...]
    labels: dict[str, int]
    # The smallest and largest voxel it accepts, in mm along x, y, z. None if its scans stated no size.
    voxel_range: tuple[Triple, Triple] | None
    # Release 0.5.0 wrote this, which follows from the task.
    skull_stripped_only: bool = Field(default=False, exclude=True)
    started_from: str
    options: dict[str, Any]
    steps: int
    seconds: float
    trained_on: list[CaseUse]
    # Every sequence that it or its ancestors trained on, by digest, with the slab that all of them left out.
    seen: dict[str, Slab | None]
    scored_on: list[CaseUse]
    scores: Scores
    training_dice: dict[str, float]
    comparison: Comparison | None
    notes: list[str]
    # The Dice that its 8-bit copy loses on training patches. None if it has no such copy.
    int8_dice_lost: float | None = None
    # Whether none of its labels gave the outermost region's parts.
    outline_only: bool = False
    # How the scans that it or its ancestors trained on looked.
    appearance: Appearance | None = None
    # If it was imported, its id where it was trained. Its case ids are then that server's.
    imported_as: str | None = None
    # The task's file when it was trained, which gives its channel order and classes. None in 0.5.0's cards.
    task_file: str | None = None
    # The SHA-256 of each file beside the card, by its name. Empty in 0.5.0's cards.
    checksums: dict[str, str] = Field(default_factory=dict)
    # The credit and terms of the public data that its starter learned from.
    terms: str | None = None

    @property
    def own_task(self) -> Task:
        """The task as the networks know it, whatever has become of its file."""
        return BUILT_IN[self.task] if self.task_file is None else parse_task(self.task, self.task_file)

    @property
    def unlearned(self) -> list[str]:
        """The classes that its labels marked, and that it all but missed on held-out data."""
        scores = {name: self.scores.get(name) for name in self.labels}
        return [name for name, dice in scores.items() if dice is not None and dice < UNLEARNED_DICE]

    def classes_lost_by(self, task: Task) -> set[str]:
        """Return the classes that the version paints, and the task no longer has."""
        return self.own_task.names.keys() - task.names.keys()

    def require_classes(self, task: Task) -> None:
        """Refuse a task that has lost a class which the version paints."""
        if lost := self.classes_lost_by(task):
            raise Conflict(
                f"The version {self.id} paints {', '.join(sorted(lost))}, which the task {task.name} does not have. "
                "Put that back in the task's file, or train a version for the task as it is."
            )

    def can_use(self, sequences: Collection[str]) -> bool:
        known = [name for name in sequences if name in self.sequences]
        return can_train_on(self.own_task, self.recipe, known)

    def require_sequences(self, sequences: Sequence[str]) -> None:
        if not self.can_use(sequences):
            lacking = [name for name in self.sequences if name not in sequences]
            raise Refusal(
                f"The {self.task} model {self.id} was not trained to do without {titles(lacking)}. "
                "Use the version `starter`, or train one from it with the default recipe."
            )

    def require_coverage(self, large_gaps: Mapping[str, float]) -> None:
        """Refuse short sequences, unless trained for them. `large_gaps` gives the share of the brain each misses."""
        if large_gaps and not self.recipe.preparation.skip_gaps:
            name, share = next(iter(large_gaps.items()))
            raise Refusal(
                f"The {titles([name])} misses {share:.0%} of the brain, and the {self.task} model {self.id} was not "
                "trained for that. Give all of its slices, leave it out, or use the version `starter`."
            )

    def has_seen(self, scans: Sequence[str], slab: Slab | None = None) -> bool:
        """Return whether it learned from a case, by its sequences' digests, or from this slab of the first."""
        if scans[0] in self.seen:
            return slab is None or self.seen[scans[0]] != slab
        return any(scan in self.seen for scan in scans)

    def accepts(self, grid: Grid) -> bool:
        if not self.voxel_range or not grid.measured:
            return True
        spacing, (finest, coarsest) = grid.canonical().spacing, np.array(self.voxel_range)
        return bool((spacing >= finest * 0.999).all() and (spacing <= coarsest * 1.001).all())

    def require_voxel_size(self, grid: Grid) -> None:
        if not self.accepts(grid):
            assert self.voxel_range
            found, finest, coarsest = (
                "x".join(f"{size:.3g}" for size in sizes) for sizes in (grid.canonical().spacing, *self.voxel_range)
            )
            raise Refusal(
                f"The {self.task} model {self.id} was trained for voxels from {finest} to {coarsest} mm, and this "
                f"scan has {found} mm. Check the file's voxel size, or label such scans and train on them."
            )
