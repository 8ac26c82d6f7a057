"""The distance from a tumour to the nearest artery."""

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from dicom_writer import write_study
from support import save
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.morphometry.gaps import gap_between
from vessel_tumor.reporting.drawn_labels import LabelChoice, label_findings
from vessel_tumor.reporting.follow_up.repeats import random_motion
from vessel_tumor.reporting.segment_files import only_view
from vessel_tumor.reporting.vessel_distance import nearest_artery
from vessel_tumor.tasks import TUMOR, VESSEL

STILL, ORIGIN = np.eye(4), np.zeros(3)


def grid_of(spacing, millimetres, turn=STILL):
    shape = np.rint(np.divide(millimetres, np.abs(spacing))).astype(int)
    return Grid(tuple(shape.tolist()), turn @ from_matvec(np.diag(spacing), -(shape - 1) * np.array(spacing) / 2))


def in_head(grid, motion):
    return apply_affine(np.linalg.inv(motion) @ grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


def ball(grid, motion, radius):
    return Volume(np.linalg.norm(in_head(grid, motion), axis=-1) <= radius, grid)


def tube(grid, motion, offset, radius):
    """It runs along the head's second axis, `offset` to the right of the ball's centre."""
    points = in_head(grid, motion)
    return Volume(np.hypot(points[..., 0] - offset, points[..., 2]) <= radius, grid)


@pytest.mark.parametrize("seed", range(8))
def test_the_gap_is_that_of_the_shapes_on_any_grids(seed):
    random = np.random.default_rng(seed)
    head, *turns = (random_motion(random, ORIGIN, 1, random.uniform(0, 180)) for _ in range(3))
    coarse, fine = (random.permutation(sizes) * random.choice([-1, 1], 3) for sizes in ([1, 1, 2], [0.5, 0.5, 0.8]))
    radius, width, apart = random.uniform(5, 9), random.uniform(1, 2), random.uniform(3, 10)
    masks = (
        ball(grid_of(coarse, 24, turns[0]), head, radius),
        tube(grid_of(fine, 48, turns[1]), head, radius + apart + width, width),
    )
    gap, back = gap_between(*masks), gap_between(*masks[::-1])
    # A voxel reaches beyond the shape that holds its centre.
    assert apart - 1.5 < gap.mm < apart + 0.5 and back.mm == pytest.approx(gap.mm)
    start, end = apply_affine(np.linalg.inv(head), [gap.start, gap.end])
    assert np.linalg.norm(start) == pytest.approx(radius, abs=1.3)
    assert np.hypot(end[0] - radius - apart - width, end[2]) == pytest.approx(width, abs=0.6)


def test_a_thick_slice_has_sides_and_a_mask_within_another_touches_it():
    slab = Volume(np.ones((4, 4, 1), bool), Grid((4, 4, 1), np.diag([1, 1, 7.0, 1])))
    beside = Volume(np.ones((1, 1, 1), bool), Grid((1, 1, 1), from_matvec(np.eye(3), (6, 2, 3))))
    assert gap_between(slab, beside).mm == pytest.approx(2)
    large, small = (ball(grid_of([1, 1, 1], 24), STILL, radius) for radius in (10, 2))
    assert gap_between(large, small).mm == gap_between(small, large).mm == 0


@pytest.fixture
def study(tmp_path, workspace):
    """Gives the findings of a ball of tumour and of a tube 10 mm from it, in a head that moved between the scans."""

    def scan_of(person, grid, motion, contrast):
        own = grid_of([2.5] * 3, 130)
        folds = ndimage.gaussian_filter(np.random.default_rng(person).normal(size=own.shape), 1.2)
        brain = (300 + contrast * folds / folds.std()) * ball(own, STILL, 58).voxels
        return resampled(Volume(brain, Grid(own.shape, motion @ own.affine)), grid, labels=False).voxels

    def findings(motion, *, person=1, dicom=False, slab=grid_of([1.5] * 3, (140, 140, 90))):  # noqa: B008
        whole = grid_of([2] * 3, 140)
        scans = {
            "t1c": (scan_of(1, whole, STILL, 40), whole.affine),
            "tof": (scan_of(person, slab, motion, 25), slab.affine),
        }
        if dicom:
            write_study(tmp_path / "in", scans)
        else:
            for name, scan in scans.items():
                save(tmp_path / "in" / f"p_{name}.nii", *scan)
        labels = {TUMOR: ("enhancing_tumor", ball(whole, STILL, 12)), VESSEL: ("vessel", tube(slab, motion, 25, 3))}
        for task, (name, label) in labels.items():
            file = save(tmp_path / f"{name}.nii", label.voxels.astype(np.uint8), label.grid.affine)
            yield label_findings(
                workspace, only_view(task, tmp_path / "in", workspace, None), LabelChoice(file, [name])
            )

    return findings


def test_an_angiogram_is_registered_before_it_is_measured(study):
    motion = random_motion(np.random.default_rng(0), ORIGIN, 8, 6)
    found = nearest_artery(*study(motion))
    assert found.motion == pytest.approx(np.linalg.inv(motion), abs=0.5)
    told = found.summary()["regions"]["enhancing_tumor"]
    assert told["mm"] == pytest.approx(10, abs=1) and told["vessel_ras_mm"][0] == pytest.approx(22, abs=1)
    assert "was registered" in found.notes[0] and not any("beyond" in note for note in found.notes)


def test_files_that_do_not_show_one_head_give_no_distance(study):
    with pytest.raises(Refusal, match="no distance is given"):
        nearest_artery(*study(STILL, person=2))


def test_a_dicom_frame_stands_in_for_a_registration_and_a_thin_slab_is_noted(study):
    found = nearest_artery(*study(STILL, dicom=True, slab=grid_of([1.5] * 3, (140, 140, 9))))
    assert found.gaps["enhancing_tumor"].mm == pytest.approx(10, abs=1)
    assert "where the scanner put them" in found.notes[0] and "may lie beyond" in found.notes[-1]
