"""Measures, surfaces and pictures of known shapes, stored in any order of axes; and how scans look."""

import json

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from support import ORIENTATIONS, example_of, tilted
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.morphometry.centrelines import centreline_mm
from vessel_tumor.imaging.morphometry.lesions import largest_lesions
from vessel_tumor.imaging.morphometry.surface import stl_of
from vessel_tumor.imaging.pictures import PLANES, colour_table, projection_picture, slice_picture, states_directions
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.appearance import appearance_of, oddities, traits_of
from vessel_tumor.store.models.versions import CARD, SHIPPED_STARTERS
from vessel_tumor.tasks import BUILT_IN, VESSEL

SEEDS = range(6)


def drawn(inside, seed, spacing=(0.8, 1.0, 1.5), *, oblique=False):
    """A shape, given in world coordinates, in a box of 80 mm whose axes are stored in a random order."""
    shape = tuple(round(80 / size) for size in spacing)
    affine = from_matvec(np.diag(spacing), np.random.default_rng(seed).uniform(-40, -39, 3))
    affine = tilted(affine) if oblique else affine
    image = nib.Nifti1Image(
        inside(apply_affine(affine, np.indices(shape).T).transpose(2, 1, 0, 3)) * np.uint8(1), affine
    )
    image = image.as_reoriented(ORIENTATIONS[np.random.default_rng(seed).integers(48)])
    return Volume(np.asanyarray(image.dataobj), Grid(image.shape, image.affine))


def ball(radii, centre=(0, 0, 0), degrees=0):
    turn = tilted(np.eye(4), (0, 0, degrees))[:3, :3]
    return lambda at: np.linalg.norm((at - centre) @ turn / radii, axis=-1) < 1


def rod(start, end, radius):
    def inside(at):
        along = np.subtract(end, start)
        nearest = ((at - start) @ along / (along @ along)).clip(0, 1)[..., None] * along
        return np.linalg.norm(at - start - nearest, axis=-1) < radius

    return inside


@pytest.mark.parametrize("seed", SEEDS)
def test_each_lesion_has_its_own_diameters(seed):
    large, small = ball((20, 10, 30), (-10, 0, 0), 33 * seed), ball((5, 5, 5), (28, 28, 0))
    count, (first, second) = largest_lesions(drawn(lambda at: large(at) | small(at), seed), 3)
    assert count == 2
    assert first.ml == pytest.approx(4 / 3 * np.pi * 6, rel=0.02)
    assert (first.longest_mm, first.axial_mm, first.perpendicular_mm) == pytest.approx((60, 40, 20), abs=1.3)
    assert (second.longest_mm, second.axial_mm, second.perpendicular_mm) == pytest.approx((10, 10, 10), abs=1.3)


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_diameters_on_an_oblique_grid_of_thick_slices(seed):
    _, (lesion,) = largest_lesions(drawn(ball((20, 20, 20)), seed, (0.6, 0.9, 4), oblique=True), 3)
    assert lesion.longest_mm == pytest.approx(40, abs=4)
    assert (lesion.axial_mm, lesion.perpendicular_mm) == pytest.approx((40, 40), abs=1)


def test_a_speck_is_no_lesion_unless_it_is_all():
    mask = np.zeros((30, 30, 30), bool)
    mask[20:22, 20:22, 20], mask[26, 26, 26] = True, True
    assert largest_lesions(Volume(mask, Grid(mask.shape, np.eye(4))), 3)[0] == 1
    mask[2:8, 2:8, 2:8], mask[12:16, 2:6, 2:6] = True, True
    count, lesions = largest_lesions(Volume(mask, Grid(mask.shape, np.eye(4))), 3)
    assert (count, [lesion.ml for lesion in lesions]) == (2, pytest.approx([0.216, 0.064]))


def test_an_axial_diameter_does_not_span_two_arms_and_one_voxel_has_its_size():
    arch = np.zeros((30, 5, 40), bool)
    arch[np.arange(30), 2, 2 * np.minimum(np.arange(30), np.arange(30)[::-1])] = True
    arch |= np.roll(arch, 1, axis=2)
    assert largest_lesions(Volume(arch, Grid(arch.shape, np.eye(4))), 1)[1][0].axial_mm == pytest.approx(2)
    (voxel,) = largest_lesions(Volume(np.ones((1, 1, 1), bool), Grid((1, 1, 1), np.diag([2, 1, 3, 1.0]))), 1)[1]
    assert (voxel.longest_mm, voxel.axial_mm, voxel.perpendicular_mm) == pytest.approx((3, 2, 1), abs=0.26)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_length_of_a_forked_tube_and_of_a_ring(seed):
    radius, spacing = 1.2 + 0.4 * seed, (0.8, 0.8, 1.2) if seed % 2 else (1, 1, 1)
    ends = np.array([(-30, 0, 0), (20, 22, 8), (18, -20, -12)])
    fork = drawn(lambda at: np.any([rod((0, 0, 0), end, radius)(at) for end in ends], 0), seed, spacing, oblique=True)
    ring = drawn(lambda at: np.hypot(np.hypot(at[..., 0], at[..., 1]) - 25, at[..., 2]) < radius, seed, oblique=True)
    assert centreline_mm(fork) == pytest.approx(np.linalg.norm(ends, axis=1).sum(), rel=0.07)
    assert centreline_mm(ring) == pytest.approx(2 * np.pi * 25, rel=0.05)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 6])
