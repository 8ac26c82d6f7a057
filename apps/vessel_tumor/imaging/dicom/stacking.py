"""Choosing the frames of a series that make one volume, and laying them on a grid."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.dicom.instances import FramePlane, Instance
from vessel_tumor.imaging.dicom.records import Frame
from vessel_tumor.imaging.formats import MOST_VOXELS
from vessel_tumor.imaging.geometry import COARSEST_MM, FINEST_MM, Grid
from vessel_tumor.imaging.names import UNKNOWN

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
# How far rounded headers may put a slice from its place, in slices.
SLICE_TOLERANCE = 0.12
_SAME_PLACE_MM = 0.05
_FURTHEST_MM = 1e5
_MOST_REFERENCE_IMAGES = 3
_LEAST_SHARE_PRESENT = 1 / 3


@dataclass(frozen=True, eq=False)
class Image:
    frame: Frame
    instance: Instance
    plane: FramePlane


@dataclass(frozen=True)
class Stack:
    grid: Grid
    # One for each of the grid's slices.
    images: list[Image | None]
    # What is wrong with it, as sentences.
    flaws: list[str]
    # Whether its tags state its number of slices, and it has them all.
    counted: bool
    # How many slices its counts or numbering imply, where that is its only flaw; else 0.
    implied_slices: int


def _has_geometry(plane: FramePlane) -> bool:
    if (len(plane.position), len(plane.orientation), len(plane.spacing)) != (3, 6, 2):
        return False
    if min(plane.spacing) < FINEST_MM or max(plane.spacing) > COARSEST_MM or math.hypot(*plane.position) > _FURTHEST_MM:
        return False
    across, down = plane.orientation[:3], plane.orientation[3:]
    skew = sum(first * second for first, second in zip(across, down, strict=True))
    return max(abs(math.hypot(*across) - 1), abs(math.hypot(*down) - 1), abs(skew)) < 0.01


def _axes(plane: FramePlane) -> np.ndarray:
    """Return unit vectors along a row, down a column, and through the slices, as rows."""
    across, down = np.reshape(plane.orientation, (2, 3))
    axes = np.array([across, down, np.cross(across, down)])
    return axes / np.linalg.norm(axes, axis=1, keepdims=True)


def _same_geometry(first: Image, second: Image) -> bool:
    return (
        (first.instance.shape, first.instance.reference_uid) == (second.instance.shape, second.instance.reference_uid)
        and math.dist(first.plane.orientation, second.plane.orientation) < 2e-3
        and math.dist(first.plane.spacing, second.plane.spacing) < 1e-3 * min(first.plane.spacing)
    )


def _heights(images: list[Image], normal: np.ndarray) -> np.ndarray:
    return np.array([image.plane.position for image in images]) @ normal


def _count_positions(heights: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(heights)) > _SAME_PLACE_MM))


def _main_stack(images: list[Image]) -> tuple[list[Image], int]:
    """Return the parallel images of one size, and how many of the others may be slices of theirs."""
    stacks: list[list[Image]] = []
    for image in images:
        if not _has_geometry(image.plane):
            continue
        if stack := next((stack for stack in stacks if _same_geometry(stack[0], image)), None):
            stack.append(image)
        elif len(stacks) <= _MOST_REFERENCE_IMAGES + 1:
            stacks.append([image])
    if not stacks:
        raise Refusal("its images state no position, orientation or pixel size, or an impossible one")
    main = max(stacks, key=len)
    strays = [image for image in images if not (_has_geometry(image.plane) and _same_geometry(main[0], image))]
    if len(strays) > min(_MOST_REFERENCE_IMAGES, len(main) / 3):
        raise Refusal("its images differ in orientation, size or frame of reference, so they make no single volume")
    normal = _axes(main[0].plane)[2]
    # A reference image cuts across the stack, or is a picture of another size.
    lost = sum(
        abs(_axes(stray.plane)[2] @ normal) > 0.9
        if _has_geometry(stray.plane)
        else stray.instance.shape == main[0].instance.shape
        for stray in strays
    )
    return main, int(lost)


def _one_echo(images: list[Image], normal: np.ndarray) -> list[Image]:
    echoes = defaultdict(list)
    for image in images:
        echoes[image.plane.echo].append(image)
    if len(echoes) == 1 or _count_positions(_heights(images, normal)) == len(images):
        return images
    usable = [echo for echo in echoes.values() if echo[0].plane.sequence != UNKNOWN]
    if len(usable) != 1:
        raise Refusal(f"it holds {len(echoes)} echoes, and nothing says which is meant")
    return usable[0]


def _join_slabs(images: list[Image], normal: np.ndarray) -> list[Image]:
    """Cut slabs that overlap at the middle of each overlap, since a slab's signal fades towards its ends."""
    slabs: list[list[tuple[float, Image]]] = [[]]
    images = sorted(images, key=lambda image: (image.plane.batch, image.plane.number or 0))
    for height, image in zip(_heights(images, normal), images, strict=True):
        slab = slabs[-1]
        if len(slab) > 1 and (height - slab[-1][0]) * np.sign(slab[1][0] - slab[0][0]) < _SAME_PLACE_MM:
            slabs.append([])
        slabs[-1].append((height, image))
    if min(map(len, slabs)) < 4 or any(image.plane.number is None for image in images):
        return images
    slabs = sorted((sorted(slab, key=lambda entry: entry[0]) for slab in slabs), key=lambda slab: slab[0][0])
    cuts = [-math.inf]
    for lower, upper in itertools.pairwise(slabs):
        if lower[-1][0] - upper[0][0] > min(slab[-1][0] - slab[0][0] for slab in (lower, upper)) / 2:
            return images
        cuts.append((lower[-1][0] + upper[0][0]) / 2 + _SAME_PLACE_MM)
    bounds = itertools.pairwise([*cuts, math.inf])
    return [image for slab, (low, high) in zip(slabs, bounds, strict=True) for at, image in slab if low < at <= high]


