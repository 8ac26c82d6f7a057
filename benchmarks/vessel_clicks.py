"""How much of a missed branch one click recovers: on a real angiogram and a rendered tree, both new to the starter."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial import KDTree

from bench import Bench
from figures import Result, figure
from rendering import studies
from vessel_tumor.annotation.clicks.correction import correct_labels
from vessel_tumor.annotation.clicks.gestures import TOUCHING, dilate
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.morphometry.branches import branches_of
from vessel_tumor.imaging.morphometry.centrelines import skeleton
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.devices import chosen_device
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.tasks import VESSEL

BRANCHES, SHORTEST_MM = 30, 8.0
# What is erased round a branch, beyond its radius.
ERASED_MM = 1.5


class Miss(NamedTuple):
    evidence: Evidence
    mask: np.ndarray
    # The voxels of the branch's centre line that the mask is not within a voxel of.
    line: np.ndarray


@dataclass(frozen=True)
class Drafted:
    evidence: Evidence
    draft: np.ndarray
    truth: Volume

    def own_misses(self) -> Iterator[Miss]:
        """The longest stretches of the label's centre line that the draft misses."""
        missed = skeleton(self.truth.voxels > 0) & ~dilate(self.draft > 0, 1)
        pieces = ndimage.value_indices(ndimage.label(missed, TOUCHING)[0], ignore_value=0).values()
        for line in sorted(map(np.transpose, pieces), key=len, reverse=True)[:BRANCHES]:
            if np.linalg.norm(np.ptp(line, axis=0) * self.truth.grid.spacing) >= SHORTEST_MM:
                yield Miss(self.evidence, self.draft, line)

    def erased_branches(self) -> Iterator[Miss]:
        """Branches of the label at random, each erased from the draft and from the model's beliefs."""
        grid, branches = self.truth.grid, branches_of(self.truth)
        marked = np.argwhere(self.draft)
        tree = KDTree(apply_affine(grid.affine, marked))
        long = [one for one in branches if one.length_mm >= SHORTEST_MM + 4 * ERASED_MM]
        for index in np.random.default_rng(0).permutation(len(long))[:BRANCHES]:
            branch, mask = long[index], self.draft.copy(order="F")
            # The forks at its ends stay.
            ends = np.linalg.norm(branch.points[:, None] - branch.points[[0, -1]], axis=2).min(axis=1)
            points = branch.points[ends > branch.radius_mm + 2 * ERASED_MM]
            near = tree.query_ball_point(points, branch.radius_mm + ERASED_MM)
            erased = marked[sorted({voxel for some in near for voxel in some})]
            if len(erased):
                mask[tuple(erased.T)] = 0
                line = np.rint(apply_affine(np.linalg.inv(grid.affine), points)).astype(int)
                yield Miss(self._unaware_of(mask != self.draft), mask, line)

    def _unaware_of(self, erased: np.ndarray) -> Evidence:
        kept = self.evidence.prepared.to_working(dilate(erased, 2)) == 0
        return replace(self.evidence, beliefs=self.evidence.beliefs * np.asarray(kept))

    def clicked(self, miss: Miss) -> tuple[float, float]:
        """After a click in its middle: the branch's share within a voxel of the mask, and the ml added astray."""
        middle = miss.line[np.linalg.norm(miss.line - miss.line.mean(axis=0), axis=1).argmin()]
        after = correct_labels(VESSEL, miss.evidence, miss.mask, [{1: middle[None]}])
        added = np.argwhere((after != miss.mask).T)[:, ::-1]
        found = _is_near(after, miss.line, 1)
        astray = ~(_is_near(self.truth.voxels, added, 2) | _is_near(self.draft, added, 1))
        return float(found.mean()), float(astray.sum() * self.truth.grid.voxel_ml)


def _is_near(mask: np.ndarray, voxels: np.ndarray, reach: int) -> np.ndarray:
    offsets = np.argwhere(np.ones((2 * reach + 1,) * 3)) - reach
    return mask[tuple((voxels[:, None] + offsets).clip(0, np.array(mask.shape) - 1).T)].any(axis=0)


def drafted(bench: Bench, scan: Volume, truth: np.ndarray) -> Drafted:
    prediction = model_of(bench.starter(VESSEL), chosen_device("auto")).segment(Scan.of({"tof": scan}))
    return Drafted(prediction.evidence, prediction.labels.voxels, Volume(truth, scan.grid))


def vessel_clicks(bench: Bench) -> Result:
    rendering = studies.whole_head(bench.data, studies.TEST_TREE, studies.TEST_ANGIOGRAM)
    scans = {
        "angiogram": studies.angiogram(bench.data, studies.TEST_ANGIOGRAM),
        "rendered tree": (rendering.scan, rendering.label.voxels > 0),
    }
    figures, clicks = [], {}
    for name, (scan, truth) in scans.items():
        one = drafted(bench, scan, truth)
        for kind, misses in (("erased branches", one.erased_branches()), ("the starter's misses", one.own_misses())):
            clicks[f"{name}, {kind}"] = [one.clicked(miss) for miss in misses]
            recovered, astray = np.transpose(clicks[f"{name}, {kind}"])
            figures.append(figure(f"{name}, {kind}: share recovered", recovered.mean(), least=0.8))
            figures.append(figure(f"{name}, {kind}: most ml added astray", astray.max()))
    return {"figures": figures, "clicks": clicks}