def test_a_straight_tube_of_any_width_keeps_its_length(width):
    for axis in range(3):
        tube = np.moveaxis(np.ones((100, width, width), bool), 0, axis).copy()
        tube[tuple(size // 2 for size in tube.shape)] = width < 3
        assert centreline_mm(Volume(tube, Grid(tube.shape, np.diag([0.5, 0.5, 0.5, 1])))) == pytest.approx(49, abs=3)


def triangles_in(stl):
    rows = np.frombuffer(stl, np.uint8, offset=84).reshape(int.from_bytes(stl[80:84], "little"), 50)
    numbers = rows[:, :48].copy().view("<f4").reshape(-1, 4, 3).astype(float)
    return numbers[:, 0], numbers[:, 1:]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_surface_lies_where_its_mask_does_and_faces_outwards(seed, mirrored):
    mask = drawn(ball((12, 12, 12), (15, -8, 5)), seed, (1.6, 2, 2.5), oblique=True)
    if mirrored:
        image = nib.Nifti1Image(mask.voxels, mask.grid.affine).as_reoriented(ORIENTATIONS[1])
        mask = Volume(np.asanyarray(image.dataobj), Grid(image.shape, image.affine))
    normals, corners = triangles_in(stl := stl_of(mask))
    assert b"SPACE=LPS" in stl[:80]
    outwards = corners - (-15, 8, 5)
    assert np.abs(np.linalg.norm(outwards, axis=-1) - 12).max() < 1.5
    assert ((normals * outwards.mean(axis=1)).sum(axis=1) > 0).all()
    assert np.linalg.det(corners).sum() / 6 == pytest.approx(4 / 3 * np.pi * 12**3, rel=0.04)


def test_a_surface_is_closed_even_at_the_scans_edge():
    voxels = np.random.default_rng(0).random((8, 8, 8)) < 0.4
    _, corners = triangles_in(stl_of(Volume(voxels, Grid(voxels.shape, np.eye(4)))))
    edges = [(*one[at], *one[at - 1]) for one in corners for at in range(3)]
    assert sorted(edges) == sorted(edge[3:] + edge[:3] for edge in edges)
    with pytest.raises(Refusal, match="Nothing is marked"):
        stl_of(Volume(voxels & False, Grid(voxels.shape, np.eye(4))))


@pytest.mark.parametrize("seed", SEEDS)
def test_pictures_show_a_lesion_at_its_marks_and_in_its_true_shape(seed):
    centre = np.random.default_rng(seed).choice([-22, 22], 3)
    sides = {(negative, positive)[int(at > 0)] for at, negative, positive in zip(centre, "LPI", "RAS", strict=True)}
    mask = drawn(ball((10, 10, 10), centre), seed).canonical()
    for plane in PLANES.values():
        index = round(ndimage.center_of_mass(mask.voxels)[plane.axis])
        dark, bright = 0 * mask.voxels, 200 * mask.voxels
        for picture in (
            *(
                slice_picture(*layers, colour_table(VESSEL), plane, index)
                for layers in ((dark, mask.voxels), (bright, None))
            ),
            *(
                projection_picture(*layers, colour_table(VESSEL), plane)
                for layers in ((dark, mask.voxels), (bright, None))
            ),
        ):
            rows, columns = picture.any(axis=2).nonzero()
            (height, width, _), (left, right, top, bottom) = picture.shape, plane.marks
            assert {left if columns.mean() < width / 2 else right, top if rows.mean() < height / 2 else bottom} < sides
            across = np.array([np.ptp(columns) + 1, np.ptp(rows) + 1]) / (width, height) * plane.extent(mask.grid)
            assert across == pytest.approx(20, abs=1.5)
    assert PLANES["axial"].marks[0] == "R"


def test_a_file_that_states_no_directions_gets_no_marks():
    assert states_directions(Grid((2, 2, 2), np.eye(4)))
    assert not states_directions(Grid((2, 2, 2), np.eye(4), located=False))
    assert not states_directions(Grid((2, 2, 2), np.eye(4), nifti_header=nib.Nifti1Header()))


def test_an_angiogram_is_told_from_a_scan_without_inflow_and_from_one_with_bright_fat():
    *learned, scan = (example_of(VESSEL, seed).scan for seed in (1, 2, 3))
    appearance, (tof,) = appearance_of(traits_of(VESSEL, one) for one in learned), scan.channels
    scalp = (tof > 0) & ~ndimage.binary_erosion(tof > 0, iterations=2)
    for voxels, aspect in ((tof.clip(0, 115), "peaks"), (np.where(scalp, 250, tof), "glare")):
        assert (aspect, ["tof"]) in oddities(traits_of(VESSEL, Scan((voxels,), scan.grid)), appearance)
    assert not oddities(traits_of(VESSEL, scan), appearance)


def test_a_version_keeps_what_its_ancestors_saw():
    parent, odd = appearance_of([{"grain near t1": 0.9}] * 9), {"grain near t1": 0.1}
    assert oddities(odd, parent) == [("grain", ["t1"])]
    child = appearance_of([odd], parent)
    assert not oddities(odd, child) + oddities({"grain near t1": 0.9}, child)


@pytest.mark.parametrize("task", BUILT_IN.values(), ids=BUILT_IN)
def test_the_starters_record_every_trait(task):
    card = json.loads((SHIPPED_STARTERS / task.name / CARD).read_bytes())
    assert card["appearance"].keys() == traits_of(task, example_of(task, 1).scan).keys()