def _slice_stride(images: list[Image], step: float) -> int:
    """Return n if both the numbering and the stated spacing show that only every n-th slice is present, else 1."""
    numbers = [image.plane.number or 0 for image in images]
    stride = math.gcd(*(second - first for first, second in itertools.pairwise(numbers)))
    stated = abs(images[0].plane.step or 0)
    return stride if stride > 1 and math.isclose(step, stride * stated, rel_tol=0.02) else 1


def _slots(images: list[Image], heights: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return where each image lies on an even grid, in slices, and whether all lie on its slices."""
    steps, span = np.diff(heights), heights[-1] - heights[0]
    usual = np.quantile(steps, 0.25, method="lower")
    usual = steps[(steps > 0.7 * usual) & (steps < 1.45 * usual)].mean()
    whole = np.concatenate([[0], np.maximum(np.rint(steps / usual), 1).cumsum()])
    exact = (heights - heights[0]) / span * whole[-1]
    if np.abs(exact - whole).max() <= SLICE_TOLERANCE:
        return whole * _slice_stride(images, span / whole[-1]), True
    return (heights - heights[0]) / span * max(round(span / usual), 1), False


def _ranges(indices: list[int]) -> str:
    runs = [[at for _, at in run] for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    named = [f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
    return ", ".join(named[:6]) + (" and more" if len(named) > 6 else "")


@dataclass(frozen=True)
class _Ends:
    # What the counts and the numbering say of slices beyond the grid, as a sentence.
    flaw: str | None = None
    implied_slices: int = 0
    # Whether a count vouches for the grid.
    counted: bool = False


def _check_ends(everything: list[Image], used: list[Image], slices: int, places: int) -> _Ends:
    """Look in the counts and the numbering for slices that are missing beyond the grid."""
    instance = used[0].instance
    gaps = slices - len(used)
    if places > slices:
        return _Ends(f"Its other echoes or phase images cover {places} slices, but the volume has {slices}.")
    files = len({image.frame.file for image in everything})
    counts = [(instance.stated_files, files, 0, "files")]
    # A reformatted series inherits its source's counts.
    if not used[0].plane.derived:
        counts += [(instance.stated_slices, len(used), gaps, "slices")]
        counts += [(instance.stated_images, len(everything), gaps, "images")]
    for stated, present, explained, unit in counts:
        # Slabs that overlap are counted whole.
        if stated > present + explained and not (unit == "slices" and stated == len(everything)):
            return _Ends(f"Its tags count {stated} {unit}, but there are {present}.", stated)
    if any(stated == present for stated, present, _, _ in counts):
        return _Ends(counted=True)
    numbers = {image.plane.number or 0 for image in used}
    lowest = min(numbers)
    all_numbers = {image.plane.number or 0 for image in everything}
    before = {number for number in all_numbers if 0 < number < lowest}
    # Some scanners number each series from a new thousand.
    if len(numbers) > 1 and lowest > 0 and len(before) < lowest % 1000 - 1:
        return _Ends(f"Its slices are numbered from {lowest}, so some seem to be missing at one end.", max(numbers))
    return _Ends()


def stack_images(everything: list[Image]) -> Stack:
    """Stack the images into one volume. Raise, with a clause that says why, if they make none or several."""
    images, lost = _main_stack([image for image in everything if not image.plane.aside] or everything)
    axes = _axes(images[0].plane)
    companions = [image for image in everything if _has_geometry(image.plane) and _same_geometry(images[0], image)]
    chosen = _one_echo(images, axes[2])
    images = _join_slabs(chosen, axes[2])
    images = [images[index] for index in np.argsort(_heights(images, axes[2]), kind="stable")]
    heights = _heights(images, axes[2])
    if (places := _count_positions(heights)) < 2:
        raise Refusal("it has only one slice")
    if places < len(images):
        raise Refusal(
            f"it has {len(images)} images at {places} positions, such as several time points, "
            "and nothing says which are meant"
        )
    first = images[0]
    span = heights[-1] - heights[0]
    sideways = (np.array([image.plane.position for image in images]) - first.plane.position) @ axes[:2].T
    if np.abs(sideways).max() > max(min(first.plane.spacing) / 2, span * 1e-3):
        raise Refusal("its slices are shifted sideways against each other, so they make no single volume")
    slots, even = _slots(images, heights)
    if not even and np.diff(heights).mean() < 0.75 * abs(first.plane.step or 0):
        raise Refusal("its slices overlap unevenly, as those of two volumes would")
    shape = (*first.instance.shape, round(slots[-1]) + 1)
    if len(images) < _LEAST_SHARE_PRESENT * shape[2]:
        raise Refusal(f"it has only {len(images)} of the {shape[2]} slices that its extent needs")
    if math.prod(shape) > MOST_VOXELS:
        raise TooLarge(f"it has {math.prod(shape):,} voxels; the limit is {MOST_VOXELS:,}")

    affine = np.eye(4)
    affine[:3, :3] = axes.T * (*first.plane.spacing[::-1], span / slots[-1])
    affine[:3, 3] = first.plane.position
    slices: list[Image | None] = [None] * shape[2]
    # Where two images fall on one slice, the nearer is placed last.
    for index in np.argsort(-np.abs(slots - np.rint(slots))):
        slices[round(slots[index])] = images[index]

    flaws = []
    if not even:
        steps = np.diff(heights)
        flaws.append(f"Its slices are unevenly spaced, {steps.min():.3g} to {steps.max():.3g} mm apart.")
    elif gaps := [index for index, image in enumerate(slices, 1) if image is None]:
        flaws.append(f"It lacks {len(gaps)} of its {shape[2]} slices ({_ranges(gaps)}).")
    if lost:
        flaws.append(f"{lost} of its images cannot be placed among the others.")
    # Only a whole second set of images tells the extent; a projection may lie anywhere.
    paired = len(companions) > 1.5 * len(chosen)
    paired_positions = _count_positions(_heights(companions, axes[2])) if paired else 0
    ends = _check_ends(everything, images, shape[2], paired_positions)
    implied_slices = 0 if flaws else ends.implied_slices
    if ends.flaw:
        flaws.append(ends.flaw)
    return Stack(Grid(shape, LPS_TO_RAS @ affine), slices, flaws, ends.counted, implied_slices)
