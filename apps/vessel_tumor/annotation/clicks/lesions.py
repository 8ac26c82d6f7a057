"""How far a gesture on a lesion's mask reaches: a small fitted network judges each point round it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from safetensors.numpy import load_file

from vessel_tumor.annotation.clicks.gestures import (
    Gesture,
    Patch,
    Seeds,
    apply_per_axis,
    dilate,
    interpolation_matrix,
    joined_to,
    rasterise,
)
from vessel_tumor.annotation.clicks.lesion_cues import STEP_MM, Lattice, Surroundings, movable
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.prepare import Box, bounding_box
from vessel_tumor.tasks import Task

# Fitted by benchmarks/fit_clicks.py.
WEIGHTS = Path(__file__).parents[2] / "weights" / "clicks"
LIKELY = 0.55
# A skin is a change that is no thicker than the second, further than the first from its seeds.
SKIN_REACH_MM, THINNEST_MM = 6.0, 1.0
# Each takes up to 8 MB.
KEPT_CLICKS = 16
# A point of the lattice takes about as long as this many voxels of a vessel's box.
POINT_EFFORT = 6


@dataclass(frozen=True, eq=False)
class ReachNetwork:
    """A three-layer perceptron over the cues of `Surroundings`."""

    weights: Mapping[str, np.ndarray]

    def chance(self, cues: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Return, for each point, the probability that the gesture's class would be an improvement there."""
        first, second, last = (self.weights[f"{layer}.weight"] for layer in (0, 2, 4))
        hidden = first[:, : len(cues)] @ cues
        hidden += (first[:, len(cues) :] @ shared + self.weights["0.bias"])[:, None]
        hidden = second @ np.maximum(hidden, 0, out=hidden)
        hidden += self.weights["2.bias"][:, None]
        logits = last[0] @ np.maximum(hidden, 0, out=hidden) + self.weights["4.bias"][0]
        return 0.5 + 0.5 * np.tanh(logits / 2)


@cache
def shipped_network(task_name: str) -> ReachNetwork:
    return ReachNetwork(load_file(WEIGHTS / f"{task_name}.safetensors"))


class LesionProposer:
    """Turns a gesture on a lesion's mask into a patch.

    Viewers resend every click, so the surroundings of the last request's clicks are kept for the next.
    """

    _last: ClassVar[WeakKeyDictionary[Evidence, dict[Hashable, Surroundings]]] = WeakKeyDictionary()

    def __init__(self, task: Task, network: ReachNetwork, evidence: Evidence, labels: np.ndarray) -> None:
        self._task, self._network, self._evidence, self._labels = task, network, evidence, labels
        self._earlier = self._last.get(evidence, {})
        self._kept: dict[Hashable, Surroundings] = {}
        LesionProposer._last = WeakKeyDictionary({evidence: self._kept})

    def __call__(self, gesture: Gesture, seeds: Seeds) -> Patch:
        around = self.surroundings(gesture)
        chance = np.zeros(around.lattice.shape, np.float32)
        chance[around.judged] = self._network.chance(around.cues(self._labels, seeds), around.shared)
        chance[around.seeds] = 1
        box, likely = _on_scan(chance, around, self._labels.shape)
        change = likely & movable(self._task, gesture).take(self._labels[box])
        if around.model_was_sure:
            # Such an error says nothing about where the rest of the edge lies.
            change = _remove_skin(change, rasterise(gesture.voxels, box), STEP_MM / around.lattice.step)
        return Patch(box, change, POINT_EFFORT * chance.size)

    def surroundings(self, gesture: Gesture) -> Surroundings:
        """Return the cues round a gesture, from the cache if it is a click on an unchanged mask."""
        if not gesture.is_click:
            return Surroundings(self._task, self._evidence, self._labels, gesture)
        seen = Lattice.round(gesture, self._evidence).nearest(self._labels)
        key = (gesture.wanted, gesture.voxels.tobytes(), seen.tobytes())
        around = self._kept.get(key) or self._earlier.get(key)
        around = around or Surroundings(self._task, self._evidence, self._labels, gesture)
        if len(self._kept) < KEPT_CLICKS:
            self._kept[key] = around
        return around


def _on_scan(chance: np.ndarray, around: Surroundings, shape: tuple[int, ...]) -> tuple[Box, np.ndarray]:
    """Return the likely points that are joined to the seeds, interpolated to the scan's voxels."""
    near = bounding_box(joined_to(chance > LIKELY, around.seeds), 1)
    box, weights = [], []
    for along, side, seeded, size in zip(
        around.lattice.positions, near, around.gesture.box(0, shape), shape, strict=True
    ):
        low, high = np.clip([np.ceil(along[side.start]), along[side.stop - 1] + 1], 0, size).astype(int)
        voxels = np.arange(min(low, seeded.start), max(high, seeded.stop))
        box.append(slice(int(voxels[0]), int(voxels[-1]) + 1))
        count = side.stop - side.start
        weights.append(interpolation_matrix(np.interp(voxels, along[side], np.arange(count)), count))
    return tuple(box), apply_per_axis(chance[near], weights) > LIKELY


def _remove_skin(change: np.ndarray, seeds: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Drop the thin parts of a change that lie far from its seeds."""
    thick = change.copy()
    steps = np.rint(THINNEST_MM / size).astype(int)
    for axis, count in enumerate(steps):
        planes = np.moveaxis(thick, axis, 0)
        for _ in range(count):
            planes[:-1] &= planes[1:]
    return change & (dilate(thick, steps) | dilate(seeds, (SKIN_REACH_MM / size).astype(int)))
