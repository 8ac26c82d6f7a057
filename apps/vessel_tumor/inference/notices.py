"""Plain warnings about one result: what the scan does not show, what the mask leaves out, and what is in doubt."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

import numpy as np

from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.masks import bounding_box, faces, reaches_edge
from vessel_tumor.imaging.names import title_of, titles
from vessel_tumor.imaging.pictures import states_directions
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.appearance import Traits, oddities
from vessel_tumor.learning.metrics import ExpectedError
from vessel_tumor.learning.model import PossibleLesion
from vessel_tumor.preprocessing.angiograms import is_plainly_no_angiogram
from vessel_tumor.store.models.cards import Card
from vessel_tumor.tasks import Task

# The expected 1 - Dice from which the outermost region, or one inside it, is a rough guess.
UNSURE_OUTLINE, UNSURE_PART = 0.22, 0.45
# Doubt about a part needs this share of the whole mask. Nearly every tumour has a few doubtful enhancing voxels.
LEAST_DOUBTFUL_SHARE = 0.04
DIFFERENCES = {
    "contrast": "the contrast of the {}",
    "grain": "the noise or sharpness of the {}",
    "peaks": "how brightly vessels stand out in the {}",
    "glare": "how much of the {} is bright",
    "agreement": "how the {} compare",
}
MOST_DIFFERENCES = 3
MOST_PLACES_IN_TEXT = 5
# Each third of the brain, along x, y and z.
THIRDS = (("left", "near the midline", "right"), ("posterior", "", "anterior"), ("inferior", "", "superior"))
THICK_SLICE_MM = 7.2
# The area of brain in a scan's outermost slice beyond which more than the brain stem is cut.
CUT_BRAIN_MM2 = 3000
# A whole brain shows this much more in its own last slice for each mm that the slice is thick.
DOME_MM2_PER_MM = 600


class Place(TypedDict):
    ml: float
    ras_mm: list[float]


class Notice(TypedDict):
    kind: Literal["unlike", "unchecked", "unsure", "possible_lesion", "cut_off", "thick_slices"]
    text: str
    # For `unsure`, the regions in doubt.
    regions: NotRequired[list[str]]
    # For `possible_lesion`, every piece, the largest first.
    places: NotRequired[list[Place]]


def unlike(card: Card, traits: Traits) -> Iterator[Notice]:
    """Warn of a scan that looks unlike those that the version learned from."""
    if card.appearance is None:
        text = f"Version {card.id} has no record of how its training scans looked, so this scan was not compared."
        yield Notice(kind="unchecked", text=text)
    elif odd := oddities(traits, card.appearance):
        ways = dict.fromkeys(DIFFERENCES[aspect].format(titles(sequences, " and the ")) for aspect, sequences in odd)
        yield Notice(
            kind="unlike",
            text=f"This scan is unlike those that the model learned from, in {'; '.join([*ways][:MOST_DIFFERENCES])}. "
            "Check that each sequence is what its name says. The result may be wrong.",
        )


def misnamed(volumes: Mapping[str, Volume]) -> Iterator[Notice]:
    """Warn of a volume that is named as an angiogram and plainly is none."""
    if "tof" in volumes and is_plainly_no_angiogram(volumes["tof"]):
        yield Notice(
            kind="unlike",
            text="The scan is named as a TOF angiogram, but shows next to no bright vessels. Check which sequence it "
            "is. If it is another, the result is wrong.",
        )


def unsure(errors: Mapping[str, ExpectedError], *, empty: bool) -> Iterator[Notice]:
    """Warn of an empty mask, or of the regions with a large expected error. The outermost region comes first."""
    outermost, *parts = errors
    if empty:
        text = "The model marked nothing. That does not show that there is nothing."
        yield Notice(kind="unsure", text=text, regions=[outermost])
        return
    regions = [outermost] if errors[outermost].dice_lost >= UNSURE_OUTLINE else []
    regions += [
        name for name in parts if errors[name].dice_lost >= UNSURE_PART and errors[name].share >= LEAST_DOUBTFUL_SHARE
    ]
    named = " and the ".join(title_of(name).lower() for name in regions)
    if outermost in regions:
        text = f"The model is unsure of the {named}. Check the outline before you use any figure."
        yield Notice(kind="unsure", text=text, regions=regions)
    elif regions:
        text = f"The model is unsure of the {named}, though not of the outline. Check the classes before you use them."
        yield Notice(kind="unsure", text=text, regions=regions)


def possible_lesions(lesions: list[PossibleLesion], scan: Scan, grid: Grid) -> Iterator[Notice]:
    """List what the model found and left out of the mask. `grid` is the file's own."""
    if not lesions:
        return
    cut_axes = _cut_axes(scan)
    listed = [_describe(lesion, grid, cut_axes) for lesion in lesions[:MOST_PLACES_IN_TEXT]]
    if more := len(lesions) - len(listed):
        listed.append(f"and {more} smaller")
    yield Notice(
        kind="possible_lesion",
        text=f"Too small or too doubtful for the mask, but worth a look: {'; '.join(listed)}.",
        places=[Place(ml=round(lesion.ml, 3), ras_mm=lesion.position.round(1).tolist()) for lesion in lesions],
    )


