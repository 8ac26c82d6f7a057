"""What tells whether a point shares the error that a gesture marks. Any change here needs the judge fitted again."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from vessel_tumor.annotation.clicks.gestures import Gesture, Seeds, blur, rasterise, sample_channels, voxel_size
from vessel_tumor.learning.evidence import CERTAIN, Evidence
from vessel_tumor.tasks import Task

STEP_MM = 2.0
REACH_MM = 40.0
FAR = 1000.0
FEW_SEEDS = 16
# The scaled log odds of a belief of 0.995.
SURE = 1.6


def ranks(task: Task) -> np.ndarray:
    """Return, for each voxel value, how many of the nested regions it lies in."""
    return np.bincount([value for region in task.regions for value in task.values_of(region)])


def movable(task: Task, gesture: Gesture) -> np.ndarray:
    """Return, for each voxel value, whether it lies on the wrong side of a boundary that the gesture disputes."""
    rank = ranks(task)
    wanted = rank[gesture.wanted]
    return rank < wanted if rank[gesture.found] < wanted else rank > wanted


@dataclass(frozen=True, eq=False)
class Lattice:
    """Points a fixed distance apart round a gesture, so that every scan shows the same geometry."""

    # The first point and the step between points, in the scan's voxels.
    origin: np.ndarray
    step: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def round(cls, gesture: Gesture, evidence: Evidence) -> "Lattice":
        """Return the lattice that reaches `REACH_MM` beyond a gesture, or to the scan's edge."""
        step = STEP_MM / voxel_size(evidence.grid, usual_mm=1.0, finest_mm=0.1)
        anchor = gesture.voxels[0]
        steps = np.rint((gesture.voxels - anchor) / step)
        reach = REACH_MM // STEP_MM
        low = np.maximum(steps.min(axis=0) - reach, np.floor(-anchor / step))
        high = np.minimum(steps.max(axis=0) + reach, np.ceil((evidence.grid.shape[::-1] - anchor - 1) / step))
        return cls(anchor + low * step, step, tuple(int(size) for size in high - low + 1))

    @property
    def positions(self) -> list[np.ndarray]:
        return [self.origin[axis] + np.arange(size) * self.step[axis] for axis, size in enumerate(self.shape)]

    def nearest(self, voxels: np.ndarray) -> np.ndarray:
        """Return a volume's value at the voxel nearest to each point."""
        # `take` would first copy the whole of a flipped scan.
        places = zip(self.positions, voxels.shape, strict=True)
        return voxels[np.ix_(*(np.rint(along).astype(int).clip(0, size - 1) for along, size in places))]

    def rasterise(self, voxels: np.ndarray) -> np.ndarray:
        """Return a mask of the points that are nearest to these voxel indices."""
        points = np.rint((voxels - self.origin) / self.step).astype(int)
        return rasterise(points, tuple(slice(0, size) for size in self.shape))


