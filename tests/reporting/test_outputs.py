"""What `vessel-tumor segment` writes beside its masks."""

import csv
import json
from base64 import b64decode
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import pytest
import tifffile

from dicom_support import save_dicom_tumor
from harness import voxels_of
from orthanc import Orthanc
from support import ORIENTATIONS, itk_voxels, save, save_tumor, save_vessels, tilted
from vessel_tumor.admin.demo import vessel_phantom
from vessel_tumor.learning.prepare import Prepared
from vessel_tumor.reporting.drawn_labels import LABEL_EXISTS


def table_in(path):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


@pytest.mark.filterwarnings("error:Glyph")
def test_a_folder_gets_every_file_and_a_table_and_none_passes_for_a_scan_or_label(run, studies):
    name, output = "=患者 $x^{1$", studies / "out"
    save_tumor(studies, name, 1, labelled=False)
    for sequence in ("t1c", "t1"):
        (studies / f"{name}_{sequence}.nii.gz").unlink()
    study, *_ = save_dicom_tumor(studies / "export", 2)
    (studies / "broken3_flair.nii.gz").write_bytes(b"not a scan")
    before = run("check", studies).splitlines()[:3]
    outline, whole = map(json.loads, run("segment", studies, "--model", "tumor", "--output", output).splitlines())
    assert len(whole["files"]) == 7
    assert sorted(outline["not_written"]) == [name + end for end in (".dcm", "_enhancing_tumor.stl", "_tumor_core.stl")]
    assert np.array_equal(mask := voxels_of(whole["output"]), itk_voxels(output / f"{study}.seg.nrrd"))
    assert (output / f"{name}.pdf").read_bytes().count(b"/Type /Page ") == 1
    rows = table_in(output / "tumor-measures.csv")
    assert float(rows[study]["whole_tumor_ml"]) == pytest.approx(np.count_nonzero(mask) * 1.5**3 / 1000, rel=1e-4)
    assert 15 < float(rows[study]["whole_tumor_axial_mm"]) <= float(rows[study]["whole_tumor_longest_mm"]) < 70
    assert float(rows[f"'{name}"]["whole_tumor_ml"]) > 0
    assert rows[f"'{name}"]["enhancing_tumor_ml"] == rows[f"'{name}"]["enhancing_tumor_lesions"] == ""
    assert rows["broken3_flair.nii.gz"]["status"] == "failed"
    assert "broken3_flair.nii.gz" in rows["broken3_flair.nii.gz"]["reason"]
    after = run("check", studies)
    assert after.splitlines()[:3] == before
    assert "2 cases, 0 labelled" in after
    assert ".pdf" not in after and ".stl" not in after


def test_another_run_replaces_only_its_own_files_and_keeps_earlier_rows(run, studies, tmp_path):
    def segment(name, *options):
        return json.loads(run("segment", studies / name, "--model", "vessel", "--output", output, *options))

    output = tmp_path / "out"
    save_vessels(studies, "angio1", 1, labelled=False, shape=(64, 64, 48))
    tifffile.imwrite(studies / "sizeless.tif", vessel_phantom(2, (64, 64, 48))[0].voxels.T)
    first = segment("angio1.nii.gz")
    assert first["length_mm"] > 10
    assert segment("angio1.nii.gz") == first
    sizeless = segment("sizeless.tif")
    assert (sizeless["length_mm"], sizeless["volumes_ml"]) == (None, {"vessel": None})
    assert b"UNITS=voxels" in (output / "sizeless_vessel.stl").read_bytes()[:80]
    rows = table_in(output / "vessel-measures.csv")
    assert [row["length_mm"] for row in rows.values()] == [str(first["length_mm"]), ""]
    edited = {output / name: b"theirs" for name in ("angio1_vessel.stl", "angio1.seg.nrrd", "vessel-measures.csv")}
    for path, content in edited.items():
        path.write_bytes(content)
    assert len(segment("angio1.nii.gz", "--also", "mesh,nrrd")["not_written"]) == 2
    assert {path: path.read_bytes() for path in edited} == edited
    assert list(table_in(output / "vessel-measures-2.csv")) == ["angio1"]
    one = ("segment", studies / "angio1.nii.gz", "--model", "vessel", "--output", tmp_path / "one/mask.nrrd", "--also")
    assert "Choose from" in run(*one, "movie", status=1)
    run(*one, "mesh")
    assert sorted(path.name for path in (tmp_path / "one").glob("[!.]*")) == ["mask.nrrd", "mask_vessel.stl"]


def test_an_empty_mask_has_a_notice_and_a_report_and_leaves_no_earlier_surface(run, studies, tmp_path, monkeypatch):
    save_vessels(studies, "angio1", 1, labelled=False, shape=(32, 32, 32))
    command = ("segment", studies, "--model", "vessel", "--output", tmp_path / "out")
    run(*command, "--also", "mesh")
    assert (tmp_path / "out/angio1_vessel.stl").exists()
    monkeypatch.setattr(Prepared, "paint", lambda *_: None)
    result = json.loads(run(*command))
    assert (result["length_mm"], result["notices"][-1]["kind"]) == (0, "unsure")
    assert sorted(path.suffix for path in (tmp_path / "out").glob("angio1*")) == [".gz", ".nrrd", ".pdf"]


