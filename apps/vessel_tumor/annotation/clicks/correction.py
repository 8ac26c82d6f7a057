"""Correcting a mask by clicks and scribbles. Each is judged against the same mask, so their order does not matter."""

from collections.abc import Callable, Iterator
from functools import partial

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
    joined_to,
    rasterise,
)
from vessel_tumor.annotation.clicks.lesions import LesionProposer, shipped_network
from vessel_tumor.annotation.clicks.one_class import OneClassProposer, Proposer
from vessel_tumor.annotation.clicks.vessels import vessel_patch
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.prepare import bounding_box
from vessel_tumor.tasks import TUMOR, VESSEL, Task

# A change keeps out of voxels whose distance to an opposing seed is at most this share of that to its own.
GUARD = 0.75
# A separate piece with at most this share of the mask goes whole at a background seed. A tree has several real ones.
MINOR_SHARE, MINOR_TUBULAR_SHARE = 0.2, 0.05
# So does a lesion without parts, up to this size, at a seed this near its middle as a share of its radius.
SMALL_LESION_ML, CENTRAL = 20.0, 0.45
MOST_CLICKS = 200
# Strokes are extended, the largest first, until this much is spent: about a second. The others count as drawn.
STROKE_EFFORT = 6_000_000


def correct_labels(task: Task, evidence: Evidence, labels: np.ndarray, seeds: Seeds) -> np.ndarray:
    """Return a copy of the labels in which each seed, and the error round it, has the seed's class."""
    return apply_gestures(task, _proposer(task, evidence, labels.T), evidence.grid, labels, seeds)


def _proposer(task: Task, evidence: Evidence, labels: np.ndarray) -> Proposer:
    """Choose what turns the task's gestures into patches.

    The rules were fitted to the built-in tasks. Another task's gestures are put to them one class at a time.
    """

    def tubes(evidence: Evidence, labels: np.ndarray) -> Proposer:
        return partial(vessel_patch, evidence, labels)

    proposer_for: Callable[[Evidence, np.ndarray], Proposer]
    if task.clicks == "tube":
        standard, proposer_for = VESSEL, tubes
    else:
        standard, proposer_for = TUMOR, partial(LesionProposer, TUMOR, shipped_network(TUMOR.name))
    if (task.sequences, task.regions, task.labels) == (standard.sequences, standard.regions, standard.labels):
        return proposer_for(evidence, labels)
    return OneClassProposer(task, evidence, labels, standard, proposer_for)


def apply_gestures(task: Task, propose: Proposer, grid: Grid, labels: np.ndarray, seeds: Seeds) -> np.ndarray:
    """Return the labels with each gesture's patch painted in.

    Labels and seeds run (x, y, z) here, and (z, y, x) from here on.
    """
    base = labels.T
    size = grid.spacing[::-1]
    given = {value: _sort_unique(voxels[:, ::-1], base.shape) for value, voxels in sorted(seeds.items()) if len(voxels)}
    result = base.copy(order="K")
    for gesture, patch in _resolve_conflicts(list(_proposals(propose, base, given)), given, size, base.shape):
        result[patch.box][joined_to(patch.mask, rasterise(gesture.voxels, patch.box))] = gesture.wanted
    if 0 in given and base[tuple(given[0].T)].any():
        false = _false_pieces(task, grid, base, given)
        result[false.box][false.mask] = 0
    for value, voxels in given.items():
        result[tuple(voxels.T)] = value
    return result.T


def _sort_unique(voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.transpose(np.unravel_index(np.unique(np.ravel_multi_index(tuple(voxels.T), shape)), shape))


def _proposals(propose: Proposer, base: np.ndarray, seeds: Seeds) -> Iterator[tuple[Gesture, Patch]]:
    gestures = sorted(gestures_of(base, seeds), key=lambda gesture: -len(gesture.voxels))
    # A stroke that grazes an error leaves single voxels too, so beside strokes everything counts against the budget.
    only_clicks = sum(map(len, seeds.values())) <= MOST_CLICKS
    spent = 0
    for gesture in gestures:
        if only_clicks or spent < STROKE_EFFORT:
            patch = propose(gesture, seeds)
            spent += patch.effort
            yield gesture, patch


def _resolve_conflicts(
    proposals: list[tuple[Gesture, Patch]], seeds: Seeds, size: np.ndarray, shape: tuple[int, ...]
) -> Iterator[tuple[Gesture, Patch]]:
    """Yield the patches less what opposing seeds protect. A voxel that two classes claim goes to the nearer."""
    if len(seeds) == 1 or not proposals:
        yield from proposals
        return
    opposing = {
        wanted: _tree(np.concatenate([voxels for value, voxels in seeds.items() if value != wanted]), size)
        for wanted in {gesture.wanted for gesture, _ in proposals}
    }
    claims = []
    for gesture, patch in proposals:
        voxels = np.argwhere(patch.mask & ~rasterise(gesture.voxels, patch.box)) + corner(patch.box)
        own = _tree(gesture.voxels, size).query(voxels * size)[0]
        other = opposing[gesture.wanted].query(voxels * size, distance_upper_bound=own.max(initial=0))[0]
        free = other > GUARD * own
        flat = np.ravel_multi_index(tuple(voxels[free].T), shape)
        claims.append((flat, own[free], np.full(len(flat), gesture.wanted)))
    places, distances, values = map(np.concatenate, zip(*claims, strict=True))
    order = np.argsort(distances, kind="stable")
    claimed, nearest = np.unique(places[order], return_index=True)
    winners = values[order[nearest]]
    for (gesture, patch), (own_places, _, _) in zip(proposals, claims, strict=True):
        won = own_places[winners[np.searchsorted(claimed, own_places)] == gesture.wanted]
        yield gesture, Patch(patch.box, rasterise(np.transpose(np.unravel_index(won, shape)), patch.box))


def _tree(voxels: np.ndarray, size: np.ndarray) -> KDTree:
    return KDTree(voxels * size, balanced_tree=False)


def _false_pieces(task: Task, grid: Grid, base: np.ndarray, seeds: Seeds) -> Patch:
    """Return the separate pieces that background seeds mean as a whole. Any other seed in a piece vouches for it."""
    box = bounding_box(base, 0)
    values = base[box]
    pieces, count = ndimage.label(values, TOUCHING)
    sizes = np.bincount(pieces[values > 0], minlength=count + 1)
    doubted, vouched = np.zeros((2, count + 1), bool)
    for value, voxels in seeds.items():
        inside = voxels[base[tuple(voxels.T)] > 0] - corner(box)
        flags = vouched if value else doubted
        flags[pieces[tuple(inside.T)]] = True
    doubted &= ~vouched
    minor_share = MINOR_TUBULAR_SHARE if task.clicks == "tube" else MINOR_SHARE
    false = doubted & (sizes <= minor_share * sizes.sum())
    if task.clicks == "lesion":
        for piece in np.flatnonzero(doubted & ~false & (sizes * grid.voxel_ml <= SMALL_LESION_ML)):
            voxels = np.argwhere(pieces == piece)
            clicked = voxels[rasterise(seeds[0], box)[tuple(voxels.T)]]
            middle, spacing = voxels.mean(axis=0), grid.spacing[::-1]
            radius = np.linalg.norm(voxels.std(axis=0) * spacing)
            central = np.linalg.norm((clicked - middle) * spacing, axis=1).min() <= CENTRAL * radius
            false[piece] = central and np.ptp(values[tuple(voxels.T)]) == 0
    return Patch(box, false[pieces] if false.any() else np.zeros(pieces.shape, bool))
