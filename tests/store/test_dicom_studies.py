"""Folders and zips of DICOM as studies: cases, the choice of series, and segmentations as labels."""

import json
import math
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest

import harness
from dicom_support import as_slicer_exports, by_class, save_dicom_tumor, save_label_map, save_seg, without_references
from dicom_writer import SEQUENCES, write_series
from harness import voxels_of
from support import AFFINE, classes, itk_affine, noise, save, save_tumor, tilted
from vessel_tumor.admin.check import check_case
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.annotation.submit import export_label, submit_label
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.dicom import instances
from vessel_tumor.imaging.dicom.seg_writer import write_seg
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.options import TrainOptions
from vessel_tumor.reporting.outputs import is_unedited_prediction
from vessel_tumor.store.models import holdouts
from vessel_tumor.store.workspace import Workspace, visiting
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.plan import plan_training

SMALL = {"shape": (16, 18, 12)}


def second_flair(folder, study, seed=1, shape=(40, 44, 40), description="FLAIR repeat", **tags):
    flair = tumor_phantom(seed, shape)[0]["flair"]
    return write_series(folder, flair.voxels + 1, flair.grid.affine, description, study_uid=study, number=9, **tags)


def segment(run, source, output, *options):
    return json.loads(run("segment", source, "--model", "tumor", "--output", output, *options))


def test_a_shuffled_export_gives_a_case_for_each_study_and_task(studies, run):
    first, series, _ = save_dicom_tumor(studies / "a", 1, **SMALL)
    second, _, _ = save_dicom_tumor(studies / "b", 2, ["flair"], enhanced=True, **SMALL)
    for number, description in enumerate(["TOF_3D_multi-slab", "TOF_MIP_SAG", "localizer", "ep2d_diff_ADC"], 5):
        write_series(studies / "a/more", noise(number), AFFINE, description, study_uid=first, number=number)
    for index, path in enumerate(path for path in sorted(studies.rglob("*")) if path.is_file()):
        (studies / f"x{index % 3}").mkdir(exist_ok=True)
        path.rename(studies / f"x{index % 3}" / str(index))
    (studies / "viewer.exe").write_bytes(b"MZ")

    catalog = Workspace(studies).studies.catalog
    assert {name: list(case.sequences) for name, case in catalog.cases.items()} == {
        first: ["t1c", "flair", "t2", "t1"],
        f"{first}_tof": ["tof"],
        second: ["flair"],
    }
    view = catalog.view(series["t2"])
    assert (view.case.id, view.sequence) == (first, "t2")
    report = run("check", studies)
    assert "t1c=2 flair=4 t2=3 t1=1" in report and "series 7 (localizer)" in report and "4 files skipped" in report
    assert "Phantom" not in report


