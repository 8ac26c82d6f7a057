"""Folders and zips of DICOM as studies: cases, the choice of series, and segmentations as labels."""

import json
import math
import shutil

import numpy as np
import pydicom
import pytest

import harness
from dicom_support import by_class, save_dicom_tumor, save_seg
from dicom_writer import write_series
from harness import voxels_of
from support import AFFINE, classes, itk_affine, noise, save, save_tumor, tilted
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.dicom import instances
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.tasks import TUMOR
from vessel_tumor.workflows.check import check_case
from vessel_tumor.workflows.demo import tumor_phantom
from vessel_tumor.workflows.options import TrainOptions
from vessel_tumor.workflows.plan import plan_training
from vessel_tumor.workflows.submit import submit_label
from vessel_tumor.workspace.workspace import Workspace, visiting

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


def test_a_patients_studies_are_held_out_together_whichever_series_are_chosen(workspace, studies, train):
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
