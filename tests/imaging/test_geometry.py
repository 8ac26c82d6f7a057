import nibabel as nib
import numpy as np
import pytest

from support import AFFINE, ORIENTATIONS, SHAPE, noise, tilted
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume, rearranged, resampled, same_voxels
from vessel_tumor.imaging.scan import Scan


def turned(volume, orientation):
    image = nib.Nifti1Image(volume.voxels, volume.grid.affine).as_reoriented(orientation)
    return Volume(np.asanyarray(image.dataobj), Grid(image.shape, image.affine))


def moved(affine, voxels=(0, 0, 0), scale=1.0):
    change = np.diag([scale] * 3 + [1.0])
    change[:3, 3] = voxels
    return affine @ change


@pytest.mark.parametrize("seed", range(5))
def test_every_axis_order_holds_the_same_volume(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(2, 9, 3))
    affine = tilted(np.diag([*random.uniform(0.3, 5, 3), 1]), random.uniform(-20, 20, 3))
    affine[:3, 3] = random.uniform(-200, 200, 3)
    volume = Volume(noise(seed, shape), Grid(shape, affine))
    for orientation in ORIENTATIONS:
        other = turned(volume, orientation)
        assert same_voxels(other.grid, volume.grid)
        assert np.array_equal(rearranged(other, volume.grid).voxels, volume.voxels)
        assert other.digest() == volume.digest()
        assert np.allclose(other.canonical().grid.affine, volume.canonical().grid.affine)


@pytest.mark.parametrize("seed", range(20))
def test_a_crop_returns_to_its_place(seed):
    random = np.random.default_rng(seed)
    low = random.integers(0, 4, 3)
    box = tuple(map(slice, low, low + random.integers(1, 5, 3)))
    crop = Volume(noise()[box], Grid(noise()[box].shape, moved(AFFINE, low)))
    expected = np.zeros(SHAPE)
    expected[box] = noise()[box]
    placed = rearranged(turned(crop, ORIENTATIONS[random.integers(48)]), Grid(SHAPE, AFFINE))
    assert np.array_equal(placed.voxels, expected)


@pytest.mark.parametrize(
    ("other", "same"),
    [
        (Grid(SHAPE, moved(AFFINE, (0.01, -0.02, 0.01), 1.001)), True),
        (Grid(SHAPE, moved(AFFINE, (0.5, 0, 0))), False),
        (Grid(SHAPE, moved(AFFINE, (0, 1, 0))), False),
        (Grid(SHAPE, moved(AFFINE, scale=1.1)), False),
        (Grid(SHAPE, tilted(AFFINE)), False),
        (Grid((12, 10, 7), AFFINE), False),
    ],
)
def test_only_rounding_counts_as_the_same_grid(other, same):
    assert same_voxels(other, Grid(SHAPE, AFFINE)) is same


def test_a_digest_changes_with_one_voxel():
    changed = noise()
    changed[3, 3, 3] += 1
    assert Volume(changed, Grid(SHAPE, AFFINE)).digest() != Volume(noise(), Grid(SHAPE, AFFINE)).digest()


def test_sequences_of_other_resolutions_join_only_if_they_line_up():
    sequences, _ = tumor_phantom(1)
    t2 = sequences["t2"]
    finer = resampled(t2, Grid((85, 96, 74), moved(t2.grid.affine, scale=0.75)), labels=False)
    scan = Scan.of({"t1c": sequences["t1c"], "t2": finer})
    assert np.corrcoef(scan.channels[1].ravel(), t2.voxels.ravel())[0, 1] > 0.98
    elsewhere = Volume(finer.voxels, Grid(finer.grid.shape, moved(finer.grid.affine, (15, 0, 0))))
    with pytest.raises(Refusal, match="do not line up"):
        Scan.of({"t1c": sequences["t1c"], "t2": elsewhere})
