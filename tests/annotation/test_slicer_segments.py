"""Which class was meant where Slicer's segments overlap, against a model of them as sets of voxels."""

import numpy as np
import pytest

from support import AFFINE, SHAPE, classes, save_segmentation
from vessel_tumor.annotation.slicer_segments import after_scribble, is_export_of, newest_on_top, uncover
from vessel_tumor.annotation.viewer_state import Segments
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.labels import read_label
from vessel_tumor.tasks import TUMOR

VALUES = list(TUMOR.labels.values())
GRIDS = {"t1c": Grid(SHAPE, AFFINE)}


def exported(segments, order):
    voxels = np.zeros(SHAPE, np.uint8)
    for value in order:
        voxels[segments[value]] = value
    return voxels


@pytest.mark.parametrize("seed", range(20))
def test_scribbles_survive_an_export_in_any_order_of_segments(seed):
    random = np.random.default_rng(seed)
    meant, order = classes(seed), random.permutation(VALUES)
    segments, known = {value: meant == value for value in VALUES}, Segments(meant.copy(), np.zeros_like(meant))
    for value in random.choice(VALUES, 4).tolist():
        sent = exported(segments, order)
        before = uncover(sent, known)
        assert np.array_equal(before.top, meant) and is_export_of(sent, known)
        assert not is_export_of(np.zeros_like(sent), known)
        segments[value] = (meant == value) | (random.random(SHAPE) < 0.2)
        meant[segments[value]] = value
        known = after_scribble(before, sent, segments[value], np.zeros(SHAPE, bool), value)
    assert np.array_equal(uncover(exported(segments, order), known).top, meant)


@pytest.mark.parametrize("seed", range(5))
def test_the_brush_wins_over_what_the_server_sent_whichever_is_larger(tmp_path, seed):
    random, draft = np.random.default_rng(seed), classes(seed)
    brushed = random.choice([0, *VALUES], SHAPE, p=random.dirichlet([8, 1, 1, 1])).astype(np.uint8)
    layers = {name: (draft == value) | (brushed == value) for name, value in TUMOR.labels.items()}
    label = read_label(save_segmentation(tmp_path / "label.seg.nrrd", layers), [TUMOR], GRIDS)
    meant = newest_on_top(Segments(label.volume.voxels, label.covered), Segments(draft, np.zeros_like(draft)))
    assert np.array_equal(meant.top, np.where(brushed > 0, brushed, draft))


@pytest.mark.parametrize("seed", range(10))
def test_a_segmentation_is_read_from_split_voxels_and_padded_ends(tmp_path, seed):
    random, truth = np.random.default_rng(seed), classes(seed)
    parts, ends = random.integers(1, 4, 3), random.integers(0, 2, (3, 2))
    voxels = np.pad(np.kron(truth, np.ones(parts, np.uint8)), ends)
    affine = AFFINE @ np.diag([*1 / parts, 1])
    layers, corner = {name: voxels == value for name, value in TUMOR.labels.items()}, (1 - parts) / 2 - ends[:, 0]
    path = save_segmentation(tmp_path / "label.seg.nrrd", layers, corner, affine)
    assert np.array_equal(read_label(path, [TUMOR], GRIDS).volume.voxels, truth)
    for shift in (0.4, 7):
        with pytest.raises(Refusal, match="another scan"):
            read_label(save_segmentation(path, layers, corner + shift, affine), [TUMOR], GRIDS)
