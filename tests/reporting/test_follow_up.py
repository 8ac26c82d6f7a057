"""What `vessel-tumor compare` says of a patient's visits."""

import datetime
import json
import shutil

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

import vessel_tumor
from dicom_support import save_seg
from dicom_writer import write_study
from support import save
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.reporting.follow_up.changes import RegionChange
from vessel_tumor.reporting.follow_up.matching import Pieces
from vessel_tumor.reporting.follow_up.repeats import random_motion, repeats_of_label

STILL, ORIGIN = np.eye(4), np.zeros(3)
ENHANCING = ("--model", "tumor", "--label-names", "enhancing_tumor")


def grid_of(spacing, turn=STILL, millimetres=130):
    shape = np.rint(millimetres / np.abs(spacing)).astype(int)
    return Grid(tuple(shape.tolist()), turn @ from_matvec(np.diag(spacing), -(shape - 1) * np.array(spacing) / 2))


def balls(grid, motion, places):
    """A mask of (centre, radius) pairs in a head that has moved."""
    points = apply_affine(np.linalg.inv(motion) @ grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))
    voxels = np.zeros(grid.shape, bool)
    for centre, radius in places:
        voxels |= np.linalg.norm(points - centre, axis=-1) <= radius
    return Volume(voxels, grid)


def change_of(masks, motions):
    back = [np.linalg.inv(motion) for motion in motions]
    repeats = [
        [Pieces(again, to_first @ undo) for again, undo in repeats_of_label(mask, 2)]
        for mask, to_first in zip(masks, back, strict=True)
    ]
    return RegionChange.of([*map(Pieces, masks, back)], repeats).summary()


@pytest.mark.parametrize("seed", range(4))
def test_lesions_are_matched_and_measured_on_any_grids_in_any_position(seed):
    random = np.random.default_rng(seed)
    radii = {"grown": (6, 9), "shrunk": (9, 6), "new": (0, 7), "gone": (7, 0)}
    centres = dict(zip(radii, random.permutation([(18, 0, 0), (-18, 0, 0), (0, 18, 9), (0, -18, -9)]), strict=True))
    motions, masks = [STILL, random_motion(random, ORIGIN, 10, random.uniform(0, 180))], []
    for visit, motion in enumerate(motions):
        spacing = random.permutation([1.5, 2, 3.5]) * random.choice([-1, 1], 3)
        grid = grid_of(spacing, random_motion(random, ORIGIN, 1, random.uniform(0, 180)), 84)
        masks.append(balls(grid, motion, [(centres[name], own[visit]) for name, own in radii.items() if own[visit]]))
    change = change_of(masks, motions)
    assert sorted(lesion["status"] for lesion in change["lesions"]) == sorted(radii)
    for lesion in change["lesions"]:
        assert lesion["ras_mm"] == pytest.approx(centres[lesion["status"]], abs=1.5)
        for size, radius in zip(lesion["visits"], radii[lesion["status"]], strict=True):
            assert size["axial_mm"] == pytest.approx(2 * radius, abs=3.5)
    for key, mask in zip(("before", "after"), masks, strict=True):
        own = mask.voxels.sum() * mask.grid.voxel_ml
        assert sum(lesion["volume_ml"][key] for lesion in change["lesions"]) == pytest.approx(own, rel=1e-4)
        assert change["total"]["volume_ml"][key] == pytest.approx(own, rel=1e-4)


APART, JOINED = [((-9, 0, 0), 6), ((9, 0, 0), 6)], [((0, 0, 0), 14)]
CLOSE = [((-8, 0, 0), 6), ((8, 0, 0), 6)]


@pytest.mark.parametrize(
    ("visits", "expected"),
    [
        ([APART, JOINED], [("grown", True, False)]),
        ([JOINED, APART], [("shrunk", False, True)]),
        ([CLOSE, CLOSE], [("stable", False, False)] * 2),
        ([[((0, 0, 0), 2.5)], [((4, 0, 0), 2.5)]], [("stable", False, False)]),
        ([[], JOINED, []], [("gone", False, False)]),
        ([JOINED, [], JOINED], [("stable", False, False)]),
        ([JOINED, [*JOINED, ((21, 1, 1), 0.5)]], [("stable", False, False)]),
        ([[], []], []),
    ],
)
def test_merging_splitting_shifted_and_passing_lesions(visits, expected):
    masks = [balls(grid_of([2, 2, 2], millimetres=48), STILL, places) for places in visits]
    lesions = change_of(masks, [STILL] * len(masks))["lesions"]
    assert [(one["status"], one["merged"], one["split"]) for one in lesions] == expected


def test_a_lesion_that_the_earlier_scan_shows_when_moved_is_not_new():
    without, both = (Pieces(balls(grid_of([2] * 3, STILL, 48), STILL, some), STILL) for some in (APART[:1], APART))
    change = RegionChange.of([without, both], [[without, both], [both, both]])
    assert [lesion.status() for lesion in change.lesions] == ["stable", "stable"]


