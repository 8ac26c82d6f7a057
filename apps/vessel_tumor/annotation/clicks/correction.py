"""Correcting a mask by clicks and scribbles. Each is carried out on the mask that the ones before it left."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from vessel_tumor.annotation.clicks.gestures import (
    TOUCHING,
    Gesture,
    Patch,
    Seeds,
    corner,
    gestures_of,
    rasterise,
)
from vessel_tumor.annotation.clicks.lesions import lesion_patch
from vessel_tumor.annotation.clicks.vessels import vessel_patch
from vessel_tumor.imaging.masks import bounding_box
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.tasks import Task

# A change keeps out of voxels whose distance to an opposing seed is at most this share of that to its own.
GUARD = 0.75
# A separate piece with at most this share of the mask goes whole at a background seed. A tree has several real ones.
MINOR_SHARE = {"lesion": 0.2, "tube": 0.05}
# Strokes are extended, the largest first, until this much is spent: about a second. The others count as drawn.
STROKE_EFFORT = 6_000_000

# Voxels, one to a row, and the class that they take.
Change = tuple[np.ndarray, int]
# Slicer sends every click again with the next, so what the last request's steps changed is kept with its evidence.
_remembered: WeakKeyDictionary[Evidence, dict[bytes, list[Change]]] = WeakKeyDictionary()


def correct_labels(task: Task, evidence: Evidence, labels: np.ndarray, steps: Sequence[Seeds]) -> np.ndarray:
    """Return a copy of the labels in which each seed, and the error round it, has the seed's class.

    A step is one click, or all the strokes of a scribble. Labels and seeds run (x, y, z) here, and (z, y, x) below.
    """
    mask, seeds = labels.T.copy(), dict[int, np.ndarray]()
    earlier, made = _remembered.get(evidence, {}), {}
    history = hashlib.sha1(mask.data, usedforsecurity=False)
    for step in steps:
        new = {value: _sort_unique(voxels[:, ::-1], mask.shape) for value, voxels in step.items() if len(voxels)}
        for value, voxels in new.items():
            seeds[value] = np.concatenate([seeds.get(value, voxels[:0]), voxels])
            history.update(repr((value, len(voxels))).encode() + voxels.tobytes())
        history.update(b"end of the step")
        key, changes = history.digest(), []
        for voxels, value in earlier.get(key) or _changes(task, evidence, mask, new, seeds):
            mask[tuple(voxels.T)] = value
            changes.append((voxels.astype(np.uint16), value))
        made[key] = changes
    _remembered[evidence] = made
    return mask.T


def _sort_unique(voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.transpose(np.unravel_index(np.unique(np.ravel_multi_index(tuple(voxels.T), shape)), shape))


def _changes(task: Task, evidence: Evidence, mask: np.ndarray, new: Seeds, seeds: Seeds) -> Iterator[Change]:
    """Yield what the `new` ones among the seeds change. The caller paints each change before it takes the next."""
    gestures = sorted(gestures_of(mask, new), key=lambda gesture: -len(gesture.voxels))
    if any(not gesture.wanted for gesture in gestures):
        yield _false_pieces(task, mask, new[0], seeds), 0
    patch_of = vessel_patch if task.clicks == "tube" else lesion_patch
    spent = 0
    for gesture in gestures:
        # One patch may take in several gestures, or only a part of a long stroke.
        while spent < STROKE_EFFORT and len((left := gesture.unmet_in(mask)).voxels):
            patch = patch_of(task, evidence, mask, left, seeds)
            spent += patch.effort
            yield _unguarded(patch, left, seeds, evidence.grid.spacing[::-1]).joined_to(left.voxels), left.wanted
    yield from ((voxels, value) for value, voxels in new.items())


def _unguarded(patch: Patch, gesture: Gesture, seeds: Seeds, size: np.ndarray) -> Patch:
    """Return the patch, less what the seeds of other classes protect."""
    opposing = [voxels for value, voxels in seeds.items() if value != gesture.wanted]
    if not opposing:
        return patch
    places = (np.argwhere(patch.mask) + corner(patch.box)) * size
    own, other = (
        KDTree(voxels * size, balanced_tree=False).query(places)[0]
        for voxels in (gesture.voxels, np.concatenate(opposing))
    )
    free = patch.mask.copy()
    free[patch.mask] = other > GUARD * own
    return replace(patch, mask=free)


def _false_pieces(task: Task, mask: np.ndarray, erasing: np.ndarray, seeds: Seeds) -> np.ndarray:
    """Return the voxels of the minor, separate pieces that are erased from. Any other seed in one vouches for it."""
    box = bounding_box(mask, 0)
    marked = mask[box] > 0
    pieces, count = ndimage.label(marked, TOUCHING)
    sizes = np.bincount(pieces[marked], minlength=count + 1)
    false = np.zeros(count + 1, bool)
    false[pieces[rasterise(erasing, box)]] = True
    for value in seeds.keys() - {0}:
        false[pieces[rasterise(seeds[value], box)]] = False
    false &= (sizes > 0) & (sizes <= MINOR_SHARE[task.clicks] * sizes.sum())
    return np.argwhere(false[pieces]) + corner(box) if false.any() else erasing[:0]
