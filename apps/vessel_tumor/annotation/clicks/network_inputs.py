"""What the click network is shown of a gesture. Any change here needs the network trained again.

It is one question for every task: which of the voxels that the gesture may move should take its class?
"""

from functools import cache

import numpy as np

from vessel_tumor.annotation.clicks.gestures import Gesture, Seeds
from vessel_tumor.annotation.clicks.lattice import POINTS_MM, SIDE, Lattice
from vessel_tumor.learning.evidence import CERTAIN, Evidence
from vessel_tumor.tasks import TUMOR, Task

CHANNELS, SCALARS = 18, 16
# Further sequences count only in the likeness to the gesture's spot.
SHOWN_SEQUENCES = 4
DISTANCE_MM = np.sqrt(POINTS_MM[:, None, None] ** 2 + POINTS_MM[:, None] ** 2 + POINTS_MM**2)
SPOT_MM, SEED_MM, SURROUNDINGS_MM, DEEPEST_MM = 1.5, 4.0, 15.0, 16.0


@cache
def membership(task: Task) -> np.ndarray:
    """Return (voxel value, region): whether the one lies in the other."""
    values = np.arange(max(task.names.values()) + 1)
    return np.transpose([np.isin(values, task.values_of(region)) for region in task.regions])


def movable(task: Task, gesture: Gesture) -> np.ndarray:
    """Return, for each voxel value, whether the gesture may change it.

    That is the class that it lands on, and any on the same side of a region's edge that it disputes. A class that
    lies beside the wanted one, neither within nor round it, is left alone.
    """
    inside = membership(task)
    wanted, found = inside[gesture.wanted], inside[gesture.found]
    same_side = ((inside == found) & (found != wanted)).any(axis=1)
    nested = (inside <= wanted).all(axis=1) | (inside >= wanted).all(axis=1)
    return (same_side & nested) | (np.arange(len(inside)) == gesture.found)


def network_inputs(
    task: Task,
    evidence: Evidence,
    labels: np.ndarray,
    gesture: Gesture,
    seeds: Seeds,
    lattice: Lattice,
    image: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the channels on the lattice, and the scalars. `image` holds the scan's sequences on that lattice."""
    may_move = movable(task, gesture)
    shares = lattice.class_shares(labels, len(may_move))
    free = shares[may_move].sum(axis=0)
    spot = lattice.bumps(gesture.voxels, max(SPOT_MM, lattice.size.max() / 4))
    # People click in the midst of an error, so the way to the mask's edge tells how thick that is.
    depth = float(np.clip(DISTANCE_MM[free < 0.5].min(initial=DEEPEST_MM), SPOT_MM, DEEPEST_MM))
    on_spot = _mean(image, spot * (free + 0.01))
    around = _mean(image, np.exp(-0.5 * (DISTANCE_MM / SURROUNDINGS_MM) ** 2) * (free + 0.01))
    inside = membership(task)
    disputed = inside[gesture.wanted].astype(int) - inside[gesture.found]
    outer, inner = (_log_odds(evidence, lattice, index) * int(disputed[index]) for index in _ends(disputed))
    odds_on_spot = float(_mean(outer[None], spot)[0])
    none = np.zeros((0, 3), int)
    agreeing, opposing = (
        lattice.bumps(np.concatenate([none, *(seeds[value] for value in seeds if may_move[value] == side)]), SEED_MM)
        for side in (False, True)
    )
    shown = np.zeros((SHOWN_SEQUENCES, SIDE, SIDE, SIDE), np.float32)
    shown[: len(image)] = image[:SHOWN_SEQUENCES] / 2
    channels = [
        *shown,
        *_likeness(image, on_spot, around),
        *(2 * free - 1, shares[gesture.wanted], shares[gesture.found], 1 - shares[0]),
        *(outer, inner, np.clip(2 * (outer - odds_on_spot), -1, 1)),
        *(2 * spot, 2 * lattice.bumps(gesture.voxels, depth), 1.5 - DISTANCE_MM / 25, agreeing, 2 * opposing),
    ]
    scalars = [
        *np.log(lattice.size).clip(-1, 2),
        *np.pad(on_spot / 2, (0, SHOWN_SEQUENCES))[:SHOWN_SEQUENCES],
        *_glioma_regions(task, disputed),
        *(np.sign(disputed.sum()), np.log(depth / 4), odds_on_spot, outer.any(), gesture.is_click),
        np.log1p(np.linalg.norm(on_spot - around)),
    ]
    return np.stack(channels, dtype=np.float32), np.array(scalars, np.float32)


def _mean(channels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return channels.reshape(len(channels), -1) @ weights.ravel() / weights.sum()


def _ends(disputed: np.ndarray) -> np.ndarray:
    """Return the outermost and the innermost disputed region. An outline and its shell dispute none."""
    return np.flatnonzero(disputed)[[0, -1]] if disputed.any() else np.zeros(2, int)


def _likeness(image: np.ndarray, on_spot: np.ndarray, around: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how like the spot each point is, and where it lies between the spot's surroundings, at 0, and it, at 1.

    Neither depends on the sequences' order, nor on whether a lesion is bright or dark in them.
    """
    difference, contrast = image - on_spot[:, None, None, None], on_spot - around
    spread = np.float32(contrast @ contrast + 0.25)
    likeness = 1 / (1 + 4 * np.einsum("c...,c...->...", difference, difference) / spread)
    return 2 * likeness, np.clip(1 + np.tensordot(contrast, difference, 1) / spread, -1, 2)


def _log_odds(evidence: Evidence, lattice: Lattice, region: int) -> np.ndarray:
    """Return the model's belief in a region, scaled to about -1..1. It is 0 if it knows of none nearby."""
    beliefs = lattice.sample(evidence, evidence.beliefs[region : region + 1]) if region < len(evidence.beliefs) else 0
    if not np.any(beliefs):
        return np.zeros((SIDE, SIDE, SIDE), np.float32)
    return np.log((beliefs + 1) / (CERTAIN + 1 - beliefs))[0] / 4


def _glioma_regions(task: Task, disputed: np.ndarray) -> list[int]:
    """Return whether each glioma region gains or loses. In other tasks, the network does not know what it looks at."""
    by_name = dict(zip(task.regions, disputed, strict=True)) if task.sequences == TUMOR.sequences else {}
    return [by_name.get(region, 0) for region in TUMOR.regions]
