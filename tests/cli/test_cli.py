import json
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np

from harness import voxels_of
from support import itk_affine, itk_voxels, save, save_tumor, save_vessels


def test_check_says_what_was_found_and_skipped_and_writes_nothing(run, studies):
    save_tumor(studies, "good1", 1)
    save_tumor(studies, "part1", 2, labelled=False)
    for name in ("t2", "flair"):
        (studies / f"part1_{name}.nii.gz").unlink()
    (studies / "broken.nii.gz").write_bytes(b"not a scan")
    save(studies / "labels/final/nobody.nii.gz")
    before = set(studies.rglob("*"))
    lines = run("check", studies).splitlines()
    assert lines[1].split() == ["good1", "tumor", "t1c", "flair", "t2", "t1", "yes"]
    assert "needs FLAIR or T2" in lines[2]
    assert "broken.nii.gz" in lines[3]
    assert "nobody.nii.gz" in lines[4]
    assert set(studies.rglob("*")) == before


def test_segment_takes_a_folder_a_file_or_many_cases(run, demo, tmp_path):
    result = json.loads(run("segment", demo / "glioma3", "--model", "tumor", "--output", tmp_path / "one.nrrd"))
    run("segment", demo / "glioma3/glioma3_flair.nii.gz", "--model", "tumor", "--output", tmp_path / "two.nii.gz")
    run("segment", demo, "--model", "tumor", "--output", tmp_path / "all", "--also", "none")
    assert result["volumes_ml"]["whole_tumor"] > 0
    assert np.allclose(itk_affine(tmp_path / "one.nrrd"), itk_affine(demo / "glioma3/glioma3_t1c.nii.gz"))
    assert sorted(path.name for path in (tmp_path / "all").glob("g*")) == [f"glioma{n}.nii.gz" for n in range(1, 9)]
    for other in ("two.nii.gz", "all/glioma3.nii.gz"):
        assert np.array_equal(voxels_of(tmp_path / other), itk_voxels(tmp_path / "one.nrrd"))
    assert not (demo / ".vessel_tumor").exists()


def test_segment_never_overwrites_a_label_and_its_mask_never_counts_as_one(run, demo, tmp_path):
    studies = shutil.copytree(demo, tmp_path / "studies")
    label = studies / "glioma1/glioma1_seg.nii.gz"
    before = label.read_bytes()
    assert "not an unedited prediction" in run("segment", label.parent, "--model", "tumor", "--output", label, status=1)
    assert label.read_bytes() == before
    mask = studies / "glioma3/glioma3_seg.nii.gz"
    again = ("segment", mask.parent, "--model", "tumor", "--output", mask)
    assert run(*again) == run(*again)
    assert "16 cases, 8 labelled" in run("check", studies)
    drafted = nib.load(mask)
    nib.save(nib.Nifti1Image(voxels_of(mask).clip(0, 2), drafted.affine, drafted.header), mask)
    assert "not an unedited prediction" in run(*again, status=1)


def test_a_wrong_input_gives_one_line(run, demo, tmp_path):
    output = ("--output", tmp_path / "mask.nii.gz")
    assert "has contrast T1" in run("segment", demo / "glioma3", "--model", "vessel", *output, status=1)
    assert "does not exist" in run("segment", tmp_path / "none.nii", "--model", "vessel", *output, status=1)
    assert "must be a folder" in run("segment", demo, "--model", "vessel", *output, status=1)
    assert "not a workspace" in run("evaluate", demo, "--model", "vessel", "--workspace", tmp_path, status=1)
    assert "No earlier" in run("models", demo, "--model", "vessel", "--rollback", status=1)


BARE_HOST = """
import sys
for name in "monailabel fastapi starlette uvicorn SimpleITK nrrd pydicom tqdm psutil requests imagecodecs".split():
    sys.modules[name] = None
for name in ("onnx", "onnxruntime", "highdicom", "deepbet", "platformdirs"):
    sys.modules[name] = None
from vessel_tumor.cli import main
sys.exit(main())
"""


def test_train_and_evaluate_on_a_host_without_the_server_or_other_formats(run, studies):
    def bare(*arguments):
        command = [sys.executable, "-c", BARE_HOST, *arguments, studies, "--model", "vessel"]
        return subprocess.run(command, check=True, capture_output=True, text=True)

    save_vessels(studies, "angio1", 1)
    trained = bare("train", "--minutes", "0.3")
    assert "%" in trained.stderr
    assert "v1" in trained.stdout
    assert "v1" in run("models", studies)
    save_vessels(studies, "angio2", 2)
    report = json.loads(bare("evaluate", "--version", "latest", "--json").stdout)
    assert [case["trained_on"] for case in report["cases"]] == [True, False]
    assert report["mean"] == report["cases"][1]["dice"]
    assert report["mean"]["vessel"] > 0.5
