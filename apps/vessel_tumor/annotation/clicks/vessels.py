"""How far a gesture on a vessel mask reaches: along a missed branch by its brightness, or a false one to its forks."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from vessel_tumor.annotation.clicks.gestures import (
    TOUCHING,
    Gesture,
    Patch,
    Seeds,
    blur,
    box_round,
    corner,
    dilate,
    joined_to,
    rasterise,
    sample_channels,
    voxel_size,
)
from vessel_tumor.annotation.clicks.tracing import traced
from vessel_tumor.imaging.masks import Box, bounding_box
from vessel_tumor.imaging.morphometry.centrelines import skeleton
from vessel_tumor.learning.evidence import CERTAIN, Evidence
from vessel_tumor.tasks import Task

# The wider box is searched only if the branch leaves the narrower.
REACHES_MM = (16.0, 44.0)
# A gesture whose box would hold more voxels than this counts as drawn.
LARGEST_BOX = 8_000_000
# The scale at which the tissue round a vessel is averaged.
BACKGROUND_MM = 4.0
# A vessel's wall lies at this share of its middle's contrast.
WALL = 0.55
# Shares of the clicked vessel's contrast down to which it may be followed, boldest first. Following has leaked
# into other tissue if it fills more than the second share of any cube of this side. Only thin vessels fade far.
FOLLOWED = ((0.3, 0.015), (0.45, 0.025), (0.6, 0.05), (0.75, 0.12), (0.9, 0.12))
CUBE_MM = 16.0
# What is followed stands out by this many times the tissue's own texture.
LEAST_CONTRAST = 2.3
# A click's vessel is traced further as a curve. In units of the texture, a voxel speaks for that curve above the first
# contrast, and for or against it by at most the second. A bright vessel is not traced below this share of its own.
FAINTEST_TRACED, MOST_EVIDENCE, TRACED_SHARE = 1.4, 2.1, 0.3
# A blur of this width leaves half of a bright sheet, such as the scalp's fat, but little of a thin tube.
SHEET_MM = 1.5
# How far a gesture on a vessel's wall moves that wall.
WALL_MM = 3.0
# A free end of the centre line with fewer voxels than this is a bump, not a branch.
SHORTEST_BRANCH = 5
# What hangs on a false branch goes with it, up to this many times its size.
LARGEST_LOAD = 4


@dataclass(frozen=True, eq=False)
class _Neighbourhood:
    """The mask, the seeds, the local contrast and the model's belief in a box round a gesture."""

    mask: np.ndarray
    seeds: np.ndarray
    size: np.ndarray
    contrast: np.ndarray
    texture: float
    believed: np.ndarray

    @classmethod
    def of(
        cls, task: Task, evidence: Evidence, labels: np.ndarray, gesture: Gesture, box: Box, size: np.ndarray
    ) -> "_Neighbourhood":
        positions = [np.arange(side.start, side.stop) for side in box]
        (image,) = sample_channels(evidence, evidence.prepared.voxels[:1], positions)
        rough = blur(image, BACKGROUND_MM / size)
        # Measured near the gesture, so that a wider box does not lose what the narrower found.
        near = box_round(gesture.voxels - corner(box), np.ceil(REACHES_MM[0] / size).astype(int), image.shape)
        texture = float(np.percentile(np.abs(image[near] - rough[near])[::2, ::2, ::2], 68))
        # Bright vessels are capped, or they would hide the faint ones beside them.
        contrast = image - blur(np.minimum(image, rough + 2 * texture), BACKGROUND_MM / size)
        # The smallest region that holds the wanted class speaks for it, if the model knows one.
        regions = zip(task.regions, evidence.beliefs, strict=False)
        holding = [belief for region, belief in regions if gesture.wanted in task.values_of(region)]
        believed = np.zeros(image.shape, bool)
        if holding:
            believed = sample_channels(evidence, holding[-1][None], positions)[0] > CERTAIN / 2
        # A gesture on a vessel takes from that class alone.
        mask = labels[box] == gesture.found if gesture.found else labels[box] > 0
        return cls(mask, rasterise(gesture.voxels, box), size, contrast, texture, believed)

    def near(self, mask: np.ndarray) -> np.ndarray:
        """Dilate a mask by as far as a gesture may move a wall."""
        return dilate(mask, np.maximum(1, np.rint(WALL_MM / self.size)).astype(int))