def test_dicom_gives_the_mask_of_the_same_scans_as_nifti(studies, run, tmp_path):
    volumes, _ = tumor_phantom(1, (40, 44, 40))
    affine = tilted(volumes["t1"].grid.affine)
    for name, volume in volumes.items():
        save(tmp_path / "nifti" / f"p_{name}.nii.gz", volume.voxels, affine)
        # Sagittal slices, running the other way.
        turned = Volume(volume.voxels, Grid(volume.grid.shape, affine))
        order = np.array([[0, 0, -1, 39], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
        turned = resampled(turned, Grid((44, 40, 40), affine @ order), labels=False)
        description = {"t1c": "T1 KM"}.get(name, name)
        write_series(
            studies / name, turned.voxels, turned.grid.affine, description, study_uid="1.2.3", number=len(name)
        )
    zipped = shutil.make_archive(tmp_path / "export", "zip", studies)

    expected = segment(run, tmp_path / "nifti", tmp_path / "expected.nii.gz")
    for source in (studies, zipped):
        result = segment(run, source, tmp_path / "mask.nii.gz")
        mask = voxels_of(tmp_path / "mask.nii.gz")
        placed = Volume(mask, Grid(mask.shape, itk_affine(tmp_path / "mask.nii.gz")))
        back = resampled(placed, Grid((40, 44, 40), affine), labels=True).voxels
        assert back.any() and np.array_equal(back, voxels_of(tmp_path / "expected.nii.gz"))
        assert result["volumes_ml"] == pytest.approx(expected["volumes_ml"], rel=1e-4)
        assert result["series"]["t1c"]["SeriesDescription"] == "T1 KM"
    assert list(Workspace(tmp_path / "export.zip").studies.catalog.cases) == ["1.2.3"]


def test_two_series_that_fit_equally_wait_for_a_choice(studies, run, tmp_path):
    study, series, _ = save_dicom_tumor(studies, 1)
    repeat = second_flair(studies / "again", study)
    output = tmp_path / "mask.nii.gz"
    refusal = run("segment", studies, "--model", "tumor", "--output", output, status=1)
    assert "series 4" in refusal and "series 9 (FLAIR repeat) fit equally" in refusal and not output.exists()

    result = segment(run, studies, output, "--series", "FLAIR = 9")
    assert result["series"]["flair"]["SeriesInstanceUID"] == repeat
    assert "not series 4" in result["notes"][0]
    # Naming one of its files chooses a series too.
    by_file = segment(run, next((studies / "flair").iterdir()).rename(studies / "one"), output)
    assert by_file["series"]["flair"]["SeriesInstanceUID"] == series["flair"]

    assert "fit equally" in run("choose", studies, study)
    assert "fit equally" not in run("choose", studies, study, "--series", f"flair={repeat},t1=none")
    (tmp_path / "elsewhere").mkdir()
    assert segment(run, studies, output, "--models-from", tmp_path / "elsewhere")["sequences"] == ["t1c", "flair", "t2"]
    for choice, cause in [("flair=77", "no series '77'"), ("adc=1", "must give each"), ("t1=1,t1c=1", "two sequences")]:
        assert cause in run("choose", studies, study, "--series", choice, status=1)
    assert "fit equally" in run("choose", studies, study, "--series", "flair=auto")


def test_a_reformatted_copy_is_passed_over_and_named(workspace, studies):
    study, series, _ = save_dicom_tumor(studies, 1, **SMALL)
    second_flair(studies / "mpr", study, **SMALL, description="FLAIR MPR", ImageType=["DERIVED", "PRIMARY", "MPR"])
    case = workspace.studies.view(study).case
    assert case.sequences["flair"].series.uid == series["flair"] and not case.doubts
    assert "not series 9 (FLAIR MPR)" in case.notes[0]


def test_missing_slices_wait_for_a_choice(studies, run, tmp_path):
    save_dicom_tumor(studies, 1)
    next(path for path in (studies / "t2").iterdir() if pydicom.dcmread(path).InstanceNumber == 20).unlink()
    output = tmp_path / "mask.nii.gz"
    assert "t2=none leaves it out" in run("segment", studies, "--model", "tumor", "--output", output, status=1)
    assert "is incomplete" in segment(run, studies, output, "--series", "t2=3")["notes"][0]
    assert "t2" not in segment(run, studies, output, "--series", "t2=none")["series"]


def test_a_series_of_no_known_sequence_can_be_named_by_hand(workspace, studies):
    uid = write_series(studies, noise(), AFFINE, "", study_uid="1.2.3", number=3)
    with pytest.raises(Refusal, match="such as flair=3"):
        workspace.studies.view(uid)
    workspace.studies.choose_series(uid, "tof=3")
    assert workspace.studies.view(uid).case.id == "1.2.3_tof"


def test_a_labelled_series_keeps_its_place_when_another_arrives(workspace, studies, tmp_path):
    study, series, label = save_dicom_tumor(studies, 1, **SMALL)
    file = save(tmp_path / "label.nii.gz", label.voxels, label.grid.affine)
    submit_label(workspace, workspace.studies.view(series["flair"]), file, "final", {})
    second_flair(studies / "again", study, **SMALL)
    case = workspace.studies.view(study).case
    assert not case.doubts and workspace.labels.read(case).sequence == "flair"
    with pytest.raises(Conflict, match="out of use"):
        workspace.studies.choose_series(study, "flair=9")
    assert workspace.studies.choose_series(study, "flair=auto").chosen == {"flair": series["flair"]}


def test_a_patients_studies_are_held_out_together_whichever_series_are_chosen(workspace, studies, train, monkeypatch):
    monkeypatch.setattr(holdouts, "FIRST_HELD_OUT", 5)

    def add(seed, patient):
        study, _, label = save_dicom_tumor(studies / str(seed), seed, ["t1c", "flair"], PatientID=patient, **SMALL)
        save_seg(studies / f"{seed}.dcm", studies / f"{seed}/flair", by_class(label.voxels))
        return study

    def trained_on():
        train(1)
        return {use.case for use in workspace.versions.get(TUMOR, "latest").card.trained_on}

    first = {add(seed, f"P{seed}") for seed in range(4)}
    assert trained_on() == first
    follow_up = add(4, "P0")
    assert trained_on() == {*first, follow_up}
    held_out = add(5, "P5")
    assert trained_on() == {*first, follow_up}
    workspace.studies.choose_series(held_out, "t1c=none")
    add(6, "P5")
    assert trained_on() == {*first, follow_up}


def test_thick_slices_train_beside_thin_ones(workspace, studies):
    for name, spacing in {"a": (1, 1, 1), "b": (1, 1, 1), "c": (0.45, 0.45, 6.5), "d": (5, 0.45, 0.45)}.items():
        for suffix, voxels in (("flair", noise()), ("seg", classes())):
            save(studies / f"{name}_{suffix}.nii.gz", voxels, np.diag([*spacing, 1]))
    assert len(plan_training(workspace, TUMOR, TrainOptions()).cases) == 4


def test_the_newest_segmentation_by_a_person_is_the_label(workspace, studies, run):
    study, _, label = save_dicom_tumor(studies, 1, **SMALL)
    truth, source = label.voxels, studies / "flair"

    def stored():
        case = workspace.studies.view(study).case
        return resampled(workspace.labels.read(case).volume, label.grid, labels=True).voxels

    save_seg(studies / "draft", source, by_class(truth[::-1]), automatic=True, date="20250101")
    assert not workspace.labels.finished(workspace.studies.catalog.cases)
    save_seg(studies / "b", source, {"Oedema": truth > 0, "Segment 2": truth > 9}, date="20240101")
    assert np.array_equal(stored(), 2 * (truth > 0))
    masks = {"Segment 1": truth == 3, "Segment 2": truth == 1, "edema": truth == 2}
    codes = {"Segment 1": ("C113842", "NCIt", "Enhancing Lesion"), "Segment 2": ("6574001", "SCT", "Necrosis")}
    save_seg(studies / "a", source, masks, codes=codes, date="20240202")
    assert np.array_equal(stored(), truth)
    save_seg(studies / "c", source, {"whole_tumor": truth > 0}, date="20240303")
    assert np.array_equal(stored(), 4 * (truth > 0))
    save_seg(studies / "d", source, by_class(truth[::-1]), date="20250102")
    save_seg(studies / "e", source, {"Ventricles": truth > 0}, date="20250103")
    assert np.array_equal(stored(), 4 * (truth > 0))
    report = run("check", studies)
    assert "saved unchanged" in report and "'Ventricles' is not part" in report
    for name in "abc":
        (studies / name).unlink()
    assert not workspace.labels.finished(workspace.studies.refresh().cases)


def test_a_segmentation_written_into_the_studies_is_a_draft_and_spares_other_files(studies, run):
    study, _, label = save_dicom_tumor(studies, 1)
    for _ in range(2):
        result = segment(run, studies, studies / "mask.dcm", "--sequence", "flair")
    segments = pydicom.dcmread(studies / "mask.dcm").SegmentSequence
    assert [one.SegmentLabel for one in segments] == list(TUMOR.labels)
    assert segments[0].SegmentationAlgorithmIdentificationSequence[0].AlgorithmVersion == result["model_version"]
    assert "0 labelled" in run("check", studies)
    theirs = save_seg(studies / "theirs.dcm", studies / "t2", by_class(label.voxels), automatic=True)
    assert "so it stays" in run("segment", studies, "--model", "tumor", "--output", theirs, status=1)
    save_tumor(studies / "converted", "p1", 1)
    assert segment(run, studies, studies.parent / "mask.nii")["case"] == "p1"
    assert "did not come as DICOM" in run(
        "segment", studies / "converted", "--model", "tumor", "--output", studies / "x.dcm", status=1
    )
    assert study in run("check", studies)


def stored_label(workspace, name, grid):
    """Returns the sequence that a case's label lies on, and its voxels on the grid."""
    label = workspace.labels.read(workspace.studies.view(name).case)
    return label.sequence, resampled(label.volume, grid, labels=True).voxels


def why_skipped(workspace, path):
    return next(skipped.reason for skipped in workspace.studies.refresh().skipped if skipped.path == path)


def shifted(affine, *voxels):
    return affine @ nib.affines.from_matvec(np.eye(3), voxels)


def test_a_label_map_is_a_label(workspace, studies):
    study, _, label = save_dicom_tumor(studies, 1, ["flair"], **SMALL)
    save_label_map(studies / "map.dcm", studies / "flair", label.voxels)
    assert np.array_equal(stored_label(workspace, study, label.grid)[1], label.voxels)


def test_a_seg_that_names_no_series_goes_by_its_frame_of_reference_and_voxels(workspace, studies):
    study, _, label = save_dicom_tumor(studies, 1, ["flair"], **SMALL)
    affine, scan = label.grid.affine, noise(0, SMALL["shape"])
    write_series(studies / "near", scan, shifted(affine, 0, 0, 0.3), "T1 KM", study_uid=study, number=2)
    write_series(studies / "moved", scan, affine, "FLAIR", study_uid=study, number=3, FrameOfReferenceUID="1.9")
    write_series(studies / "map", scan, affine, "ADC", study_uid=study, number=4)
    path = without_references(save_seg(studies / "seg.dcm", studies / "flair", by_class(label.voxels)))
    sequence, voxels = stored_label(workspace, study, label.grid)
    assert sequence == "flair" and np.array_equal(voxels, label.voxels)
    assert workspace.studies.view(study).case.sequences["flair"].series.number == 1

    second_flair(studies / "again", study, **SMALL)
    assert not workspace.labels.finished(workspace.studies.refresh().cases)
    assert "series 1 (t2_tirm_tra_dark-fluid) and series 9 (FLAIR repeat) alike" in why_skipped(workspace, path)
    workspace.studies.choose_series(study, "flair=9")
    assert np.array_equal(stored_label(workspace, study, label.grid)[1], label.voxels)

    seg = pydicom.dcmread(path)
    seg.FrameOfReferenceUID = "1.8"
    seg.save_as(path)
    assert "none that shares its frame of reference" in why_skipped(workspace, path)


def test_a_seg_on_registered_sequences_goes_by_the_images_it_names_or_else_the_first(workspace, studies):
    study, _, label = save_dicom_tumor(studies, 1, **SMALL)
    seg = pydicom.dcmread(save_seg(studies / "seg.dcm", studies / "t2", by_class(label.voxels)))
    del seg.ReferencedSeriesSequence
    seg.save_as(studies / "seg.dcm")
    assert stored_label(workspace, study, label.grid)[0] == "t2"
    without_references(studies / "seg.dcm")
    sequence, voxels = stored_label(workspace, study, label.grid)
    assert sequence == "t1c" and np.array_equal(voxels, label.voxels)


def save_draft(path, workspace, study, label):
    """Returns the algorithm name of the draft that it writes."""
    series = workspace.studies.view(study).source.series
    voxels = resampled(label, series.grid, labels=True).voxels
    write_seg(path, voxels, series, TUMOR, TUMOR.labels, model_version="v1")
    return pydicom.dcmread(path).SegmentSequence[0].SegmentAlgorithmName


def test_a_draft_that_stays_automatic_counts_once_its_voxels_differ(workspace, studies, tmp_path, run):
    study, _, label = save_dicom_tumor(studies, 1, ["flair"], **SMALL)
    # The draft itself lies elsewhere, and this workspace never saw it.
    name = save_draft(tmp_path / "draft.dcm", workspace, study, label)
    source, corrected = studies / "flair", np.roll(label.voxels, 1, axis=0)
    reordered = dict(reversed(by_class(label.voxels).items()))
    unchanged = as_slicer_exports(studies / "unchanged.dcm", source, reordered, name)
    as_slicer_exports(studies / "theirs.dcm", source, by_class(label.voxels[::-1]), "TotalSegmentator")
    assert not workspace.labels.finished(workspace.studies.refresh().cases)
    assert "saved unchanged" in run("check", studies)
    with pytest.raises(Refusal, match="saved unchanged"):
        submit_label(workspace, workspace.studies.view(study), unchanged, "final", {})
    as_slicer_exports(studies / "corrected.dcm", source, by_class(corrected), name)
    assert np.array_equal(stored_label(workspace, study, label.grid)[1], corrected)


def test_a_draft_edited_in_place_counts_and_is_not_overwritten(workspace, studies):
    study, _, label = save_dicom_tumor(studies, 1, ["flair"], **SMALL)
    save_draft(path := studies / "draft.dcm", workspace, study, label)
    assert is_unedited_prediction(path) and not workspace.studies.view(study).case.segs
    seg = pydicom.dcmread(path)
    seg.PixelData = bytes([seg.PixelData[0] | 1]) + seg.PixelData[1:]
    seg.save_as(path)
    assert not is_unedited_prediction(path)
    assert np.count_nonzero(stored_label(workspace, study, label.grid)[1] != label.voxels) == 1


@pytest.mark.parametrize("with_original", [False, True])
def test_a_resaved_draft_without_digests_counts_only_against_its_original(workspace, studies, run, with_original):
    study, _, label = save_dicom_tumor(studies, 1, ["flair"], **SMALL)
    name, source, corrected = "vessel-tumor tumor", studies / "flair", label.voxels[::-1]
    as_slicer_exports(studies / "corrected.dcm", source, by_class(corrected), name)
    as_slicer_exports(studies / "unchanged.dcm", source, by_class(label.voxels), name, date="20250101")
    if not with_original:
        assert "nothing here shows" in run("check", studies)
        assert not workspace.labels.finished(workspace.studies.refresh().cases)
        return
    draft = pydicom.dcmread(as_slicer_exports(studies / "draft.dcm", source, by_class(label.voxels), name))
    draft.ManufacturerModelName = "vessel-tumor"
    draft.save_as(studies / "draft.dcm")
    assert np.array_equal(stored_label(workspace, study, label.grid)[1], corrected)


@pytest.mark.parametrize("values", [[0, 1, 1, 1], [0, 255, 255, 255], [0, 100, 200, 300], [0, 0, 0, 0]])
def test_a_region_of_interest_does_not_rival_its_scan(workspace, studies, run, values):
    study, series, label = save_dicom_tumor(studies, 1, ["flair"], ImageType=["DERIVED", "PRIMARY"], **SMALL)
    description, timing = SEQUENCES["flair"]
    mask = np.array(values)[label.voxels]
    write_series(studies / "roi", mask, label.grid.affine, description, study_uid=study, number=7, **timing)
    case = workspace.studies.view(study).case
    assert case.sequences["flair"].series.uid == series["flair"] and not case.doubts
    assert "it is a mask" in run("check", studies)


TOF = noise(3, (10, 8, 24))


def save_slabs(folder, *bounds, voxels=TOF, affine=AFFINE, first=5, **tags):
    """Writes each range of slices as a series of its own, and returns their UIDs."""
    return [
        write_series(
            folder / str(number),
            voxels[..., start:stop],
            shifted(affine, 0, 0, start),
            "TOF_3D",
            study_uid="1.2.3",
            number=number,
            **tags,
        )
        for number, (start, stop) in enumerate(bounds, first)
    ]


def assert_whole_tof(workspace, affine=AFFINE, expected=TOF):
    view = workspace.studies.view("1.2.3_tof")
    assert not view.case.doubts and view.grid.shape == expected.shape
    assert np.array_equal(resampled(view.read(), Grid(expected.shape, affine), labels=True).voxels, expected)


@pytest.mark.parametrize(
    ("bounds", "affine", "tags"),
    [
        ([(0, 8), (8, 16), (16, 24)], AFFINE, {}),
        ([(14, 24), (0, 10), (7, 17)], tilted(AFFINE), {"ImagesInAcquisition": 30}),
        ([(0, 12), (6, 18), (12, 24)], AFFINE @ np.diag([1, 1, -1, 1]), {"enhanced": True}),
    ],
    ids=["abutting", "overlapping", "half overlapping"],
)
def test_slabs_in_several_series_are_one_angiogram(workspace, studies, bounds, affine, tags):
    save_slabs(studies, *bounds, affine=affine, **tags)
    assert_whole_tof(workspace, affine)


def test_joined_slabs_lose_their_faded_ends_and_may_be_numbered_through(workspace, studies):
    save_slabs(studies, (0, 14), voxels=TOF * (np.arange(24) < 12))
    save_slabs(studies, (10, 24), voxels=TOF * (np.arange(24) >= 12), first=6)
    for path in (studies / "6").iterdir():
        image = pydicom.dcmread(path)
        image.InstanceNumber += 14
        image.save_as(path)
    assert_whole_tof(workspace)
    next(path for path in (studies / "5").iterdir() if pydicom.dcmread(path).InstanceNumber == 4).unlink()
    assert "lacks 1 of its 14 slices" in workspace.studies.view("1.2.3_tof").case.doubts[0]


def test_a_slab_between_the_others_slices_is_interpolated(workspace, studies):
    ramp = TOF[..., :1] + 10.0 * np.arange(24)
    save_slabs(studies, (0, 14), voxels=ramp)
    save_slabs(studies, (10, 24), voxels=ramp + 4, affine=shifted(AFFINE, 0, 0, 0.4), first=6)
    volume = workspace.studies.view("1.2.3_tof").read()
    heights = (np.linalg.inv(AFFINE) @ volume.grid.affine)[2] @ [[0] * 24, [0] * 24, range(24), [1] * 24]
    # The outermost slice may lie beyond the last image.
    np.testing.assert_allclose(volume.voxels[..., 1:-1], TOF[..., :1] + 10 * heights[1:-1], atol=0.01)


@pytest.mark.parametrize(
    ("bounds", "tags", "cause"),
    [
        ((0, 12), {}, "as repeats would"),
        ((3, 15), {}, "as repeats would"),
        ((14, 24), {"ImagesInAcquisition": 22}, "a gap"),
        ((12, 24), {"FrameOfReferenceUID": "1.9"}, "differ in"),
    ],
)
def test_series_that_do_not_continue_each_other_are_not_joined(workspace, studies, bounds, tags, cause):
    save_slabs(studies, (0, 12))
    save_slabs(studies, bounds, first=6, **tags)
    assert "fit equally" in workspace.studies.view("1.2.3_tof").case.doubts[0]
    with pytest.raises(Refusal, match=cause):
        workspace.studies.choose_series("1.2.3_tof", "tof=5+6")


def test_slabs_can_be_chosen_beside_a_repeat(workspace, studies):
    save_slabs(studies, (0, 12), (12, 24))
    save_slabs(studies, (12, 24), voxels=TOF[::-1], first=7)
    assert "tof=5+6 to join" in workspace.studies.view("1.2.3_tof").case.doubts[0]
    workspace.studies.choose_series("1.2.3_tof", "tof=5+6")
    assert_whole_tof(workspace)


def test_a_label_on_joined_slabs_outlasts_another_slab_and_returns_as_a_seg(workspace, studies, tmp_path):
    uids = save_slabs(studies, (0, 10), (8, 18))
    vessels, grid = (TOF[..., :18] > np.median(TOF)).astype(np.uint8), Grid((10, 8, 18), AFFINE)
    submit_label(workspace, workspace.studies.view("1.2.3_tof"), save(tmp_path / "v.nii", vessels, AFFINE), "final", {})
    elsewhere = shutil.copytree(studies, tmp_path / "elsewhere", ignore=shutil.ignore_patterns(".*", "labels"))
    save_slabs(studies, (16, 24), first=7)
    assert np.array_equal(stored_label(workspace, "1.2.3_tof", grid)[1], vessels)
    assert workspace.studies.view(uids[1]).grid.shape == (10, 8, 10)

    export_label(workspace, workspace.studies.view("1.2.3_tof"), "final", elsewhere / "seg.dcm")
    seg = pydicom.dcmread(elsewhere / "seg.dcm")
    named = {one.SeriesInstanceUID: len(one.ReferencedInstanceSequence) for one in seg.ReferencedSeriesSequence}
    assert named == dict.fromkeys(uids, 9)
    # Some writers name only one of the series.
    for count in (2, 1):
        seg.ReferencedSeriesSequence = seg.ReferencedSeriesSequence[:count]
        seg.save_as(elsewhere / "seg.dcm")
        assert np.array_equal(stored_label(Workspace(elsewhere), "1.2.3_tof", grid)[1], vessels)


def test_dicom_cases_train_with_a_nifti_label_beside_them(workspace, studies, train):
    labelled, _, label = save_dicom_tumor(studies / "p1/DICOM", 1)
    save_dicom_tumor(studies / "p2/DICOM", 2)
    save(studies / "p1/p1_seg.nii.gz", label.voxels, label.grid.affine)
    save(studies / "other_seg.nii.gz", label.voxels, label.grid.affine)
    train(1)
    assert [use.case for use in workspace.versions.get(TUMOR, "latest").card.trained_on] == [labelled]


def test_headers_are_read_once_and_keep_no_patient_field(studies, monkeypatch):
    study, _, _ = save_dicom_tumor(studies, 1, PatientName="Secret^Name", PatientID="SECRET77", **SMALL)
    assert study in Workspace(studies).studies.catalog.cases
    monkeypatch.setattr(instances, "instances_in", None)
    assert study in Workspace(studies).studies.catalog.cases
    assert not any(b"secret" in path.read_bytes().lower() for path in studies.glob(".vessel_tumor/*.sqlite"))


def test_the_scanner_written_zip_is_listed_and_left_alone(real_scans):
    with visiting(harness.SCANS / "dicom.zip") as workspace:
        findings = [check_case(workspace, case) for case in workspace.studies.catalog.cases.values()]
    head = max(findings, key=lambda one: math.prod(one.case.grids[one.case.reference].shape))
    assert "needs FLAIR or T2" in head.fault and "has T1." in head.fault
    assert not list(harness.SCANS.glob("*.vessel_tumor"))
