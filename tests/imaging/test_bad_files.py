"""The proof's bad files, without a server; `benchmarks/proof.py bad-files` sends them by every way in."""

import json
import os
import re
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

from dicom_writer import write_study
from proofs.samples import dicom, volumes
from proofs.samples.volumes import AFFINE, LABEL, SCAN, mha, nifti, nrrd
from support import itk_affine, itk_voxels, noise, save, tilted
from vessel_tumor.annotation.submit import submit_label
from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging import labels, legends
from vessel_tumor.imaging.formats import read_channels, read_header, read_scan, unpacking
from vessel_tumor.imaging.geometry import Grid, same_voxels
from vessel_tumor.inference.inputs import catalog_of, only_case
from vessel_tumor.inference.segment import segment
from vessel_tumor.server.uploads import json_object
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.cases.datasets import read_dataset
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import BUILT_IN, VESSEL

MOST_MEMORY = 200 << 20


def faults_in(samples, folder, use):
    assert samples
    faults = []
    for number, sample in enumerate(samples):
        path, said = sample.written_to(folder / str(number)), "accepted"
        tracemalloc.start()
        try:
            use(sample, path)
        except Refusal as refusal:
            said = str(refusal)
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            path.unlink()
        if not re.search(sample.cause, said) or str(folder) in said or peak > MOST_MEMORY:
            faults.append(f"{sample.title}: {said} ({peak >> 20} MiB)")
    return faults


def case_at(path, task=VESSEL):
    case = only_case(catalog_of(path.parent), task)
    case.require_fit(task)
    return case


def test_bad_volumes_are_refused_with_their_cause_in_little_memory(tmp_path, studies):
    (studies / "stored.nii").write_bytes(nifti())
    workspace = Workspace(studies)

    def use(sample, path):
        task = BUILT_IN[sample.model]
        if sample.role == "label":
            submit_label(workspace, workspace.studies.view("stored"), path, "final", {})
        else:
            segment(task, View(case_at(path, task)), workspace.versions.get(task), "cpu")

    assert faults_in(volumes.bad_volumes(tmp_path), tmp_path, use) == []


def test_bad_dicom_and_zips_are_refused_with_their_cause_in_little_memory(tmp_path):
    assert faults_in(dicom.bad_dicom(tmp_path), tmp_path, lambda _, path: case_at(path).read()) == []


def test_bad_segs_are_refused_and_one_from_the_year_1_counts(tmp_path, studies):
    write_study(studies / "dicom", {"tof": (SCAN, AFFINE)})
    samples = dicom.bad_segs(studies / "dicom")
    (studies / "old.dcm").write_bytes(dicom.edited(dicom.sound_seg(studies / "dicom"), ContentDate="00010101"))
    workspace = Workspace(studies)
    (case,) = workspace.studies.catalog.cases.values()
    assert faults_in(samples, tmp_path, lambda _, path: submit_label(workspace, View(case), path, "final", {})) == []
    assert np.array_equal(workspace.labels.read(case).volume.canonical().voxels, LABEL)


def test_odd_files_read_as_the_clean_one(tmp_path):
    for number, (name, content) in enumerate((volumes.harmless_volumes() | dicom.harmless_dicom(tmp_path)).items()):
        (path := tmp_path / str(number) / name).parent.mkdir()
        path.write_bytes(content)
        (volume,) = case_at(path).read().values()
        assert same_voxels(volume.grid, Grid(SCAN.shape, AFFINE)), name
        assert np.array_equal(volume.canonical().voxels, SCAN), name


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("stored", ["u1", "i2", "f4", "f8"])
def test_scaled_nifti_has_the_values_that_nibabel_gives(tmp_path, kind, order, stored):
    """Labels know their scan by a digest of these values."""
    image = kind(noise() * 0.37 - 11, AFFINE, kind.header_class(endianness=order), dtype=stored)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"from another tool"))
    nib.save(image, path := tmp_path / "scan.nii.gz")
    assert np.array_equal(read_channels(path)[1][..., 0], np.asanyarray(nib.load(path).dataobj).astype(np.float32))


@pytest.mark.parametrize("seed", range(10))
def test_what_itk_writes_as_mha_reads_as_itk_reads_it(tmp_path, seed):
    random, path = np.random.default_rng(seed), tmp_path / "scan.mha"
    affine = tilted(np.diag([*random.uniform(0.2, 3, 3) * random.choice([-1, 1], 3), 1]), random.uniform(-180, 180, 3))
    affine[:3, 3] = random.uniform(-200, 200, 3)
    voxels = (noise(seed) - 73).astype(["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"][seed])
    image = sitk.GetImageFromArray(voxels.T)
    image.CopyInformation(sitk.ReadImage(save(tmp_path / "placed.nii", affine=affine)))
    sitk.WriteImage(image, path, useCompression=bool(seed % 3))
    header, read = read_channels(path)
    assert np.allclose(header.grid.affine, itk_affine(path))
    assert np.array_equal(read[..., 0], voxels)


