"""What `vessel-tumor measure` says of a person's label."""

import csv
import json

import nibabel as nib
import numpy as np
import pydicom
import pytest

import vessel_tumor
from data_support import judge, submit
from dicom_support import save_dicom_tumor
from support import save, save_tumor
from vessel_tumor.imaging.formats import read_header, write_volume
from vessel_tumor.reporting.drawn_labels import LABEL_EXISTS


def test_the_label_that_counts_is_measured_and_named_as_its_author_s(run, studies, workspace, tmp_path):
    label = save_tumor(studies, "p1", 1)
    corrected = label.voxels.copy()
    corrected[2:5, 2:5, 2:5] = 2
    submit(workspace, "p1", label, voxels=corrected, client_id="Ada")
    command = ("measure", studies / "p1_flair.nii.gz", "--model", "tumor", "--output")
    told = json.loads(run(*command, tmp_path / "out", "--also", "report"))
    assert told["volumes_ml"]["whole_tumor"] == pytest.approx(np.count_nonzero(corrected) * label.grid.voxel_ml, 1e-5)
    assert (told["drawn_by"]["name"], told["model_version"], told["uncertainty"]) == ("Ada", None, None)
    assert read_header(tmp_path / "out" / "p1_label.nii.gz").notes["model_version"] is None
    assert b'"drawn_by": "Ada"' in nib.load(told["output"]).header.extensions[0].get_content()
    assert "Drawn by a person (Ada)" in (tmp_path / "out" / "tumor-measures.csv").read_text()
    assert "lies in the studies" in run(*command, studies / "out", status=1)
    segmented = json.loads(run("segment", *command[1:], tmp_path / "mask.nii.gz"))
    assert segmented["notes"][-1] == LABEL_EXISTS
    judge(workspace, "p1", "flagged")
    assert "flagged" in run(*command, tmp_path / "out", status=1)


def test_cases_that_link_to_one_scan_keep_their_own_labels(studies, workspace):
    label = save_tumor(studies / "a", "p1", 1, labelled=False)
    (studies / "b").mkdir()
    for scan in (studies / "a").iterdir():
        (studies / "b" / scan.name.replace("p1", "p2")).symlink_to(scan)
    for number in (1, 2):
        submit(workspace, f"p{number}", label, client_id=f"annotator{number}")
    authors = [vessel_tumor.measure(studies / name).summary["drawn_by"]["name"] for name in "ab"]
    assert authors == ["annotator1", "annotator2"]


def test_a_label_that_another_program_changed_loses_its_name_and_approval(studies, workspace):
    label = save_tumor(studies, "p1", 1, labelled=False)
    submit(workspace, "p1", label, client_id="annotator1")
    judge(workspace, "p1", "approved")
    assert "(annotator1), not by a model, and approved" in vessel_tumor.measure(studies).summary["notes"][0]
    save(studies / "labels" / "final" / "p1.nii.gz", np.roll(label.voxels, 1, axis=0), label.grid.affine)
    assert "(name not recorded), not by a model." in vessel_tumor.measure(studies).summary["notes"][0]


def test_a_label_s_files_and_row_lie_beside_the_model_s(run, studies, tmp_path):
    save_tumor(studies, "p1", 1)
    options = (studies, "--model", "tumor", "--also", "nrrd", "--output")
    told = [json.loads(run(command, *options, tmp_path / "out")) for command in ("measure", "segment", "segment")]
    assert {path.name for path in (tmp_path / "out").glob("p1*")} == {
        f"p1{suffix}{extension}" for suffix in ("", "_label") for extension in (".nii.gz", ".seg.nrrd")
    }
    with (tmp_path / "out" / "tumor-measures.csv").open(encoding="utf-8-sig") as table:
        rows = [(row["case"], row["status"], float(row["whole_tumor_ml"])) for row in csv.DictReader(table)]
    by_label, by_model, _ = (one["volumes_ml"]["whole_tumor"] for one in told)
    assert rows == [("p1", "measured", by_label), ("p1", "segmented", by_model)]
    assert "holds a person's label" in run("segment", *options, told[0]["output"], status=1)


def test_a_named_file_is_measured_unless_it_is_a_model_s_or_ambiguous(studies, tmp_path):
    label = save_tumor(studies, "p1", 1, labelled=False)
    with pytest.raises(vessel_tumor.Refusal, match="has no label"):
        vessel_tumor.measure(studies)
    write_volume(draft := tmp_path / "draft.nii.gz", label, {"model_version": "starter"})
    with pytest.raises(vessel_tumor.Refusal, match="a model's mask"):
        vessel_tumor.measure(studies, label=draft)
    part = nib.Nifti1Image((label.voxels == 3).astype(np.uint8), label.grid.affine)
    with pytest.raises(vessel_tumor.Refusal, match="only the value 1"):
        vessel_tumor.measure(studies, label=part)
    result = vessel_tumor.measure(studies, label=part, label_names="enhancing_tumor")
    assert result.volumes_ml == {"enhancing_tumor": pytest.approx(part.get_fdata().sum() * label.grid.voxel_ml, 1e-5)}
    assert [*result.summary["lesions"]] == ["enhancing_tumor"]


def test_a_dicom_copy_is_marked_as_manual(run, studies, tmp_path):
    *_, label = save_dicom_tumor(studies, 2)
    file = save(tmp_path / "label.nii.gz", label.voxels, label.grid.affine)
    run("measure", studies, "--model", "tumor", "--label", file, "--output", tmp_path / "copy.dcm")
    assert {one.SegmentAlgorithmType for one in pydicom.dcmread(tmp_path / "copy.dcm").SegmentSequence} == {"MANUAL"}
