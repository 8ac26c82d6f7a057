"""A model version's record: what it learned from, how, how well, and which scans it accepts."""

from typing import Any, Literal

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.recipes import Recipe, Settings, Triple

# A range of canonical axial slices.
Slab = tuple[int, int]
Scores = dict[str, float | None]


class CaseUse(Settings):
    case: str
    # Digests of the voxels.
    scan: str
    label: str
    # In `trained_on`, the slab that was held out; in `scored_on`, the slab that was scored.
    slab: Slab | None


class Comparison(Settings):
    """The version that was served at the time, scored on the same held-out data."""

    rival: str
    scores: Scores


class Card(Settings):
    format: Literal[1] = 1
    id: str
    task: str
    created: str
    recipe_name: str
    recipe: Recipe
    sequences: tuple[str, ...]
    labels: dict[str, int]
    # The smallest and largest voxel it accepts, in mm along x, y, z. None if its scans stated no size.
    voxel_range: tuple[Triple, Triple] | None
    skull_stripped_only: bool
    started_from: str
    options: dict[str, Any]
    steps: int
    seconds: float
    trained_on: list[CaseUse]
    # Every scan that it or its ancestors trained on, with the slab that all of them left out.
    seen: dict[str, Slab | None]
    scored_on: list[CaseUse]
    scores: Scores
    training_dice: dict[str, float]
    comparison: Comparison | None
    notes: list[str]
    # The Dice that its 8-bit copy loses on training patches. None if it has no such copy.
    int8_dice_lost: float | None = None

    def has_seen(self, scan: str, slab: Slab | None = None) -> bool:
        return scan in self.seen and (slab is None or self.seen[scan] != slab)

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