def test_no_file_of_another_patient_stays_beside_a_mask_and_a_tags_folder_gets_masks_only(run, studies, tmp_path):
    for number in (1, 2):
        save_vessels(studies, f"p{number}", number, labelled=False, shape=(24, 24, 24))
    for case, also in (("p1", "nrrd,mesh"), ("p2", "none")):
        output = ("--output", tmp_path / "out/mask.nii.gz", "--also", also)
        run("segment", studies / f"{case}.nii.gz", "--model", "vessel", *output)
    assert [path.name for path in tmp_path.glob("out/[!.]*")] == ["mask.nii.gz"]
    run("segment", studies, "--model", "vessel", "--output", studies / "labels/original")
    assert [path.name for path in studies.glob("labels/original/p1*")] == ["p1.nii.gz"]


def test_probabilities_agree_with_the_mask_name_their_channels_and_pass_for_no_scan(run, studies):
    save_tumor(studies, "p1", 1, labelled=False)
    command = ("segment", studies, "--model", "tumor", "--output", studies / "out", "--also")
    line = json.loads(run(*command, "probabilities"))
    mask, image = map(nib.load, line["files"])
    named = json.loads(image.header.extensions[0].content)["vessel_tumor"]["channels"]
    assert named == line["channels"] == ["whole_tumor", "tumor_core", "enhancing_tumor"]
    assert np.array_equal(image.affine, mask.affine)
    regions = np.stack([np.isin(mask.dataobj, values) for values in ([1, 2, 3], [1, 3], [3])], axis=-1)
    assert np.array_equal(image.get_fdata() > 0.5, regions)
    assert len(np.unique(image.dataobj)) > 100
    assert "p1_probabilities.nii.gz: It is a model's prediction" in run("check", studies)
    (studies / "p1_t1c.nii.gz").unlink()
    outline = json.loads(run(*command, "probabilities"))
    assert outline["channels"] == ["whole_tumor"]
    assert np.array_equal(voxels_of(outline["files"][1]) > 0.5, voxels_of(outline["output"]) > 0)


def test_centre_lines_lie_in_the_mask_and_match_their_table(run, studies, tmp_path):
    scan = vessel_phantom(1, (48, 48, 48))[0]
    save(studies / "angio1.nii.gz", scan.voxels, tilted(scan.grid.affine), ORIENTATIONS[9])
    output = ("--output", tmp_path / "mask.nii.gz", "--also", "centrelines")
    line = json.loads(run("segment", studies, "--model", "vessel", *output))
    file = ElementTree.parse(tmp_path / "mask_centrelines.vtp")
    arrays = {
        array.get("Name"): np.frombuffer(b64decode(array.text), array.get("type").lower(), offset=4)
        for array in file.iter("DataArray")
    }
    assert bytes(map(int, file.find(".//Array[@Name='SPACE']").text.split())) == b"LPS\0"
    ras, mask = arrays["Points"].reshape(-1, 3) * (-1, -1, 1), nib.load(line["output"])
    voxels = np.rint(nib.affines.apply_affine(np.linalg.inv(mask.affine), ras)).astype(int)
    assert mask.get_fdata()[tuple(voxels.T)].mean() > 0.95
    table = np.genfromtxt(tmp_path / "mask_branches.csv", delimiter=",", names=True, ndmin=1)
    assert table["length_mm"].sum() == pytest.approx(line["length_mm"], rel=1e-3)
    assert table["radius_mm"] == pytest.approx(arrays["radius_mm"], rel=1e-4)
    assert table["end_r_mm"] == pytest.approx(ras[arrays["connectivity"][arrays["offsets"] - 1], 0], abs=1e-3)


def test_a_persons_label_is_noted_wherever_it_lies_and_an_address_is_no_output(run, studies, tmp_path, monkeypatch):
    for number in (1, 2, 3):
        save_vessels(studies / "scans", f"p{number}", number, labelled=number < 3, shape=(24, 24, 24))
    command = ("segment", studies / "scans", "--model", "vessel", "--also", "none", "--output")

    def noted():
        lines = map(json.loads, run(*command, tmp_path / "out").splitlines())
        return [line["case"] for line in lines if LABEL_EXISTS in line["notes"]]

    assert noted() == ["p1", "p2"]
    (studies / "labels/final").mkdir(parents=True)
    (studies / "scans/p2_seg.nii.gz").rename(studies / "labels/final/p2.nii.gz")
    assert noted() == ["p1", "p2"]
    monkeypatch.chdir(tmp_path)
    assert "not an address" in run(*command, "http://127.0.0.1/dicom-web", status=1)
    assert not (tmp_path / "http:").exists()


def test_an_archives_cases_are_fetched_and_segmented(archive_programs, run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    (first, series, _), (second, *_) = (
        save_dicom_tumor(tmp_path / f"in/{seed}", seed, shape=(40, 44, 24)) for seed in (1, 2)
    )
    options = ("--model", "tumor", "--also", "none", "--output")
    from_files = json.loads(run("segment", tmp_path / "in/1", *options, tmp_path / "mask.nii.gz"))
    with Orthanc(tmp_path / "orthanc") as pacs:
        assert "holds no tumor case" in run("segment", pacs.url, *options, tmp_path / "out", status=1)
        pacs.store(tmp_path / "in")
        lines = map(json.loads, run("segment", pacs.url, *options, tmp_path / "out").splitlines())
        volumes = {line["case"]: line["volumes_ml"] for line in lines}
        one = json.loads(run("segment", pacs.url, "--case", series["t1c"], *options, tmp_path / "one.dcm"))
    assert volumes.keys() == {first, second}
    assert volumes[first] == one["volumes_ml"] == from_files["volumes_ml"]
    assert not list(tmp_path.glob("data/**/*.zip"))
