"""How well the vessel starter follows thin vessels: on a rendered tree and on a real angiogram, both new to it."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage.filters import apply_hysteresis_threshold, frangi

from bench import Bench
from figures import Result, figure
from harness import dice
from rendering import studies
from rendering.heads import SURFACE_MM, Head
from rendering.tof import Rendering
from vessel_tumor.evaluation.case_metrics import centre_line_dice
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.morphometry.centrelines import skeleton
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.model import Model
from vessel_tumor.preprocessing.registration import resample_mean
from vessel_tumor.tasks import VESSEL

THIN_MM, DIMMEST = 1.0, 1.5
# The rivals' settings, of which each gets the best on the very scan that is scored.
THRESHOLDS = np.arange(1.3, 2.05, 0.1)
FRANGI_SIGMAS = ((0.8, 1.5), (1.0, 2.0, 3.0))
FRANGI_HIGH, FRANGI_LOW = (99.8, 99.95, 99.99), (99.0, 99.3, 99.6)


def _segmented(bench: Bench, scan: Volume) -> np.ndarray:
    return model_of(bench.starter(VESSEL), device_named("auto")).segment(Scan.of({"tof": scan})).labels.voxels > 0


def thin_recall(rendering: Rendering, mask: np.ndarray) -> float:
    """The share of the thin, visible centre line whose very voxel is marked."""
    thin = (rendering.widths < THIN_MM) & (rendering.brightness >= DIMMEST)
    return float(mask[tuple(rendering.centres[thin].T)].mean())


def _frangi_masks(scan: np.ndarray) -> Iterator[np.ndarray]:
    for sigmas in FRANGI_SIGMAS:
        vesselness = frangi(scan, sigmas, gamma=0.15, black_ridges=False)
        for low, high in itertools.product(
            *(np.percentile(vesselness, levels) for levels in (FRANGI_LOW, FRANGI_HIGH))
        ):
            yield apply_hysteresis_threshold(vesselness, low, high)


def rendered_tree(bench: Bench) -> Result:
    """A simulation: the test tree over the test angiogram's tissue."""
    rendering = studies.whole_head(bench.data, studies.TEST_TREE, studies.TEST_ANGIOGRAM)
    scan, truth = rendering.scan.voxels, rendering.label.voxels > 0
    mask = _segmented(bench, rendering.scan)
    own = centre_line_dice(mask, truth)
    by_threshold = [centre_line_dice(scan > level, truth) for level in THRESHOLDS]
    by_frangi = [centre_line_dice(rival, truth) for rival in _frangi_masks(scan)]
    draw_projections(bench.folder / "rendered-tree.png", scan, truth, mask)
    figures = [
        figure("thin centre line found", thin_recall(rendering, mask), least=0.85),
        figure("clDice", own),
        figure("Dice", dice(mask, truth)),
        figure("clDice above the best threshold's", own - max(by_threshold), least=0.1),
        figure("clDice above the best Frangi filter's", own - max(by_frangi), least=0.1),
    ]
    return {"figures": figures, "thresholds": by_threshold, "frangi": by_frangi}


def unseen_angiogram(bench: Bench) -> Result:
    """The test angiogram, against its manual label."""
    scan, truth = studies.angiogram(bench.data, studies.TEST_ANGIOGRAM)
    mask = _segmented(bench, scan)
    line, added = skeleton(truth), skeleton(mask) & ~ndimage.binary_dilation(truth)
    outside = resample_mean(Head.of(scan).distance, scan.grid, np.inf) > 2 * SURFACE_MM
    draw_projections(bench.folder / "unseen-angiogram.png", scan.voxels, truth, mask)
    figures = [
        figure("manual centre line found", mask[line].mean(), least=0.97),
        figure("the same, within 8 mm of the brain", mask[line & ~outside].mean()),
        figure("share of the manual centre line that lies further out", outside[line].mean()),
        figure("Dice", dice(mask, truth)),
        figure("added centre line, as a multiple of the label's", added.sum() / line.sum()),
        figure("share of that over 8 mm from the brain", outside[added].mean()),
    ]
    return {"figures": figures}


def vessel_fast_path(bench: Bench) -> Result:
    """What the starter loses on both scans by its 8-bit copy, against its exact weights outlined at 0.5."""
    version = bench.starter(VESSEL)
    exact = Model.in_onnx_runtime(VESSEL, version.card.recipe.changed(outline=0.5), version.weights, None)
    models = exact, model_of(version, device_named("cpu"))

    def lost(scan: Volume, truth: np.ndarray, recall: Callable[[np.ndarray], float]) -> np.ndarray:
        masks = (model.segment(Scan.of({"tof": scan})).labels.voxels > 0 for model in models)
        return np.subtract(*((dice(mask, truth), recall(mask)) for mask in masks))

    rendering = studies.whole_head(bench.data, studies.TEST_TREE, studies.TEST_ANGIOGRAM)
    scan, truth = studies.angiogram(bench.data, studies.TEST_ANGIOGRAM)
    losses = {
        "rendered tree": lost(rendering.scan, rendering.label.voxels > 0, partial(thin_recall, rendering)),
        "angiogram": lost(scan, truth, lambda mask: mask[skeleton(truth)].mean()),
    }
    figures = [figure(f"{name}: Dice lost", one[0], most=0.003) for name, one in losses.items()]
    figures += [figure(f"{name}: centre line lost", one[1], most=0) for name, one in losses.items()]
    return {"figures": figures}


def draw_projections(path: Path, scan: np.ndarray, truth: np.ndarray, mask: np.ndarray) -> None:
    """The scan above and the masks below: white where both mark, green for the model alone, red for the label alone."""
    picture, middle = (
        Figure(figsize=(21, 13), layout="tight"),
        tuple(slice(size // 4, -size // 4) for size in scan.shape),
    )
    views = [(0, np.s_[:]), (1, np.s_[:]), (2, np.s_[:, :, middle[2]])]
    for (above, below), (axis, part) in zip(picture.subplots(2, 3).T, views, strict=True):
        label, found = truth[part].any(axis).T, mask[part].any(axis).T
        missed = (truth & ~ndimage.binary_dilation(mask))[part].any(axis).T
        above.imshow(scan[part].max(axis).T, cmap="gray", origin="lower")
        below.imshow(np.dstack([label, found & ~missed, label & found & ~missed]).astype(float), origin="lower")
    picture.savefig(path, dpi=90)
