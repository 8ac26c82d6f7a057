"""Comparing one patient's visits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.preprocessing.registration import Fit, corners, motion_size
from vessel_tumor.reporting.findings import DrawnLabel
from vessel_tumor.reporting.follow_up import differences
from vessel_tumor.reporting.follow_up.changes import RegionChange
from vessel_tumor.reporting.follow_up.differences import Difference
from vessel_tumor.reporting.follow_up.matching import Pieces
from vessel_tumor.reporting.follow_up.positions import register_visits
from vessel_tumor.reporting.follow_up.repeats import Repeat, repeats_of_label, repeats_of_model
from vessel_tumor.reporting.follow_up.visits import Visit
from vessel_tumor.tasks import Task

REPEATS = 4
# A label needs no model to be repeated, so its noise is found from this many times as many.
LABEL_REPEATS_EACH = 3


@dataclass(frozen=True, eq=False)
class Comparison:
    """What changed between visits, in every region that all of them assess."""

    visits: Sequence[Visit]
    # From the first visit's world to each one's.
    fits: Sequence[Fit]
    regions: dict[str, RegionChange]
    # The one whose lesions are listed and shown.
    region: str
    warnings: list[Difference]

    @property
    def title(self) -> str:
        """The patients whom DICOM names, or else the first and the last case. It belongs in no log."""
        cases = [visit.findings.view.case for visit in self.visits]
        people = dict.fromkeys(case.identity.person for case in cases)
        return " and ".join(people) if all(people) else f"{cases[0].title} to {cases[-1].title}"

    def legend(self) -> dict[str, str]:
        """Return each class that any visit's mask may hold, with its colour."""
        return {name: colour for visit in self.visits for name, colour in visit.findings.legend().items()}

    def summary(self) -> dict[str, Any]:
        """Return the comparison as JSON."""
        regions = {name: change.summary() for name, change in self.regions.items()}
        visits = [self._describe(visit, fit) for visit, fit in zip(self.visits, self.fits, strict=True)]
        return {"region": self.region, **regions[self.region], "regions": regions, "visits": visits} | {
            "warnings": self.warnings
        }

    def _describe(self, visit: Visit, fit: Fit) -> dict[str, Any]:
        findings = visit.findings
        millimetres, degrees = motion_size(fit.motion, corners(self.visits[0].findings.mask.grid).mean(axis=0))
        told = findings.result.summary()
        return {
            "case": findings.view.case.id,
            "scan": findings.result.label.notes["scan"][1],
            "date": visit.date and visit.date.isoformat(),
            "source": "label" if isinstance(findings.result, DrawnLabel) else "model",
            **{
                key: told.get(key)
                for key in ("drawn_by", "model_version", "volumes_ml", "sequences", "notes", "notices")
            },
            "registration": {
                "moved_mm": round(millimetres, 1),
                "turned_degrees": round(degrees, 1),
                "match": round(fit.match, 2),
                "from_first": fit.motion.round(5).tolist(),
            },
        }


def require_comparable(task: Task, count: int, region: str | None, repeats: int) -> None:
    """Refuse a request that no scans could answer."""
    if task.measures != "lesions":
        raise Refusal(f"Visits are compared by their lesions, and the {task.name} model marks none.")
    if count < 2:
        raise Refusal("Give at least two visits, the earliest first.")
    if region and region not in task.regions:
        raise Refusal(f"There is no region {region!r}. Choose from: {', '.join(task.regions)}.")
    if repeats < 2:
        raise Refusal("The noise needs at least 2 repeats.")


def compare_visits(
    visits: Sequence[Visit], region: str | None = None, repeats: int = REPEATS, device: str = "auto"
) -> Comparison:
    """Register the visits, the earliest first, and match and measure their lesions."""
    task = visits[0].findings.task
    require_comparable(task, len(visits), region, repeats)
    for visit in visits:
        if not visit.findings.mask.grid.measured:
            raise Refusal(f"{visit.findings.view.case.id} states no voxel size, so it has no measures to compare.")
    assessed = [visit.findings.result.summary()["volumes_ml"] for visit in visits]
    shared = [name for name in task.regions if all(name in own for own in assessed)]
    if not shared or (region and region not in shared):
        each = "; ".join(", ".join(name for name in task.regions if name in own) or "none" for own in assessed)
        raise Refusal(f"Not every visit assesses {region or 'the same region'}. In their order, they give: {each}.")
    fits = _register(visits)
    back = [np.linalg.inv(fit.motion) for fit in fits]
    again = [[*_repeats(visit, device, repeats)] for visit in visits]

    def change_of(name: str) -> RegionChange:
        def pieces(mask: Volume, motion: np.ndarray) -> Pieces:
            return Pieces(Volume(np.isin(np.arange(256), task.values_of(name))[mask.voxels], mask.grid), motion)

        return RegionChange.of(
            [pieces(visit.findings.mask, motion) for visit, motion in zip(visits, back, strict=True)],
            [[pieces(mask, motion @ undo) for mask, undo in some] for some, motion in zip(again, back, strict=True)],
        )

    regions, region = {name: change_of(name) for name in shared}, region or shared[0]
    left_out = [name for name in task.regions if name not in shared and any(name in own for own in assessed)]
    warnings = [*differences.between(visits, fits, left_out), *differences.out_of_view(visits, fits, regions[region])]
    return Comparison(visits, fits, regions, region, warnings)


def _register(visits: Sequence[Visit]) -> list[Fit]:
    """Register each visit to the first or, as a head may change much over years, through one in between."""
    fits = [Fit(np.eye(4), 1.0)]
    for number, later in enumerate(visits[1:], 2):
        for earlier, so_far in zip(visits, fits, strict=False):
            if fit := register_visits(earlier.findings, later.findings):
                fits.append(Fit(fit.motion @ so_far.motion, fit.match))
                break
        else:
            first, odd = (one.findings.view.case.id for one in (visits[0], later))
            raise Refusal(
                f"The visits do not show one head: visit {number} ({odd}) could not be registered to visit 1 "
                f"({first}). Check that they are the same patient's, with left and right alike."
            )
    return fits


def _repeats(visit: Visit, device: str, count: int) -> Iterator[Repeat]:
    if visit.version:
        return repeats_of_model(visit.findings, visit.version, device, count)
    return repeats_of_label(visit.findings.mask, LABEL_REPEATS_EACH * count)