@pytest.mark.parametrize(
    "fields",
    [
        {"Position": "1 2 3", "TransformMatrix": None, "Orientation": "0 1 0 0 0 1 1 0 0"},
        {"Origin": "1 2 3", "ElementSpacing": None, "ElementSize": "1 2 3"},
        {"Offset": "1 2 3", "ElementSpacing": "1 -2 3", "ElementSize": "4 4 4"},
        {"voxels": SCAN.byteswap(), "ElementByteOrderMSB": True},
        {"BinaryData": False, "CompressedData": False, "data": " ".join(map(str, SCAN.ravel("F"))).encode() + b"\n"},
    ],
)
def test_other_writers_mha_reads_as_itk_reads_it(tmp_path, fields):
    (path := tmp_path / "scan.mha").write_bytes(mha(**fields))
    header, voxels = read_channels(path)
    assert np.allclose(header.grid.affine, itk_affine(path))
    assert np.array_equal(voxels[..., 0], itk_voxels(path))


def test_an_mha_with_no_voxel_size_has_no_volume_in_ml(tmp_path):
    (path := tmp_path / "scan.mha").write_bytes(mha(ElementSpacing=None))
    assert not read_header(path).grid.measured


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha", ".tif"])
def test_no_cut_or_changed_byte_gives_other_voxels(tmp_path, extension):
    scan, path, random = noise(), tmp_path / f"scan{extension}", np.random.default_rng(0)
    whole = volumes.WRITERS[extension](scan)
    contents = [whole[:length] for length in range(0, len(whole), 23)]
    # Only these have a checksum over their header as well.
    for at in random.integers(len(whole), size=80) if extension == ".nii.gz" else ():
        contents.append(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
    for content in contents:
        path.write_bytes(content)
        try:
            voxels = read_scan(path)[1]
        except Refusal:
            continue
        assert np.array_equal(voxels[..., 0], scan)


@pytest.mark.parametrize("layout", [{"rowsperstrip": 20}, {"tile": (32, 32)}])
@pytest.mark.parametrize("codec", ["jpeg", "png", "jpeg2000", "jpegxl", "zstd", "packbits"])
def test_a_tiff_of_pictures_reads_as_tifffile_reads_it(tmp_path, codec, layout):
    voxels, path = noise(0, (48, 48, 5)).astype(np.uint8), tmp_path / "stack.tif"
    path.write_bytes(volumes.tiff(voxels, compression=codec, **layout))
    assert np.array_equal(read_scan(path)[1][..., 0], tifffile.imread(path).T)


def test_a_jpeg_tiff_with_shared_tables_reads(tmp_path):
    sitk.WriteImage(
        sitk.GetImageFromArray(noise().astype(np.uint8)), path := tmp_path / "stack.tif", True, compressor="JPEG"
    )
    assert np.array_equal(read_scan(path)[1][..., 0], tifffile.imread(path).T)


def test_only_scans_must_not_pack_too_well(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "ALWAYS_ALLOWED_BYTES", 0)
    sparse = np.zeros(SCAN.shape, np.float32)
    sparse[5, 5, 5] = 1
    (path := tmp_path / "sparse.nrrd").write_bytes(nrrd(sparse))
    with pytest.raises(TooLarge, match="nearly all blank"):
        read_scan(path)
    assert labels.read_label(path, [VESSEL], {"tof": Grid(SCAN.shape, AFFINE)}).volume.voxels.sum() == 1
    path.write_bytes(nrrd(SCAN.astype(np.float32)))
    assert np.array_equal(read_scan(path)[1][..., 0], SCAN)


def test_an_atlas_is_refused_before_each_segment_gets_a_mask(monkeypatch):
    monkeypatch.setattr(legends, "ALWAYS_ALLOWED_BYTES", 0)
    legend = [(f"part{value}", [value]) for value in range(1, 200)]
    assert sum(mask is not None for _, mask in legends.named_masks(noise() % 17, legend)) == 16
    with pytest.raises(TooLarge, match="150 drawn segments"):
        legends.named_masks(np.arange(151).reshape(-1, 1, 1), legend)


def test_a_pipe_among_the_studies_is_not_waited_on(tmp_path):
    for name, read in (("scan.nii", read_header), ("dataset.json", read_dataset)):
        os.mkfifo(tmp_path / name)
        with pytest.raises(Refusal, match=r"not a (regular )?file"):
            read(tmp_path / name)


def test_parameters_too_deep_to_send_back_are_refused():
    def nested(depth):
        return '{"a": ' * depth + "1" + "}" * depth

    assert json_object(nested(32)) == json.loads(nested(32))
    with pytest.raises(Refusal, match="nested"):
        json_object(nested(33))
