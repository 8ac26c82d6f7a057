"""What lets a vessel model follow thin vessels: its grid, its slices, its loss, and what it is not taught."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from support import save, save_vessels
from vessel_tumor.evaluation.case_metrics import centre_line_dice
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.morphometry.centrelines import skeleton
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import segment
from vessel_tumor.learning.dim_tubes import omitted_tubes
from vessel_tumor.learning.engines import Engine
from vessel_tumor.learning.losses import missed_skeleton
from vessel_tumor.learning.patches import Batch, PatchBank
from vessel_tumor.learning.pieces import drop_doubtful_pieces, numbered_pieces
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.learning.slicewise import probabilities
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import VESSEL
from vessel_tumor.training.plan import plan_training

RECIPE = VESSEL.recipes["default"]


@pytest.mark.parametrize("seed", range(12))
def test_slices_predicted_together_each_land_in_their_own_place(seed):
    random = np.random.default_rng(seed)
    slices, neighbours = int(random.integers(1, 6)), int(random.integers(0, 3))
    recipe = RECIPE.changed(network={"slices": slices, "neighbours": neighbours}, mirroring=bool(seed % 2))
    image = 1 + random.random((1, *random.integers(1, 40, 3)), np.float32)
    engine = Engine(lambda batch: batch[:, neighbours : neighbours + slices], int(random.integers(100, 5000)), 2)
    found = np.zeros_like(image)
    probabilities(engine, recipe, image, found)
    assert np.allclose(found, image)


@pytest.mark.parametrize("seed", range(6))
def test_an_angiograms_tissue_is_looked_at_and_its_air_is_not(seed):
    random, pixels = np.random.default_rng(seed), []
    image = random.uniform(0, 0.6, (1, 40, 250, 260)).astype(np.float32)
    corner = random.integers(0, (25, 170, 180))
    image[(0, *map(slice, corner, np.add(corner, (15, 80, 80))))] = 1.2
    # A lone dim vessel, far from the rest.
    image[(0, *random.integers(0, image.shape[1:]))] = 1.5
    engine = Engine(lambda batch: pixels.append(batch[:, 2:-2].size) or batch[:, 2:-2], 60_000)
    found = np.zeros_like(image)
    probabilities(engine, RECIPE, image, found)
    assert np.array_equal(found > 1, image > 1)
    assert sum(pixels) < image.size / 2


@pytest.mark.parametrize("seed", range(40))
def test_pieces_are_those_that_scipy_labels(seed):
    random = np.random.default_rng(seed)
    mask = random.random(random.integers(1, 14, 3)) < random.choice([0.03, 0.08, 0.15, 0.6])
    mask[tuple(random.integers(0, mask.shape))] = True
    expected = ndimage.label(mask, np.ones((3, 3, 3)))[0][mask] - 1
    assert np.array_equal(numbered_pieces(mask.nonzero(), mask.shape), expected)


def test_a_patchs_targets_are_those_of_its_middle_slices(tmp_path):
    label = np.random.default_rng(0).random((30, 30, 11)) < 0.3
    scan = Scan((100 + 300 * label,), Grid(label.shape, np.eye(4)))
    bank = PatchBank(tmp_path, RECIPE, seed=0)
    prepared = prepare(scan, RECIPE.preparation)
    bank.add(prepared, [label])
    batch = bank.draw(16, torch.device("cpu"))
    assert torch.equal(batch.image[:, 2:-2] == float(prepared.image.max()), batch.target > 0.5)


def test_a_scan_keeps_its_own_voxels_within_the_range_that_a_model_has_learned(workspace, studies):
    save_vessels(studies, "p1", 1)
    settings = plan_training(workspace, VESSEL, TrainOptions()).recipe.preparation
    for pixel, working in ((0.5, 0.5), (0.72, 0.72), (0.24, 0.48), (1.5, 0.75)):
        scan = Scan((np.full((40, 40, 20), 100),), Grid((40, 40, 20), np.diag([pixel, pixel, 0.6, 1])))
        assert prepare(scan, settings).spacing == pytest.approx([0.6, working, working])


def test_a_team_with_finer_scans_than_a_clinics_trains_at_their_size(workspace, studies):
    label = save_vessels(studies, "p1", 1)
    for name, voxels in (("p1", 100 + 200 * label.voxels.astype(np.int16)), ("p1_seg", label.voxels)):
        save(studies / f"{name}.nii.gz", voxels, np.diag([0.1, 0.1, 0.1, 1]))
    settings = plan_training(workspace, VESSEL, TrainOptions()).recipe.preparation
    assert np.ravel(settings.spacing_range) == pytest.approx([0.1] * 3 + [0.125] * 3)


def test_only_dim_tubes_within_the_skull_count_as_unknown():
    image = np.random.default_rng(0).normal(2, 0.08, (60, 140, 140))
    image[:, :10] = 0
    rows = {"scalp": (20, 3.2), "labelled": (48, 6), "dim": (60, 3.2), "bright": (72, 12), "far": (120, 3.2)}
    for row, brightness in rows.values():
        image[30:33, row : row + 3, 30:110] = brightness
    image[10:12, 60:62, 60:62] = 3.2
    unknown = omitted_tubes(image, image == 6, np.full(3, 0.5))
    assert [name for name, (row, _) in rows.items() if unknown[31, row + 1, 70]] == ["dim"]
    assert not unknown[:25].any()


def test_missing_a_thin_vessel_costs_as_much_as_missing_a_wide_one():
    thin, wide = torch.zeros(2, 1, 1, 40, 40)
    thin[..., 5, :], wide[..., 20:27, :] = 1, 1
    batch = Batch(thin, thin + wide, torch.ones_like(thin))
    losses = [float(missed_skeleton(40 * found - 20, batch)) for found in (thin, wide, thin + wide)]
    assert losses == pytest.approx([0.5, 0.5, 0], abs=0.01)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_a_straight_tube_of_any_width_counts_in_cldice(width):
    tube = np.zeros((40, 12, 12), bool)
    tube[:, 4 : 4 + width, 4 : 4 + width] = True
    assert skeleton(tube).sum() == pytest.approx(38, abs=4)
    assert centre_line_dice(tube & (np.arange(40) < 20)[:, None, None], tube) == pytest.approx(2 / 3, abs=0.05)


@pytest.mark.parametrize("pixel", [0.3, 0.5])
def test_the_starter_follows_a_thin_dim_branch_and_an_artery_to_the_first_and_last_slice(studies, pixel):
    spacing = np.array([pixel, pixel, 0.6])
    x, y, z = np.indices((160, 160, 40)) * spacing[:, None, None, None]
    artery = np.hypot(x - 14 - 0.1 * z, y - 20)
    branch = np.where((x > 16) & (x < 42), np.hypot(y - 20 - 2 * np.sin(x / 5), z - 6 - x / 4), np.inf)
    signal = 1 + 4 * (0.5 + (2 - artery) / pixel).clip(0, 1) + 0.9 * np.exp(-((branch / 0.55) ** 2))
    noisy = signal + np.random.default_rng(0).normal(0, 0.1, signal.shape)
    save(studies / "willis_tof.nii.gz", (200 * noisy).astype(np.int16), np.diag([*spacing, 1]))
    workspace = Workspace(studies)
    mask = segment(VESSEL, workspace.studies.view("willis_tof"), workspace.versions.get(VESSEL)).label.volume.voxels > 0
    assert mask[branch < 0.3].mean() > 0.9
    assert min(mask[..., end][artery[..., end] < 1.7].mean() for end in (0, -1)) > 0.95
    assert mask[(artery > 3.5) & (branch > 2)].sum() < 0.05 * mask.sum()


@pytest.mark.parametrize(
    ("length", "belief", "kept"), [(8, 0.95, True), (8, 0.7, False), (3, 1, False), (24, 0.7, True)]
)
def test_a_short_stretch_of_vessel_is_kept_if_the_network_is_sure_of_it(length, belief, kept):
    probability = np.zeros((10, 10, 40), np.float32)
    probability[2, 2, :], probability[7, 7, :length] = 1, belief
    drop_doubtful_pieces(probability, VESSEL.recipes["default"])
    assert bool(probability[7, 7].any()) == kept