def save_visit(folder, person, motion, places, spacing=(2.5, 2.5, 2.5), **tags):
    """A brain with folds of its own, and its label. With tags, both are DICOM."""
    own, grid = grid_of([2.5] * 3), grid_of(spacing, millimetres=140)
    folds = ndimage.gaussian_filter(np.random.default_rng(person).normal(size=own.shape), 1.2)
    brain = (300 + 40 * folds / folds.std()) * balls(own, STILL, [(ORIGIN, 58)]).voxels
    scan = resampled(Volume(brain, Grid(own.shape, motion @ own.affine)), grid, labels=False)
    if tags:
        write_study(folder, {"t1c": (np.rint(scan.voxels), grid.affine)}, **tags)
        save_seg(folder / "seg.dcm", folder / "t1c", {"enhancing_tumor": balls(grid, motion, places).voxels})
        return folder
    save(folder / f"{folder.name}_t1c.nii.gz", scan.voxels, grid.affine)
    save(folder / f"{folder.name}_seg.nii.gz", balls(grid, motion, places).voxels.astype(np.uint8), grid.affine)
    return folder


def test_the_command_registers_three_visits_and_writes_one_page(run, tmp_path):
    motion, old = random_motion(np.random.default_rng(0), ORIGIN, 10, 10), (25, 10, 0)
    visits = [
        save_visit(tmp_path / "v1", 1, STILL, [(old, 12)]),
        save_visit(tmp_path / "v2", 1, motion, [(old, 8)]),
        save_visit(tmp_path / "v3", 1, motion, [(old, 16), ((-25, 0, 10), 7)], (2.5, 2.5, 4)),
    ]
    options = (*ENHANCING, "--repeats", 2, "--output", tmp_path / "out", "--dates", "2026-01-15,2026-04-01,2026-03-01")
    told = json.loads(run("compare", *visits, *options))
    grown, new = told["lesions"]
    assert (told["region"], grown["status"], new["status"]) == ("enhancing_tumor", "grown", "new")
    assert [step["status"] for step in grown["steps"]] == ["shrunk", "grown"]
    assert grown["from_smallest"]["volume_ml"]["visit"] == 2
    assert np.array(told["visits"][1]["registration"]["from_first"]) == pytest.approx(motion, abs=0.5)
    assert {visit["source"] for visit in told["visits"]} == {"label"}
    assert [warning["kind"] for warning in told["warnings"]] == ["slice_thickness", "order"]
    report = tmp_path / "out" / "v1_to_v3.pdf"
    assert report.read_bytes().count(b"/Type /Page ") == 1
    report.write_bytes(b"theirs")
    assert "so it stays" in run("compare", visits[0], visits[2], *ENHANCING, "--output", report.parent, status=1)


def test_an_export_of_dicom_studies_is_compared_by_their_dates(run, tmp_path):
    motion, tags = random_motion(np.random.default_rng(0), ORIGIN, 10, 10), {"PatientName": "Zoë^A", "PatientID": "7"}
    late = save_visit(tmp_path / "export/a", 1, motion, [(ORIGIN, 16)], StudyDate="20260401", study_uid="1.1", **tags)
    early = save_visit(tmp_path / "export/b", 1, STILL, [(ORIGIN, 12)], StudyDate="20260115", study_uid="1.2", **tags)
    options = ("--model", "tumor", "--repeats", 2, "--output", tmp_path / "out")
    told = json.loads(run("compare", shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "export"), *options))
    assert [(visit["case"], visit["date"]) for visit in told["visits"]] == [
        ("1.2", "2026-01-15"),
        ("1.1", "2026-04-01"),
    ]
    assert [*told["regions"]] == ["enhancing_tumor"]
    assert told["total"]["volume_ml"]["percent"] == pytest.approx(100 * (16 / 12) ** 3 - 100, abs=20)
    assert not told["warnings"] and "ID 7".encode("utf-16-be") in (tmp_path / "out/1.2_to_1.1.pdf").read_bytes()
    assert "no series '9'" in run("compare", early, late, *options, "--series", "", "--series", "t1c=9", status=1)
    assert "once for each" in run("compare", early, late, *options, "--series", "t1c=1", status=1)
    assert "several DICOM studies of one patient" in run("compare", early, *options, status=1)
    save_visit(tmp_path / "export/c", 1, STILL, JOINED, StudyDate="20260701", PatientID="8")
    assert "several DICOM studies of one patient" in run("compare", tmp_path / "export", *options, status=1)


def test_another_patient_s_report_of_the_same_name_stays(tmp_path):
    def changes(person):
        visits = [save_visit(tmp_path / f"p{person}" / month, person, STILL, JOINED) for month in ("january", "april")]
        dates = [datetime.date(2026, 1, 15), "2026-04-01"]
        return vessel_tumor.compare(*visits, label_names="enhancing_tumor", dates=dates, repeats=2)

    first = changes(1)
    assert first.save(tmp_path / "out") == first.save(tmp_path / "out")
    with pytest.raises(vessel_tumor.Refusal, match="another patient's"):
        changes(2).save(tmp_path / "out")


def test_two_people_are_refused(tmp_path):
    visits = [save_visit(tmp_path / f"v{person}", person, STILL, JOINED) for person in (1, 2)]
    with pytest.raises(vessel_tumor.Refusal, match="do not show one head"):
        vessel_tumor.compare(*visits, label_names=["enhancing_tumor"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (("--model", "vessel"), "marks none"),
        (("--region", "halo"), "no region 'halo'"),
        (("--dates", "2026-01-15"), "one date for each"),
        (("--repeats", "0"), "at least 2"),
        (("--output", "report.pdf"), "must be a folder"),
    ],
)
def test_a_request_that_no_scans_could_answer_is_refused_at_once(run, tmp_path, options, reason):
    assert reason in run("compare", tmp_path, tmp_path, *ENHANCING, "--output", tmp_path / "out", *options, status=1)