def _describe(lesion: PossibleLesion, grid: Grid, cut_axes: set[int]) -> str:
    size = f"{lesion.ml:.2g} ml" if grid.measured else "a piece"
    if not states_directions(grid):
        voxel = np.linalg.solve(grid.affine, [*lesion.position, 1])[:3]
        return f"{size} at voxel ({', '.join(f'{index:.0f}' for index in voxel)})"
    # The middle third of the brain's width reaches well into either hemisphere.
    thirds = (np.digitize(lesion.shares[0], (0.45, 0.55)), *np.digitize(lesion.shares[1:], (1 / 3, 2 / 3)))
    # The middle of a part of the brain is not the brain's.
    words = (THIRDS[axis][third] for axis, third in enumerate(thirds) if axis not in cut_axes)
    position = ", ".join(str(round(mm)) for mm in lesion.position)
    return ", ".join([size, *filter(None, words), f"at RAS ({position}) mm"])


def cut_off(task: Task, scan: Scan, mask: np.ndarray, ending: Sequence[str] = ()) -> Iterator[Notice]:
    """Warn that a lesion may go on where the scan, or one sequence of it, does not. Vessels always do.

    `ending` are the sequences that end at the mask or within it.
    """
    if task.measures != "lesions":
        return
    causes = [f"The {titles([name])} misses {share:.0%} of the brain." for name, share in scan.large_gaps.items()]
    causes += [f"The mask reaches the end of the {titles([name])}." for name in ending]
    if reaches_edge(mask):
        causes.append("The mask reaches the edge of the scan.")
    elif scan.grid.measured and _cut_axes(scan):
        causes.append("The scan ends inside the brain.")
    if causes:
        yield Notice(kind="cut_off", text=f"{' '.join(causes)} What is not shown may be missing from the mask.")


def _cut_axes(scan: Scan) -> set[int]:
    """Return the axes along which the brain ends in a large flat face: at the scan's edge, or at blank slices."""
    areas = scan.grid.spacing.prod() / scan.grid.spacing
    at_edge = {axis for axis, face in faces(scan.tissue) if np.count_nonzero(face) * areas[axis] > CUT_BRAIN_MM2}
    limits = CUT_BRAIN_MM2 + DOME_MM2_PER_MM * scan.grid.spacing
    last_slices = faces(scan.tissue[bounding_box(scan.tissue, 0)])
    return at_edge | {axis for axis, face in last_slices if np.count_nonzero(face) * areas[axis] > limits[axis]}


def thick_slices(grids: Mapping[str, Grid]) -> Iterator[Notice]:
    """Warn of the sequences whose slices lie far apart."""
    steps = {name: float(grid.spacing.max()) for name, grid in grids.items() if grid.measured}
    if thick := [name for name, step in steps.items() if round(step, 2) > THICK_SLICE_MM]:
        yield Notice(
            kind="thick_slices",
            text=f"The slices of the {titles(thick, ' and the ')} lie up to {max(steps.values()):.3g} mm apart. "
            "Volumes are rough, and a small lesion may not show.",
        )
