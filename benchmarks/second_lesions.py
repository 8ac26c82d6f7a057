"""Whether a small second lesion is marked, or at least named. Each is a copy of the patient's own tumour core."""

from collections.abc import Iterator

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

import pools
from bench import Bench
from figures import Result, figure
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.model import Model
from vessel_tumor.store.workspace import visiting
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import Example, labelled_cases, read_example

PLACES = 2
# In voxels of 1 mm: a copy lies this deep in the brain, and this far from the tumour.
DEPTH, CLEARANCE = 10, 25
MARKED_SHARE = 0.5


def pasted(example: Example, diameter: float, random: np.random.Generator) -> Iterator[tuple[Scan, np.ndarray]]:
    """Scans with one copy in the other hemisphere, each with the copy's voxels.

    Half are balls cut from the middle of the core, and half the whole core, shrunk to a ball's volume.
    """
    scan, core = example.scan, np.isin(example.label.voxels, TUMOR.values_of("tumor_core"))
    middle = np.array(np.unravel_index(ndimage.distance_transform_edt(core).argmax(), core.shape))
    midline, sides = np.nonzero(scan.tissue)[0].mean(), np.arange(core.shape[0])[:, None, None]
    free = ndimage.distance_transform_edt(ndimage.binary_fill_holes(scan.tissue)) > DEPTH
    free &= ndimage.distance_transform_edt(example.label.voxels == 0) > CLEARANCE
    places = np.argwhere(free & ((sides - midline) * np.sign(middle[0] - midline) < -DEPTH))
    offsets = np.indices((2 * DEPTH + 1,) * 3) - DEPTH
    shrinking = max(1, (6 * core.sum() / np.pi) ** (1 / 3) / diameter)
    cut = offsets + middle[:, None, None, None]
    shrunk = offsets * shrinking + np.argwhere(core).mean(0)[:, None, None, None]
    ball = (diameter / 2 + 0.5 - np.linalg.norm(offsets, axis=0)).clip(0, 1)

    def sampled(voxels: np.ndarray, source: np.ndarray, step: float) -> np.ndarray:
        return ndimage.map_coordinates(ndimage.uniform_filter(voxels.astype(np.float32), round(step)), source, order=1)

    for source, step, weight in ((cut, 1, ball), (shrunk, shrinking, sampled(core, shrunk, shrinking))):
        copies = [sampled(channel, source, step) for channel in scan.channels]
        for place in random.choice(places, PLACES):
            box = tuple(slice(centre - DEPTH, centre + DEPTH + 1) for centre in place)
            channels = [channel.astype(np.float32) for channel in scan.channels]
            for channel, copy in zip(channels, copies, strict=True):
                channel[box] += weight * (copy - channel[box])
            yield Scan(tuple(channels), scan.grid), np.argwhere(weight > 0.5) + place - DEPTH


def outcome(model: Model, scan: Scan, voxels: np.ndarray) -> str:
    prediction, centre = model.segment(scan), apply_affine(scan.grid.affine, voxels.mean(0))
    if np.mean(prediction.labels.voxels[tuple(voxels.T)] > 0) >= MARKED_SHARE:
        return "marked"
    return "named" if any(np.linalg.norm(one.position - centre) < DEPTH for one in prediction.left_out) else "missed"


def second_lesions(bench: Bench) -> Result:
    """Four copies of each size for each BraTS patient."""
    model, random = model_of(bench.starter(TUMOR), device_named("auto")), np.random.default_rng(0)
    outcomes: dict[int, dict[str, list[str]]] = {14: {}, 10: {}}
    with visiting(bench.studies("second-lesions", bench.scored(pools.gliomas))) as workspace:
        for case in labelled_cases(workspace, TUMOR):
            example = read_example(workspace, TUMOR, case)
            bench.require_unseen(bench.starter(TUMOR), example)
            for diameter, cases in outcomes.items():
                cases[case.id] = [outcome(model, *copy) for copy in pasted(example, diameter, random)]
    large, small = (np.concatenate(list(cases.values())) for cases in outcomes.values())
    figures = [
        figure("14 mm, marked", np.mean(large == "marked"), least=0.9),
        figure("10 mm, marked or named", np.mean(small != "missed"), least=0.7),
        figure("10 mm, marked", np.mean(small == "marked")),
    ]
    return {"figures": figures, "outcomes": outcomes}
