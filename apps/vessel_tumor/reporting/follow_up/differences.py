"""Warnings of what differs between visits besides the lesions, and so may pass for a change."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, TypedDict

import numpy as np
from nibabel.affines import apply_affine

from vessel_tumor.imaging.names import title_of, titles
from vessel_tumor.preprocessing.registration import WEAK_MATCH, Fit
from vessel_tumor.reporting.follow_up.changes import RegionChange
from vessel_tumor.reporting.follow_up.visits import Visit

# The ratio of two visits' slice distances from which they differ.
THICKER = 1.2
# The share of a lesion that another visit must miss.
UNSEEN_SHARE = 0.1


class Difference(TypedDict):
    kind: Literal[
        "source", "model_version", "sequences", "slice_thickness", "regions",
        "patient", "order", "same_scan", "weak_match", "out_of_view",
    ]  # fmt: skip
    text: str


def between(visits: Sequence[Visit], fits: Sequence[Fit], left_out: Sequence[str]) -> Iterator[Difference]:
    """Warn of visits that were not scanned or marked alike, or may not be one patient's in order."""
    findings = [visit.findings for visit in visits]
    if len({visit.version is None for visit in visits}) > 1:
        text = (
            "People's labels are compared with a model's masks. The two outline differently, which may pass for change."
        )
        yield Difference(kind="source", text=text)
    if len(versions := dict.fromkeys(visit.version.id for visit in visits if visit.version)) > 1:
        yield Difference(kind="model_version", text=f"The masks are by different versions: {', '.join(versions)}.")
    if len({frozenset(one.result.inputs) for one in findings}) > 1:
        each = _by_visit([titles(list(one.result.inputs)) for one in findings])
        yield Difference(kind="sequences", text=f"The visits differ in their sequences: {each}.")
    elif len({one.view.sequence for one in findings}) > 1:
        each = _by_visit([titles([one.view.sequence]) for one in findings])
        yield Difference(kind="sequences", text=f"The masks lie on different sequences: {each}.")
    for name in findings[0].aligned.volumes:
        steps = [one.view.case.grids[name].spacing.max() for one in findings if name in one.view.case.grids]
        if len(steps) == len(visits) and max(steps) > THICKER * min(steps):
            each = _by_visit([f"{step:.3g} mm" for step in steps])
            yield Difference(kind="slice_thickness", text=f"The slices of the {titles([name])} differ: {each}.")
    if left_out:
        names = " and the ".join(title_of(name).lower() for name in left_out)
        yield Difference(kind="regions", text=f"Not every visit assesses the {names}, so that is not compared.")
    yield from _doubts_of_identity(visits, fits)


def _doubts_of_identity(visits: Sequence[Visit], fits: Sequence[Fit]) -> Iterator[Difference]:
    cases = [visit.findings.view.case for visit in visits]
    if len({case.patient_digest() for case in cases if case.study}) > 1:
        yield Difference(kind="patient", text="The DICOM headers do not name one patient, though the heads match.")
    if (dates := [visit.date for visit in visits if visit.date]) != sorted(dates):
        yield Difference(
            kind="order", text="The visits are not in the order of their dates, so growth may be shrinkage."
        )
    scans = [visit.findings.result.label.notes["scan"][1] for visit in visits]
    for first, second in itertools.combinations(range(len(visits)), 2):
        if scans[first] == scans[second]:
            yield Difference(kind="same_scan", text=f"Visits {first + 1} and {second + 1} are the very same scan.")
    for number, fit in enumerate(fits, 1):
        if fit.match < WEAK_MATCH:
            text = f"Visit {number} matches the earlier head only weakly. Check the pictures, and whose scan it is."
            yield Difference(kind="weak_match", text=text)


def out_of_view(visits: Sequence[Visit], fits: Sequence[Fit], change: RegionChange) -> Iterator[Difference]:
    """Warn of lesions that lie where a visit was not scanned, and so may only seem new, gone or smaller."""
    for number, (visit, fit) in enumerate(zip(visits, fits, strict=True), 1):
        grid = visit.findings.mask.grid
        to_voxels = np.linalg.inv(grid.affine) @ fit.motion

        def unseen(points: np.ndarray, to_voxels: np.ndarray = to_voxels, shape: tuple[int, ...] = grid.shape) -> bool:
            indices = np.rint(apply_affine(to_voxels, points))
            return bool(len(points) and ((indices < 0) | (indices >= shape)).any(axis=1).mean() > UNSEEN_SHARE)

        if missed := [str(lesion) for lesion, points in enumerate(change.points, 1) if any(map(unseen, points))]:
            text = f"The scan of visit {number} does not cover all of lesion {', '.join(missed)}."
            yield Difference(kind="out_of_view", text=text)


def _by_visit(texts: Sequence[str]) -> str:
    return "; ".join(f"visit {number} has {text}" for number, text in enumerate(texts, 1))
