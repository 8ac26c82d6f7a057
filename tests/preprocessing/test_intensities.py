"""Offsets, scales, padding and noisy air change no result."""

import numpy as np
import pytest
from scipy import ndimage

import raw_scans
from harness import dice
from loop import glioma
from vessel_tumor.active_learning.features import features_of
from vessel_tumor.admin.demo import tumor_phantom, vessel_phantom
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.intensities import standardise_intensities
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.tasks import TUMOR, VESSEL

SHAPE = (48, 52, 40)
GRID = Grid(SHAPE, np.diag([0.5, 0.5, 0.5, 1]))
FRAME = ~np.pad(np.ones((42, 46, 40), bool), ((3, 3), (3, 3), (0, 0)))


def z_scored(voxels, inside):
    return (voxels - voxels[inside].mean()) / voxels[inside].std()


# Each takes the voxels, and the mask of those that are not padding.
CHANGES = {
    "raised": lambda voxels, _: voxels + 1024,
    "lowered": lambda voxels, _: voxels - 1024,
    "unsigned": lambda voxels, _: (4 * voxels + 32768).astype(np.uint16),
    "from 0 to 1": lambda voxels, _: voxels / voxels.max(),
    "z-scored whole": lambda voxels, inside: z_scored(voxels, inside | True),
    "z-scored in a mask": lambda voxels, inside: z_scored(voxels, inside) * inside,
    "negative padding": lambda voxels, inside: np.where(inside, voxels, -2000),
    "padding at -1": lambda voxels, inside: np.where(inside, voxels, -1),
    "bright padding": lambda voxels, inside: np.where(inside, voxels, 32768),
    "raised, then padded": lambda voxels, inside: (voxels + 1024) * inside,
}


def head(seed, *, stripped):
    """Tissue with dark fluid and bright spots, in a magnitude image's noise, and what is not padding."""
    random = np.random.default_rng(seed)
    body = np.linalg.norm((np.moveaxis(np.indices(SHAPE), 0, -1) / SHAPE - 0.5) / 0.42, axis=-1) < 1
    folds = ndimage.gaussian_filter(random.normal(size=SHAPE), 1.5)
    signal = body * np.interp(folds / folds.std(), (-2.5, -1, 2, 3), (0, 170, 220, 600))
    noise = random.normal(0, random.uniform(4, 10), (2, *SHAPE))
    inside = body if stripped else ~FRAME
    return np.hypot(signal + noise[0], noise[1]).round().astype(np.float32) * inside, inside


@pytest.mark.parametrize("stripped", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_the_standard_form_is_the_clean_scan_up_to_scale(change, stripped):
    for seed in range(4):
        clean, inside = head(seed, stripped=stripped)
        volume = Volume(clean, GRID)
        assert standardise_intensities(volume) is volume
        found = standardise_intensities(Volume(CHANGES[change](clean, inside), GRID)).voxels
        assert not found[~inside].any()
        assert np.abs(found / found.max() - clean / clean.max()).max() < 0.01


@pytest.mark.parametrize("stripped", [True, False])
@pytest.mark.parametrize("offset", [200, 1024])
def test_raised_air_within_a_frame_of_zeros_becomes_zero(offset, stripped):
    clean, _ = head(0, stripped=stripped)
    found = standardise_intensities(Volume((clean + offset) * ~FRAME, GRID)).voxels
    assert np.abs(found - clean)[~FRAME].max() < 0.01 * clean.max()


def test_the_even_brain_of_a_stripped_angiogram_is_not_taken_for_air():
    random, (_, inside) = np.random.default_rng(0), head(0, stripped=True)
    voxels = random.normal(100, 3, SHAPE) + 250 * (random.random(SHAPE) < 0.04)
    volume = Volume((voxels * inside).astype(np.int16), GRID)
    assert standardise_intensities(volume) is volume


def test_saturated_vessels_ringing_and_a_crop_without_air_are_left_alone():
    clean, inside = head(0, stripped=True)
    ringing = clean - np.random.default_rng(0).exponential(15, SHAPE) * (ndimage.binary_dilation(inside) & ~inside)
    crop = clean[14:34, 16:36, 12:28] + 20
    saturated = np.minimum(crop, np.percentile(crop, 80))
    for voxels in (ringing, crop, saturated):
        volume = Volume(voxels, Grid(voxels.shape, GRID.affine))
        assert standardise_intensities(volume) is volume


@pytest.mark.parametrize("change", ["raised", "z-scored in a mask", "negative padding", "from 0 to 1"])
def test_every_vessel_recipe_and_the_ranking_see_the_clean_scan(change):
    clean, inside = head(1, stripped=False)
    # The published recipe masks at a level that suits 8 bits.
    clean *= 255 / clean.max()
    odd = CHANGES[change](clean, inside)
    scans = [align(VESSEL, {"tof": Volume(voxels, GRID)}, None).scan("tof") for voxels in (clean, odd)]
    for recipe in (*VESSEL.recipes.values(), VESSEL.recipes["microscopy"]):
        expected, found = (prepare(scan, recipe.preparation).image.float() for scan in scans)
        assert (found - expected).abs().mean() < 0.03 * expected.abs().mean()
    assert np.allclose(features_of([odd], GRID), features_of([clean], GRID), atol=0.05)


def test_the_phantoms_are_in_standard_form():
    for volume in (vessel_phantom(1)[0], *tumor_phantom(1)[0].values()):
        assert standardise_intensities(volume) is volume


@pytest.fixture(scope="module")
def patient(real_scans):
    """Bright fluid round its brain makes its T2 the likeliest to show a skull."""
    name = "Brats18_CBICA_ALU_1"
    return raw_scans.prepared(glioma(real_scans(f"glioma/pool/{name}"), "pool", name)).volumes


def seen_by_the_model(volumes):
    aligned = align(TUMOR, volumes, None)
    assert not aligned.notes
    return prepare(aligned.scan("flair"), TUMOR.recipes["default"].preparation).image.float()


@pytest.mark.parametrize("seed", range(3))
def test_a_real_study_with_each_sequence_changed_in_its_own_way_is_not_stripped_or_turned(patient, seed):
    changes = [*list(CHANGES.values())[seed::3], CHANGES["z-scored in a mask"]]
    odd = {
        name: Volume(change(volume.voxels.astype(np.float32), volume.voxels > 0).astype(np.float32), volume.grid)
        for (name, volume), change in zip(patient.items(), changes, strict=False)
    }
    assert (seen_by_the_model(odd) - seen_by_the_model(patient)).abs().mean() < 0.005


@pytest.mark.parametrize("alone", [False, True])
def test_noise_in_the_air_of_one_sequence_is_blanked(patient, alone):
    t1 = patient["t1"]
    noise = np.random.default_rng(0).uniform(0, t1.voxels.max(), t1.grid.shape).astype(np.int16)
    noisy = {"t1": Volume(np.where(t1.voxels > 0, t1.voxels, noise), t1.grid)}
    if alone:
        assert dice(align(TUMOR, noisy, None).volumes["t1"].voxels > 0, t1.voxels > 0) > 0.95
    else:
        assert (seen_by_the_model(patient | noisy) - seen_by_the_model(patient)).abs().mean() < 0.001