def vessel_patch(task: Task, evidence: Evidence, labels: np.ndarray, gesture: Gesture, seeds: Seeds) -> Patch:
    """Return the branch that a gesture adds to a vessel mask, or takes from the class that it lands on."""
    size = voxel_size(evidence.grid, usual_mm=0.6, finest_mm=0.45)
    box = gesture.box(0, labels.shape)
    patch = Patch(box, rasterise(gesture.voxels, box))
    for reach in REACHES_MM:
        box = gesture.box(np.ceil(reach / size).astype(int), labels.shape)
        if math.prod(side.stop - side.start for side in box) > LARGEST_BOX:
            break
        local = _Neighbourhood.of(task, evidence, labels, gesture, box, size)
        faces = _cut_faces(box, labels.shape)
        if not gesture.found:
            branch = _missed_branch(local)
            # A traced line stops up to a step short of the box's face.
            may_go_on = bool((dilate(branch, 1) & faces).any())
        else:
            vouched = rasterise(seeds.get(gesture.found, gesture.voxels[:0]), box)
            branch, may_go_on = _add_hanging_pieces(_false_branch(local, vouched), local.mask, faces)
        patch = Patch(box, branch, patch.effort + branch.size)
        if not (may_go_on or (branch & faces).any()):
            break
    return patch


def _cut_faces(box: Box, shape: tuple[int, ...]) -> np.ndarray:
    """Return the box's outermost voxels, where the scan goes on beyond them."""
    faces = np.zeros([side.stop - side.start for side in box], bool)
    for axis, (side, size) in enumerate(zip(box, shape, strict=True)):
        planes = np.moveaxis(faces, axis, 0)
        planes[0] |= side.start > 0
        planes[-1] |= side.stop < size
    return faces


def _missed_branch(local: _Neighbourhood) -> np.ndarray:
    contrast, free = local.contrast, ~local.mask
    # The rim of what is marked already is no way to go: it would lead along the whole tree.
    clear = ~dilate(local.mask, 1)
    crest = dilate(contrast, 1)
    lumen = free & (contrast > WALL * crest)
    peak = float(np.percentile(dilate(contrast * free, 1)[local.seeds], 75))
    floor = LEAST_CONTRAST * local.texture
    starts = dilate(local.seeds, 1)
    believed = local.believed & free
    for share, largest_fill in (*FOLLOWED, (np.inf, 1)):
        bright = believed | (lumen & (contrast > max(share * max(peak, 1e-6), floor)))
        branch = joined_to(bright & clear, starts & bright & clear)
        if not _has_leaked(branch & ~believed, local.size, largest_fill):
            break
    wall = free & (contrast > max(WALL * peak, floor)) & local.near(local.seeds)
    if np.count_nonzero(local.seeds) == 1 and peak > floor > 0:
        branch |= _traced_line(local, peak) & free
    return branch | (bright & dilate(branch, 1)) | (wall & lumen)


def _traced_line(local: _Neighbourhood, peak: float) -> np.ndarray:
    """Return the centre line through a click, also where it is too faint to be followed voxel by voxel."""
    tubes = local.contrast - 2 * blur(local.contrast, SHEET_MM / local.size).clip(0)
    level = max(FAINTEST_TRACED, TRACED_SHARE * peak / local.texture)
    evidence = (tubes / local.texture - level).clip(-MOST_EVIDENCE, MOST_EVIDENCE) + local.believed
    return traced(evidence, local.mask, np.argwhere(local.seeds)[0], local.size)


