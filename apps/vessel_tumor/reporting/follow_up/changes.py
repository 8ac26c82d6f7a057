"""One region's lesions across visits: their sizes, their changes, and the noise of both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import special

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.morphometry.lesions import largest_lesions
from vessel_tumor.reporting.findings import round_measure
from vessel_tumor.reporting.follow_up.matching import Pieces, match_lesions

Status = Literal["new", "gone", "grown", "shrunk", "stable"]
Measure = Literal["ml", "product_mm2"]
# The share of changes by chance alone that the noise is to cover.
CONFIDENCE = 0.95
# Each measure of a size, with the key of its change.
MEASURES: dict[Measure, str] = {"ml": "volume_ml", "product_mm2": "product_mm2"}


@dataclass(frozen=True)
class Size:
    """A lesion, or all of them, at one visit."""

    ml: float = 0.0
    pieces: int = 0
    # Of the largest piece.
    axial_mm: float = 0.0
    perpendicular_mm: float = 0.0
    # Summed over the pieces.
    product_mm2: float = 0.0

    @classmethod
    def of(cls, mask: Volume) -> "Size":
        """Measure a mask on its own voxels."""
        count, pieces = largest_lesions(mask, mask.voxels.size)
        if not count:
            return cls()
        product = sum(piece.axial_mm * piece.perpendicular_mm for piece in pieces)
        ml = np.count_nonzero(mask.voxels) * mask.grid.voxel_ml
        return cls(float(ml), count, pieces[0].axial_mm, pieces[0].perpendicular_mm, product)


@dataclass(frozen=True)
class Change:
    """A measure's change between two visits."""

    before: float
    after: float
    # The largest change that the measurement alone would explain.
    noise: float

    @property
    def percent(self) -> float | None:
        return 100 * (self.after - self.before) / self.before if self.before else None

    @property
    def beyond_noise(self) -> bool:
        return abs(self.after - self.before) > self.noise

    def summary(self) -> dict[str, Any]:
        sizes = {"before": self.before, "after": self.after, "change": self.after - self.before, "noise": self.noise}
        percent = None if self.percent is None else round(self.percent, 2)
        rounded = {name: float(f"{size:.6g}") for name, size in sizes.items()}
        return rounded | {"percent": percent, "beyond_noise": self.beyond_noise}


@dataclass(frozen=True, eq=False)
class Course:
    """A lesion, or all of a region's, over the visits."""

    sizes: list[Size]
    # For each visit, the sizes in its repeats.
    repeats: list[list[Size]]
    # A change of one voxel is never beyond the noise.
    voxel_ml: float

    def change(self, measure: Measure, before: int = 0, after: int = -1) -> Change:
        """Return the change between two visits, by default the first and the last."""
        values = [getattr(size, measure) for size in self.sizes]
        spreads = [
            np.mean([(getattr(repeat, measure) - values[visit]) ** 2 for repeat in self.repeats[visit]])
            for visit in (before, after)
        ]
        least = 1.001 * self.voxel_ml if measure == "ml" else 0.0
        # Student's t: a few repeats may happen to lie close together.
        factor = special.stdtrit(len(self.repeats[before]) + len(self.repeats[after]), (1 + CONFIDENCE) / 2)
        return Change(values[before], values[after], max(least, float(factor * np.sqrt(sum(spreads)))))

    def smallest_visit(self, measure: Measure) -> int:
        """Return the index of the visit before the last at which the measure was smallest."""
        return int(np.argmin([getattr(size, measure) for size in self.sizes[:-1]]))

    def status(self, before: int = 0, after: int = -1) -> Status:
        """Say what became of its volume between two visits. One that was only there in between is gone.

        One that the other visit shows when its head is merely moved is neither new nor gone.
        """
        volume = self.change("ml", before, after)
        if not (volume.before or volume.after):
            return "gone" if any(size.ml for size in self.sizes[before:after]) else "stable"
        was_there, is_there = (any(size.ml for size in (self.sizes[at], *self.repeats[at])) for at in (before, after))
        if was_there != is_there:
            return "new" if is_there else "gone"
        return "stable" if not volume.beyond_noise else "grown" if volume.after > volume.before else "shrunk"

    def summary(self) -> dict[str, Any]:
        """Return the change from first to last, each visit's size, each step, and the change from the smallest."""

        def step(before: int, after: int) -> dict[str, Any]:
            return {
                "status": self.status(before, after),
                "volume_ml": self.change("ml", before, after).summary(),
                "product_mm2": self.change("product_mm2", before, after).summary(),
            }

        last = len(self.sizes) - 1
        counts = [size.pieces for size in self.sizes if size.pieces]
        smallest = {name: self.smallest_visit(name) for name in MEASURES}
        return step(0, last) | {
            "merged": bool((np.diff(counts) < 0).any()),
            "split": bool((np.diff(counts) > 0).any()),
            "visits": [{name: _rounded(value) for name, value in vars(size).items()} for size in self.sizes],
            "steps": [step(visit, visit + 1) for visit in range(last)],
            "from_smallest": {
                key: self.change(name, smallest[name]).summary() | {"visit": smallest[name] + 1}
                for name, key in MEASURES.items()
            },
        }