class Surroundings:
    """The cues at the lattice's `judged` points. Most are the same whatever other seeds there are."""

    def __init__(self, task: Task, evidence: Evidence, labels: np.ndarray, gesture: Gesture) -> None:
        self.gesture = gesture
        self._movable = movable(task, gesture)
        self.lattice = lattice = Lattice.round(gesture, evidence)
        self.seeds = seeds = lattice.rasterise(gesture.voxels)
        present = lattice.nearest(labels)
        distance = _distance_mm(seeds)
        regions = (ranks(task) > np.arange(len(task.regions))[:, None]).astype(np.float32)
        inside = regions.take(present, axis=1)
        outline_only = max(gesture.wanted, gesture.found) > len(task.labels)
        odds = _log_odds(evidence, lattice, inside, outline_only=outline_only)
        dispute = regions[:, gesture.wanted] - regions[:, gesture.found]
        support = np.tensordot(dispute / max(1.0, float(np.abs(dispute).sum())), odds, 1)

        self.model_was_sure = bool(support[seeds].mean() < -SURE)

        image = sample_channels(evidence, evidence.prepared.image.numpy(), lattice.positions)
        self._looks = (image + blur(image, 0.8)) / 2
        offset = self._looks - self._looks[:, seeds].mean(axis=1).reshape(-1, 1, 1, 1)
        unlike = _length(offset)
        masks = np.array([present == gesture.wanted, present == gesture.found, _length(image) < 0.01], np.float32)
        context = np.concatenate([blur(masks, 1.0), blur(masks[:2], 3.0), [blur(support, 2.0), support]])
        doubt = np.maximum(support[seeds].mean() - support, 0)
        paths = _path_costs(np.array([unlike**2 / 2, 1.5 * doubt + 1 - masks[1]]) + 0.02, seeds)

        self.judged = (distance <= REACH_MM) & _bordering(self._movable[present] | seeds)
        self._points = np.flatnonzero(self.judged)
        self.distance = self._at_points(distance)
        # How the two classes look nearby, relative to the seeds.
        nearby = masks[:2].reshape(2, -1) * np.exp(-((distance.ravel() / 20) ** 2))
        typical = nearby @ offset.reshape(len(offset), -1).T / (nearby.sum(axis=1, keepdims=True) + 1)
        directions = np.array([*typical, typical[0] - typical[1]])
        offset = self._at_points(offset)
        leanings = directions / ((directions**2).sum(axis=1, keepdims=True) + 0.5) @ offset
        gap, depth = (distance[mask].min(initial=REACH_MM) for mask in (masks[0] > 0, masks[1] == 0))
        sizes = [self._at_points(unlike), self._at_points(blur(unlike, 1.5)), self.distance / 2]
        self._own = np.concatenate(
            [
                self._at_points(image) / 2,
                offset,
                np.abs(offset),
                leanings.clip(-3, 3),
                *map(self._at_points, (odds, inside, masks, context)),
                np.log(np.array([*self._at_points(paths), *sizes, self.distance / (gap + 2)], np.float32) + 1),
                [self.distance / 20],
            ]
        )
        # The cues that all points share.
        self.shared = np.concatenate(
            [
                regions[:, gesture.wanted],
                regions[:, gesture.found],
                context[:, seeds].mean(axis=1),
                np.log1p([gap, depth, *np.linalg.norm(typical, axis=1)]),
                np.log(inside[:, distance <= REACH_MM].sum(axis=1) + 20) / 2,
                [np.log(np.count_nonzero(seeds)) / 3, outline_only],
            ],
            dtype=np.float32,
        )

    def cues(self, labels: np.ndarray, seeds: Seeds) -> np.ndarray:
        """Return the network's input as (cue, point).

        Further seeds of the gesture's class show that the error is wide, and opposing ones where it ends.
        """
        allies, objectors = np.zeros((2, *self.lattice.shape), bool)
        for value, voxels in seeds.items():
            if value == self.gesture.wanted:
                allies |= self.lattice.rasterise(voxels[labels[tuple(voxels.T)] != value])
            elif self._movable[value]:
                objectors |= self.lattice.rasterise(voxels)
        return np.concatenate(
            [self._own, self._cues_from_seeds(allies & ~self.seeds), self._cues_from_seeds(objectors)]
        )

    def _cues_from_seeds(self, others: np.ndarray) -> np.ndarray:
        if not others.any():
            return np.zeros((5, len(self._points)), np.float32)
        distance = self._at_points(_distance_mm(others))
        near = np.exp(-distance / 20)
        unlike = _length(self._at_points(self._looks) - self._looks[:, others].mean(axis=1, keepdims=True))
        several = np.full_like(near, min(np.count_nonzero(others), 3) / 3)
        nearer = self.distance / (self.distance + distance + 1)
        return 2 * np.array([np.exp(-distance / 6), near, nearer, near * np.exp(-unlike), several])

    def _at_points(self, fields: np.ndarray) -> np.ndarray:
        return fields.reshape(*fields.shape[:-3], -1).take(self._points, axis=-1)


def _log_odds(evidence: Evidence, lattice: Lattice, inside: np.ndarray, *, outline_only: bool) -> np.ndarray:
    """Return each region's log odds, scaled to about -2..2.

    The mask counts where it has overruled the model, or none was assessed.
    """
    beliefs = 0.1 + 0.8 * inside
    assessed = sample_channels(evidence, evidence.beliefs[: 1 if outline_only else None], lattice.positions) / CERTAIN
    np.copyto(beliefs[: len(assessed)], assessed, where=np.abs(assessed - inside[: len(assessed)]) < 0.9)
    return np.log((beliefs + 0.003) / (1.003 - beliefs)) / 3


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("c...,c...->...", vectors, vectors))


def _bordering(mask: np.ndarray) -> np.ndarray:
    return blur(mask.astype(np.float32), 0.5) > 0.005


def _distance_mm(seeds: np.ndarray) -> np.ndarray:
    if np.count_nonzero(seeds) > FEW_SEEDS:
        return ndimage.distance_transform_edt(~seeds, STEP_MM).astype(np.float32)
    squares = np.full(seeds.shape, np.inf, np.float32)
    for seed in np.transpose(np.unravel_index(np.flatnonzero(seeds), seeds.shape)):
        z, y, x = (np.arange(-at, size - at, dtype=np.float32) ** 2 for size, at in zip(seeds.shape, seed, strict=True))
        np.minimum(squares, z[:, None, None] + y[:, None] + x, out=squares)
    return STEP_MM * np.sqrt(squares)


def _path_costs(tolls: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return each channel's least sum of tolls on a way from a seed, by two rounds of sweeps along the axes."""
    costs = np.where(seeds, np.float32(0), np.full_like(tolls, FAR))
    for axis in (1, 2, 3) * 2:
        costs, prices = (np.ascontiguousarray(np.moveaxis(field, axis, 0)) for field in (costs, tolls))
        for planes, asked in ((costs, prices), (costs[::-1], prices[::-1])):
            for before, here, price in zip(planes[:-1], planes[1:], asked[1:], strict=True):
                np.minimum(here, before + price, out=here)
        costs = np.moveaxis(costs, 0, axis)
    return costs