def _has_leaked(branch: np.ndarray, size: np.ndarray, largest_fill: float) -> bool:
    cube = np.maximum(1, np.rint(CUBE_MM / size)).astype(int)
    if np.count_nonzero(branch) <= largest_fill * cube.prod():
        return False
    fill = ndimage.uniform_filter(branch[bounding_box(branch, 0)].astype(np.float32), cube, mode="constant")
    return bool(fill.max() > largest_fill)


def _false_branch(local: _Neighbourhood, vouched: np.ndarray) -> np.ndarray:
    """Return what background seeds remove.

    A seed inside a vessel takes its stretch between forks. One on the dim wall only trims that wall.
    """
    piece = joined_to(local.mask, local.seeds)
    line = skeleton(piece)
    if not line.any():
        return piece & local.near(local.seeds)
    points, voxels = np.argwhere(line), np.argwhere(piece)
    distance, owner = KDTree(points * local.size).query(voxels * local.size)
    contrast = local.contrast[piece]
    on_wall = (contrast < WALL * local.contrast[line][owner]) & (distance > 0)
    seeded = local.seeds[piece]
    # Seeds of both classes side by side draw the wall of a true vessel.
    chosen = owner[seeded & ~on_wall & ~dilate(vouched, 2)[piece]]
    stretch = _stretches(line, points[chosen])[line]
    false = np.isin(stretch, stretch[chosen]) & (stretch > 0)
    removed = false[owner]
    if removed.any() and not false.all():
        # The vessel that it leaves keeps its full width.
        outside = KDTree(np.argwhere(dilate(piece, 1) & ~piece) * local.size)
        kept = points[~false] * local.size
        gap, nearest = KDTree(kept).query(voxels[removed] * local.size)
        removed[removed] = gap >= outside.query(kept[nearest])[0]
    branch = np.zeros_like(piece)
    branch[piece] = seeded & on_wall
    branch[piece] = removed | (on_wall & local.near(branch)[piece])
    return branch


def _stretches(line: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Number the centre line's stretches between forks. A bump joins its stretch, unless it holds a chosen point."""
    pieces, count, neighbours = _cut_at_forks(line)
    bump = np.zeros(count + 1, bool)
    bump[pieces[neighbours == 1]] = True
    bump &= np.bincount(pieces[line], minlength=count + 1) < SHORTEST_BRANCH
    bump[0] = bump[pieces[tuple(chosen.T)]] = False
    pruned = skeleton(line & ~bump[pieces])
    pieces = _cut_at_forks(pruned)[0]
    lost = line & ~pruned
    if lost.any() and pruned.any():
        pieces[lost] = pieces[pruned][KDTree(np.argwhere(pruned)).query(np.argwhere(lost))[1]]
    return pieces


def _cut_at_forks(line: np.ndarray) -> tuple[np.ndarray, int, np.ndarray]:
    points = np.argwhere(line)
    neighbours = np.zeros(line.shape, np.uint8)
    neighbours[line] = KDTree(points).query_ball_point(points, 1, p=np.inf, return_length=True) - 1
    pieces, count = ndimage.label(line & (neighbours <= 2), TOUCHING)
    return pieces, count, neighbours


def _add_hanging_pieces(branch: np.ndarray, mask: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the branch with what only it joined to the tree, and whether a wider box might show more of that."""
    rest, count = ndimage.label(mask & ~branch, TOUCHING)
    sizes = np.bincount(rest[mask], minlength=count + 1)
    sizes[0] = 0
    hanging = np.zeros(count + 1, bool)
    hanging[rest[dilate(branch, 1)]] = True
    hanging[[0, (sizes * hanging).argmax()]] = False
    hanging &= sizes <= LARGEST_LOAD * np.count_nonzero(branch)
    unsure = hanging[rest[faces]].any()
    hanging[rest[faces]] = False
    return branch | hanging[rest], bool(unsure)