@dataclass(frozen=True, eq=False)
class RegionChange:
    """What became of one region."""

    total: Course
    # The largest first.
    lesions: list[Course]
    # For each lesion and visit, its voxels' centres in the first visit's world.
    points: list[list[np.ndarray]]

    @classmethod
    def of(cls, visits: Sequence[Pieces], repeats: Sequence[Sequence[Pieces]]) -> "RegionChange":
        """Match and measure the pieces of each visit, given those of each visit's repeats."""
        lesion_of = match_lesions(visits)
        count = max(int(own.max()) for own in lesion_of)
        owners = [own[visit.owners] for own, visit in zip(lesion_of, visits, strict=True)]
        sizes = [_sizes(visit, own, count) for visit, own in zip(visits, owners, strict=True)]
        again = [
            [_sizes(repeat, _owners_in_repeat(repeat, own, visits, lesion_of), count) for repeat in some]
            for own, some in enumerate(repeats)
        ]
        voxel_ml = max(visit.grid.voxel_ml for visit in visits)
        total, *lesions = (
            Course([own[index] for own in sizes], [[one[index] for one in some] for some in again], voxel_ml)
            for index in range(count + 1)
        )
        points = [
            [visit.points[own == number] for visit, own in zip(visits, owners, strict=True)]
            for number in range(1, count + 1)
        ]
        return cls(total, lesions, points)

    def summary(self) -> dict[str, Any]:
        """Return the `total` and the `lesions`, each of those with its number and its centre."""
        lesions = [
            {"lesion": number, "ras_mm": np.vstack(points).mean(axis=0).round(1).tolist()} | course.summary()
            for number, (course, points) in enumerate(zip(self.lesions, self.points, strict=True), 1)
        ]
        total = {key: value for key, value in self.total.summary().items() if key not in ("merged", "split")}
        return {"total": total, "lesions": lesions}


def _owners_in_repeat(
    repeat: Pieces, own: int, visits: Sequence[Pieces], lesion_of: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the lesion of each voxel in a repeat of the visit `own`.

    Voxels beyond reach go with the most of their piece. A piece that its visit lacks may be another visit's lesion.
    """
    owners = np.zeros(len(repeat.points), int)
    for index in dict.fromkeys((own, *range(len(visits)))):
        left = owners == 0
        near = lesion_of[index][visits[index].near(repeat.points[left])]
        votes = np.zeros((repeat.count + 1, lesion_of[index].max() + 1), int)
        np.add.at(votes, (repeat.owners[left], near), near > 0)
        owners[left] = np.where(near > 0, near, votes.argmax(axis=1)[repeat.owners[left]])
    return owners


def _sizes(pieces: Pieces, owners: np.ndarray, count: int) -> list[Size]:
    """Measure the whole mask, and then each lesion, given the lesion of each marked voxel."""
    lesions = [Size.of(pieces.mask_of(owners == number)) for number in range(1, count + 1)]
    largest = max(lesions, key=lambda size: size.ml, default=Size())
    total = Size(
        float(pieces.ml.sum()),
        sum(size.pieces for size in lesions),
        largest.axial_mm,
        largest.perpendicular_mm,
        sum(size.product_mm2 for size in lesions),
    )
    return [total, *lesions]


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else round_measure(value)
