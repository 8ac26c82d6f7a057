"""Linked pictures: one cut through a lesion, at the same place in the head at every visit."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from nibabel.affines import apply_affine, from_matvec

from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.names import titles
from vessel_tumor.imaging.pictures import PLANES, Plane, colour_table, slice_picture, states_directions
from vessel_tumor.preprocessing.registration import corners
from vessel_tumor.reporting.follow_up.comparison import Comparison
from vessel_tumor.reporting.follow_up.positions import shared_sequences
from vessel_tumor.reporting.sheet import draw_picture

PIXEL_MM = 0.5
MOST_LESIONS = 6
INCHES = 2.6


class LinkedPictures:
    """Draws the visits as they lie on the first."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._findings = [visit.findings for visit in comparison.visits]
        task, shared = self._findings[0].task, shared_sequences(*self._findings)
        is_outermost = comparison.region == next(iter(task.regions))
        best = [name for name in (task.needs_one_of if is_outermost else [task.parts_need]) if name in shared]
        self._sequences = [next(iter([*best, *shared]), one.view.sequence) for one in self._findings]
        self._levels = [one.levels(name) for one, name in zip(self._findings, self._sequences, strict=True)]

    def lesions(self, most: int) -> list[int]:
        """Choose the lesions to show, by index: the largest, then new ones, then by size. -1 stands for none."""
        courses = self._comparison.regions[self._comparison.region].lesions
        order = sorted(range(len(courses)), key=lambda index: index > 0 and courses[index].status() != "new")
        return sorted(order[:most]) or [-1]

    def draw(self, axes: Axes, lesion: int, visit: int, plane: Plane) -> None:
        """Draw one visit's cut through a lesion, with a cross at the same place in each."""
        findings, first = self._findings[visit], self._findings[0]
        centre = self._centre(lesion)
        cut = _cut_through(first.mask.grid, centre, plane)
        there = Grid(cut.shape, self._comparison.fits[visit].motion @ cut.affine)
        levels = resampled(Volume(self._levels[visit], findings.mask.grid), there, labels=False).voxels
        mask = resampled(findings.mask, there, labels=True).voxels
        picture = slice_picture(levels, mask, colour_table(findings.task), plane, 0)
        marks = plane.marks if states_directions(first.view.grid) else ""
        draw_picture(axes, picture, plane.extent(cut), "", marks)
        name = f"Lesion {lesion + 1}, visit" if lesion >= 0 else "Visit"
        axes.set_title(f"{name} {visit + 1}, {titles([self._sequences[visit]])}", size=7, pad=2)
        if lesion >= 0:
            offset = (apply_affine(np.linalg.inv(cut.affine), centre) - (np.array(cut.shape) - 1) / 2) * cut.spacing
            # A picture's columns run against the first of its two axes.
            leftward, upward = np.delete(offset, plane.axis)
            axes.plot(-leftward, upward, "+", color="white", markersize=4, markeredgewidth=0.5)

    def _centre(self, lesion: int) -> np.ndarray:
        """Return the most central voxel of a lesion at its largest, in the first visit's world."""
        if lesion < 0:
            return np.asarray(corners(self._findings[0].mask.grid).mean(axis=0))
        change = self._comparison.regions[self._comparison.region]
        points = change.points[lesion][int(np.argmax([size.ml for size in change.lesions[lesion].sizes]))]
        return np.asarray(points[np.linalg.norm(points - points.mean(axis=0), axis=1).argmin()])

    def write(self, path: Path) -> None:
        """Write a PNG with a row for each lesion, which has each visit in each plane."""
        rows, visits = self.lesions(MOST_LESIONS), range(len(self._findings))
        columns: Sequence[tuple[Plane, int]] = [(plane, visit) for plane in PLANES.values() for visit in visits]
        figure = Figure(figsize=(INCHES * len(columns), INCHES * len(rows)))
        spacing = {"left": 0, "right": 1, "top": 1 - 0.06 / len(rows), "bottom": 0, "wspace": 0.01, "hspace": 0.07}
        table = figure.subplots(len(rows), len(columns), squeeze=False, gridspec_kw=spacing)
        for row, lesion in zip(table, rows, strict=True):
            for axes, (plane, visit) in zip(row, columns, strict=True):
                self.draw(axes, lesion, visit, plane)
        figure.savefig(path, format="png", dpi=130)


def _cut_through(grid: Grid, point: np.ndarray, plane: Plane) -> Grid:
    """Return one fine slice across a canonical grid, through a point."""
    steps = PIXEL_MM / grid.spacing
    shape, start = np.rint(grid.shape / steps).astype(int).clip(1), steps / 2 - 0.5
    shape[plane.axis], start[plane.axis] = 1, apply_affine(np.linalg.inv(grid.affine), point)[plane.axis]
    return Grid(tuple(shape.tolist()), grid.affine @ from_matvec(np.diag(steps), start))
