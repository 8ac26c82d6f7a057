"""DICOM SEG out and in, checked with other tools' readers and writers."""

import json
import logging
import os
import shutil
import subprocess
import sysconfig
import tracemalloc
import warnings
import zlib
from dataclasses import replace
from datetime import UTC, datetime

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pydicom_seg
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.encoders import RLELosslessEncoder
from pydicom.sr.codedict import CONCEPTS, codes
from scipy.spatial.transform import Rotation

import harness
from dicom_writer import write_series
from support import ORIENTATIONS
from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.dicom import seg_reader
from vessel_tumor.imaging.dicom.instances import instances_in
from vessel_tumor.imaging.dicom.records import DicomFile
from vessel_tumor.imaging.dicom.seg_reader import read_seg
from vessel_tumor.imaging.dicom.seg_writer import write_seg
from vessel_tumor.imaging.dicom.series import assemble
from vessel_tumor.imaging.geometry import Grid, Volume, rearranged
from vessel_tumor.tasks import BUILT_IN, TUMOR, VESSEL

# A frame of 7x5 pixels does not fill whole bytes.
SHAPE = (7, 5, 6)
LPS = np.diag([-1.0, -1, 1, 1])
SEARCH_PATH = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"


def program(name, *arguments):
    if not (path := shutil.which(name, path=SEARCH_PATH)):
        pytest.skip(f"{name} is not installed")
    return subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, errors="replace")


def dcmqi(name, *arguments):
    done = program(name, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr


def faults_in(path):
    lines = program("dciodvfy", path).stderr.splitlines()
    assert "Segmentation" in lines
    return [line for line in lines if line.startswith("Error")]


def oblique(seed=0):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(random_state=seed).as_matrix() * (0.7, 1.1, 2.5)
    affine[:3, 3] = np.random.default_rng(seed).uniform(-90, 90, 3)
    return affine


def contents_of(*paths):
    return assemble((path, instance) for path in paths for instance in instances_in(path))


def series_in(folder):
    (series,) = contents_of(*folder.iterdir()).series
    return series


def scan(folder, affine=None, shape=SHAPE, **tags):
    affine = oblique() if affine is None else affine
    write_series(folder, np.ones(shape, np.int16), affine, "t2_tse_tra", **{"study_uid": "1.2.3"} | tags)
    return series_in(folder)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return scan(tmp_path_factory.mktemp("scan"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "seg.dcm"


def tumour(shape=SHAPE, seed=0):
    """All three classes, with an empty rim and an empty slice inside."""
    voxels = np.zeros(shape, np.uint8)
    voxels[1:-2, 1:-1, 1:-1] = np.random.default_rng(seed).integers(0, 4, np.subtract(shape, (3, 2, 2)))
    voxels[..., 3] = 0
    return voxels


def write(path, series, voxels, model_version="v3"):
    write_seg(path, voxels, series, TUMOR, TUMOR.labels, model_version=model_version)
    return pydicom.dcmread(path)


def classes_in(path, series):
    voxels = np.zeros(series.grid.shape, np.uint8)
    for segment in read_seg(DicomFile(path), series):
        if segment.mask is not None:
            assert segment.mask.dtype == bool and not voxels[segment.mask].any()
            voxels[segment.mask] = TUMOR.names[segment.label]
    return voxels


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def decimals(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def foreign(series, voxels, affine=None, kind="BINARY", seed=0):
    """A tumour's SEG, built without the app or highdicom: shuffled frames, and segments numbered 30, 20 and 10."""
    affine = LPS @ (series.grid.affine if affine is None else affine)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    numbers = np.array([0, 30, 20, 10], np.uint8)[voxels]
    frames = [
        (index, number) for index in range(voxels.shape[2]) for number in np.unique(numbers[..., index]) if number
    ]
    frames = np.random.default_rng(seed).permutation(frames).tolist()
    if kind == "LABELMAP":
        frames = list(dict(frames).items())
        planes = np.array([numbers[..., index].T for index, _ in frames])
    else:
        planes = np.array([number == numbers[..., index].T for index, number in frames], np.uint8)
    measures = item(PixelSpacing=decimals(spacing[1::-1]), SpacingBetweenSlices=decimals(spacing[2]))
    orientation = item(ImageOrientationPatient=decimals((affine[:3, :2] / spacing[:2]).T))
    bits = 1 if kind == "BINARY" else 8
    seg = item(
        SOPClassUID="1.2.840.10008.5.1.4.1.1.66.7" if kind == "LABELMAP" else uid.SegmentationStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        Modality="SEG",
        StudyInstanceUID=series.study_uid,
        ReferencedSeriesSequence=[item(SeriesInstanceUID=series.uid)],
        SegmentationType=kind,
        Columns=voxels.shape[0],
        Rows=voxels.shape[1],
        NumberOfFrames=len(frames),
        BitsAllocated=bits,
        SegmentSequence=[
            item(SegmentNumber=40 - 10 * value, SegmentLabel=name) for name, value in TUMOR.labels.items()
        ],
        SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])],
        PerFrameFunctionalGroupsSequence=[
            item(
                PlanePositionSequence=[item(ImagePositionPatient=decimals(affine[:3] @ (0, 0, index, 1)))],
                SegmentIdentificationSequence=[item(ReferencedSegmentNumber=number)],
            )
            for index, number in frames
        ],
    )
    seg.add_new("PixelData", "OB", (np.packbits(planes, bitorder="little") if bits == 1 else planes).tobytes())
    return seg, planes


def save(path, seg, syntax=uid.ExplicitVRLittleEndian, encoded=None):
    seg.file_meta = pydicom.dataset.FileMetaDataset()
    seg.file_meta.TransferSyntaxUID = syntax
    seg.is_little_endian, seg.is_implicit_VR = True, syntax == uid.ImplicitVRLittleEndian
    if encoded:
        seg.PixelData = encapsulate(encoded)
        seg["PixelData"].is_undefined_length = True
    seg.file_meta.MediaStorageSOPClassUID, seg.file_meta.MediaStorageSOPInstanceUID = (
        seg.SOPClassUID,
        seg.SOPInstanceUID,
    )
    seg.preamble = bytes(128)
    seg.save_as(path)
    return path


def run_length(plane):
    bits = 8 * plane.itemsize
    return RLELosslessEncoder.encode(
        plane.tobytes(),
        encoding_plugin="pydicom",
        rows=plane.shape[0],
        columns=plane.shape[1],
        number_of_frames=1,
        samples_per_pixel=1,
        bits_allocated=bits,
        bits_stored=bits,
        pixel_representation=0,
        photometric_interpretation="MONOCHROME2",
    )


def sources_of(series):
    return [pydicom.dcmread(frame.file.path) for frame in series.frames]


# Writing


@pytest.mark.parametrize("seed", range(8))
def test_each_frame_holds_the_voxels_of_the_source_frame_it_names(tmp_path, path, seed):
    affine = oblique(seed) @ np.diag([1, 1, (-1) ** (seed // 2), 1])
    shape = tuple(np.random.default_rng(seed).integers(6, 12, 3))
    series, voxels = scan(tmp_path / "scan", affine, shape, enhanced=seed % 2), tumour(shape, seed)
    seg = write(path, series, voxels)
    as_stored = rearranged(Volume(voxels, series.grid), Grid(shape, affine)).voxels
    sources = {source.SOPInstanceUID: source for source in sources_of(series)}
    for group, plane in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        (reference,) = group.DerivationImageSequence[0].SourceImageSequence
        source = sources[reference.ReferencedSOPInstanceUID]
        assert reference.ReferencedSOPClassUID == source.SOPClassUID
        assert ("ReferencedFrameNumber" in reference) == seed % 2
        index = reference.get("ReferencedFrameNumber", source.InstanceNumber) - 1
        position = group.PlanePositionSequence[0].ImagePositionPatient
        assert np.allclose(position, (LPS @ affine @ (0, 0, index, 1))[:3], atol=1e-5)
        assert (
            (as_stored[..., index] == group.SegmentIdentificationSequence[0].ReferencedSegmentNumber) == plane.T
        ).all()
    listed = seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert sorted(one.ReferencedSOPInstanceUID for one in listed) == sorted(sources)
    assert seg.FrameOfReferenceUID == source.FrameOfReferenceUID
    assert (classes_in(path, series) == voxels).all()


@pytest.mark.parametrize("enhanced", [False, True])
@pytest.mark.parametrize("present", [(1, 2, 3), (2,), ()])
def test_names_survive_empty_classes_in_a_valid_seg_that_dcmqi_reads(tmp_path, path, enhanced, present):
    series = scan(tmp_path / "scan", enhanced=enhanced)
    voxels = tumour() * np.isin(tumour(), present)
    seg = write(path, series, voxels, model_version="v3" if enhanced else None)
    segments = read_seg(DicomFile(path), series)
    assert [(one.label, one.mask is not None) for one in segments] == [
        (name, value in present) for name, value in TUMOR.labels.items()
    ]
    assert (classes_in(path, series) == voxels).all()
    # OHIF cannot load a segment that has no frame.
    groups = seg.PerFrameFunctionalGroupsSequence
    assert {group.SegmentIdentificationSequence[0].ReferencedSegmentNumber for group in groups} == {1, 2, 3}
    assert faults_in(path) == []
    assert (read_by_dcmqi(path, series) == voxels).all()


def read_by_dcmqi(path, series):
    folder = path.with_suffix("")
    folder.mkdir()
    dcmqi("segimage2itkimage", "--inputDICOM", path, "--outputDirectory", folder, "--outputType", "nii")
    voxels = np.zeros(series.grid.shape, np.uint8)
    for number, segments in enumerate(json.loads((folder / "meta.json").read_text())["segmentAttributes"], 1):
        image = nib.load(folder / f"{number}.nii.gz")
        numbers = rearranged(Volume(np.asarray(image.dataobj), Grid(image.shape, image.affine)), series.grid).voxels
        for segment in segments:
            voxels[numbers == segment["labelID"]] = TUMOR.names[segment["SegmentLabel"]]
    return voxels


def test_missing_source_slices_shift_nothing(tmp_path, path):
    series = scan(tmp_path / "scan", shape=(7, 5, 9))
    series.frames[2].file.path.unlink()
    series, voxels = series_in(tmp_path / "scan"), tumour((7, 5, 9))
    assert series.frames[2] is None and voxels[..., 2].any()
    seg = write(path, series, voxels)
    assert (classes_in(path, series) == voxels).all()
    assert len(seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence) == 8
    assert faults_in(path) == []
    assert (read_by_dcmqi(path, series) == voxels).all()


def test_a_series_of_several_multi_frame_files_is_referred_to_frame_by_frame(tmp_path, path):
    upper = oblique() @ nib.affines.from_matvec(np.eye(3), (0, 0, 3))
    for affine in (oblique(), upper):
        series = scan(tmp_path / "scan", affine, (7, 5, 3), enhanced=True, series_uid="1.2.3.4")
    voxels = np.zeros(SHAPE, np.uint8)
    voxels[2, 3, 4] = 1
    write_seg(path, voxels, series, VESSEL, VESSEL.labels, model_version="v1")
    (group,) = pydicom.dcmread(path).PerFrameFunctionalGroupsSequence
    (reference,) = group.DerivationImageSequence[0].SourceImageSequence
    assert (reference.ReferencedSOPInstanceUID, reference.ReferencedFrameNumber) == (series.frames[4].instance_uid, 2)
    assert series.frames[4].instance_uid != series.frames[0].instance_uid


def test_a_draft_says_what_made_it_and_what_was_not_assessed(path, series):
    voxels = (tumour() > 0) * np.uint8(4)
    before = datetime.now(UTC)
    made = write_seg(path, voxels, series, TUMOR, TUMOR.outline, model_version="v3", remark="enhancement not assessed")
    seg = pydicom.dcmread(path)
    (segment,) = seg.SegmentSequence
    assert (segment.SegmentNumber, segment.SegmentLabel, segment.SegmentAlgorithmType) == (
        1,
        "whole_tumor",
        "AUTOMATIC",
    )
    assert segment.SegmentationAlgorithmIdentificationSequence[0].AlgorithmVersion == "v3"
    assert segment.AnatomicRegionSequence[0].CodeValue == codes.SCT.Brain.value
    assert seg.SeriesDescription == "Model draft, tumor: enhancement not assessed"
    (found,) = contents_of(path).segs
    assert (found.uid, found.source_uid, found.by_model) == (made, series.uid, True)
    assert before <= found.made_at <= datetime.now(UTC)
    (read,) = read_seg(DicomFile(path), series)
    assert (read.description, read.code) == ("enhancement not assessed", ("108369006", "SCT"))
    assert (read.mask == (voxels == 4)).all()
    assert faults_in(path) == []


def test_a_persons_label_is_manual_and_keeps_the_studys_time_zone(tmp_path, path):
    before = datetime.now(UTC)
    seg = write(path, scan(tmp_path / "scan", TimezoneOffsetFromUTC="-0930"), tumour(), model_version=None)
    (found,) = contents_of(path).segs
    assert not found.by_model and "draft" not in seg.SeriesDescription.lower()
    assert {one.SegmentAlgorithmType for one in seg.SegmentSequence} == {"MANUAL"}
    assert len({tuple(one.RecommendedDisplayCIELabValue) for one in seg.SegmentSequence}) == 3
    assert seg.TimezoneOffsetFromUTC == "-0930" and before <= found.made_at <= datetime.now(UTC)


@pytest.mark.parametrize("task", BUILT_IN.values(), ids=BUILT_IN)
def test_every_name_has_its_own_code_from_the_standards_list_of_segment_types(task):
    standard = {
        (value, scheme, meaning)
        for scheme, keywords in CONCEPTS.items()
        for spellings in keywords.values()
        for value, (meaning, lists) in spellings.items()
        if 7151 in lists
    }
    assert len({task.codes[name] for name in task.names} & standard) == len(task.names)


PATIENT_AND_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "FrameOfReferenceUID", "SliceThickness"),
)


@pytest.mark.parametrize(
    "tags",
    [
        dict.fromkeys(PATIENT_AND_STUDY, ""),
        dict.fromkeys(PATIENT_AND_STUDY),
        {"PatientName": "Zaubermüller", "SpecificCharacterSet": "ISO_IR 100"},
        {"PatientName": "Yamada^Tarou=山田^太郎", "SpecificCharacterSet": ["", "ISO 2022 IR 87"]},
        {"PatientName": "Иванов Иван", "SpecificCharacterSet": "ISO_IR 144"},
        {"PatientSex": "UNKNOWN", "PatientBirthDate": "1970-01", "StudyTime": "noon"},
        {"ProcedureCodeSequence": [item(CodeValue="7")], "DeidentificationMethodCodeSequence": [item()]},
        {"LossyImageCompression": "01"},
    ],
    ids=["empty", "absent", "one word", "japanese", "cyrillic", "malformed", "incomplete codes", "lossy"],
)
def test_odd_sources_give_a_valid_seg_and_no_log_or_warning(tmp_path, path, caplog, tags):
    with warnings.catch_warnings(action="ignore"):
        series = scan(tmp_path / "scan", **tags)
    with warnings.catch_warnings(record=True, action="always") as caught, caplog.at_level(logging.INFO):
        caplog.clear()
        seg = write(path, series, tumour())
    assert [str(one.message) for one in caught if one.category is UserWarning] == [] == caplog.messages
    assert str(seg.PatientName) == (tags.get("PatientName", "Phantom^Test") or "")
    assert seg.LossyImageCompression == tags.get("LossyImageCompression", "00")
    assert (classes_in(path, series) == tumour()).all()
    assert faults_in(path) == []


def test_a_mask_that_would_lose_voxels_is_not_written(path, series):
    with pytest.raises(ValueError, match="would be lost"):
        write_seg(path, tumour(), series, TUMOR, {"edema": 2}, model_version=None)
    with pytest.raises(ValueError, match="does not lie on"):
        write(path, series, tumour().T)
    assert not path.exists()


def test_memory_stays_near_the_size_of_the_mask(tmp_path, path):
    series = scan(tmp_path / "scan", shape=(400, 400, 24), enhanced=True)
    voxels = np.resize(np.arange(4, dtype=np.uint8), series.grid.shape[::-1]).T
    write(path, scan(tmp_path / "warm"), tumour())
    tracemalloc.start()
    write_seg(path, voxels, series, TUMOR, TUMOR.labels, model_version=None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * voxels.nbytes


def test_scanner_written_series_give_valid_segs(tmp_path):
    if not (archive := harness.SCANS / "dicom.zip").exists():
        pytest.skip("the public scans are absent; set VESSEL_TUMOR_SCANS to their folder")
    found = contents_of(archive).series
    assert len(found) == 3
    for index, series in enumerate(found):
        path, voxels = tmp_path / f"{index}.dcm", np.zeros(series.grid.shape, np.uint8)
        voxels[40:47, 60:65, 4:10] = tumour()
        write(path, series, voxels)
        assert (classes_in(path, series) == voxels).all()
        assert faults_in(path) == []
        assert (read_by_dcmqi(path, series) == voxels).all()


# Reading


@pytest.mark.parametrize("seed", range(len(ORIENTATIONS)))
def test_a_crop_or_padding_in_any_orientation_and_frame_order_is_placed_by_world_coordinates(path, series, seed):
    image = nib.Nifti1Image(
        np.pad(tumour(seed=seed), 2), series.grid.affine @ nib.affines.from_matvec(np.eye(3), [-2] * 3)
    )
    low, high = np.random.default_rng(seed).integers(0, 4, (2, 3))
    image = image.slicer[tuple(map(slice, low, image.shape - high))].as_reoriented(ORIENTATIONS[seed])
    seg, _ = foreign(series, np.asarray(image.dataobj), image.affine, ("BINARY", "LABELMAP")[seed % 3 == 0], seed)
    assert (classes_in(save(path, seg), series) == tumour(seed=seed)).all()
    assert len(contents_of(path).segs) == 1


def dcmqi_template():
    code = {"CodeValue": "M-36300", "CodingSchemeDesignator": "SRT", "CodeMeaning": "Edema"}
    segments = [
        {
            "labelID": value,
            "SegmentLabel": name,
            "SegmentDescription": "drawn",
            "SegmentAlgorithmType": "MANUAL",
            "SegmentedPropertyCategoryCodeSequence": code,
            "SegmentedPropertyTypeCodeSequence": code,
            "recommendedDisplayRGBValue": [255, 0, 0],
        }
        for name, value in TUMOR.labels.items()
    ]
    return {
        **dict.fromkeys(("SeriesNumber", "InstanceNumber", "ClinicalTrialSeriesID", "ClinicalTrialTimePointID"), "1"),
        "ContentCreatorName": "Test^Person",
        "SeriesDescription": "Segmentation",
        "segmentAttributes": [segments],
    }


def as_nifti(path, series, voxels):
    nib.save(nib.Nifti1Image(voxels, series.grid.affine), path)
    return path


def test_dcmqis_binary_seg_and_label_maps_are_read(tmp_path, path, series):
    (tmp_path / "meta.json").write_text(json.dumps(dcmqi_template()))
    dcmqi(
        "itkimage2segimage",
        *("--inputImageList", as_nifti(tmp_path / "mask.nii", series, tumour())),
        *("--inputDICOMDirectory", series.files[0].path.parent),
        *("--inputMetadata", tmp_path / "meta.json", "--outputDICOM", path),
    )
    assert (classes_in(path, series) == tumour()).all()
    assert {(one.description, one.code) for one in read_seg(DicomFile(path), series)} == {
        ("drawn", ("79654002", "SCT"))
    }
    for options in (["--compress", "deflate", "--usePalette"], ["--compress", "rle", "--force16Bit"]):
        dcmqi("bin2labelsegimage", "--inputDICOM", path, "--outputDICOM", tmp_path / "map.dcm", *options)
        assert [seg.source_uid for seg in contents_of(tmp_path / "map.dcm").segs] == [series.uid]
        assert (classes_in(tmp_path / "map.dcm", series) == tumour()).all()
        assert [one.label for one in read_seg(DicomFile(tmp_path / "map.dcm"), series)] == list(TUMOR.labels)


@pytest.mark.parametrize("cropped", [False, True])
def test_pydicom_segs_output_is_read(tmp_path, path, series, cropped):
    writer = pydicom_seg.MultiClassWriter(
        pydicom_seg.template.from_dcmqi_metainfo(dcmqi_template()), inplane_cropping=cropped
    )
    image = sitk.ReadImage(as_nifti(tmp_path / "mask.nii", series, tumour()))
    writer.write(image, sources_of(series)).save_as(path)
    assert (classes_in(path, series) == tumour()).all()


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless])
def test_highdicoms_overlapping_fractions_are_cut_at_half(path, series, syntax):
    fractions = np.random.default_rng(0).choice([0, 0.49, 0.5, 1], (*SHAPE[::-1], 2))
    descriptions = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Neoplasm, "MANUAL")
        for number, name in enumerate(["whole", "core"], 1)
    ]
    hd.seg.Segmentation(
        *(sources_of(series), fractions, "FRACTIONAL", descriptions, uid.generate_uid(), 1, uid.generate_uid(), 1),
        *("maker", "model", "1", "1"),
        max_fractional_value=100,
        transfer_syntax_uid=syntax,
    ).save_as(path)
    assert ([one.mask for one in read_seg(DicomFile(path), series)] == (fractions.T >= 0.5)).all()


@pytest.mark.parametrize("encoding", ["deflated", "deflated frames", "packed runs", "byte runs", "padded frames"])
def test_single_bits_are_read_in_each_encoding(path, series, encoding):
    seg, planes = foreign(series, tumour())
    packed = np.packbits(planes.reshape(len(planes), 1, -1), axis=2, bitorder="little")
    if encoding == "deflated":
        save(path, seg, uid.DeflatedExplicitVRLittleEndian)
    elif encoding == "deflated frames":
        # pydicom 2 writes no syntax that it does not know. This one's UID is as long.
        frames = [zlib.compress(frame.tobytes(), wbits=-15) for frame in packed]
        data = save(path, seg, uid.JPEGLSLossless, frames).read_bytes()
        path.write_bytes(data.replace(uid.JPEGLSLossless.encode(), b"1.2.840.10008.1.2.8.1\0"))
    elif encoding == "padded frames":
        seg.PixelData = packed.tobytes()
        save(path, seg)
    else:
        save(path, seg, uid.RLELossless, [*map(run_length, packed if encoding == "packed runs" else planes)])
    assert (classes_in(path, series) == tumour()).all()


def test_fractions_that_are_all_0_or_1_are_not_taken_for_an_empty_mask(path, series):
    seg, _ = foreign(series, tumour(), kind="FRACTIONAL")
    seg.MaximumFractionalValue = 255
    with pytest.raises(Refusal, match="all 0 or 1"):
        classes_in(save(path, seg), series)


def from_ohif(series, voxels, shown, *, sorts=True, kind="BINARY"):
    """As OHIF exports a stack that shows these slices: dcmjs labels the n-th with the n-th position from the top."""
    stated = sorted(shown, reverse=True) if sorts else shown
    moved = np.zeros_like(voxels)
    moved[..., stated] = voxels[..., shown]
    seg, _ = foreign(series, moved, kind=kind)
    seg.Manufacturer = seg.ManufacturerModelName = "Unspecified"
    seg.MaximumFractionalValue = 255
    for group in seg.PerFrameFunctionalGroupsSequence:
        position = (*group.PlanePositionSequence[0].ImagePositionPatient, 1)
        index = round((np.linalg.inv(LPS @ series.grid.affine) @ position)[2])
        number = group.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        group.FrameContentSequence = [item(DimensionIndexValues=[number, stated.index(index) + 1])]
    return seg


@pytest.mark.parametrize("enhanced", [False, True])
def test_ohifs_export_is_read_only_where_it_cannot_be_mirrored(tmp_path, path, enhanced):
    rising = scan(tmp_path / "rising", enhanced=enhanced)
    falling = scan(tmp_path / "falling", oblique() @ np.diag([1, 1, -1, 1]), enhanced=enhanced)
    up, down = list(range(6)), list(range(6))[::-1]
    for kind in ("BINARY", "FRACTIONAL"):
        assert (classes_in(save(path, from_ohif(falling, tumour(), down, kind=kind)), falling) == tumour()).all()
    assert (classes_in(save(path, from_ohif(rising, tumour(), up, sorts=False)), rising) == tumour()).all()
    with pytest.raises(Refusal, match=r"OHIF export .* wrong order"):
        classes_in(save(path, from_ohif(rising, tumour(), up)), rising)


def test_ohifs_export_is_refused_where_instance_numbers_give_no_order(tmp_path, path):
    series = scan(tmp_path / "scan", InstanceNumber=1)
    with pytest.raises(Refusal, match="wrong order"):
        classes_in(save(path, from_ohif(series, tumour(), list(range(6)))), series)


def test_a_frame_whose_position_and_reference_disagree_is_refused(path, series):
    seg = write(path, series, tumour())
    reference = seg.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0].SourceImageSequence[0]
    reference.ReferencedSOPInstanceUID = series.frames[0].instance_uid
    with pytest.raises(Refusal, match="but refers to slice 1"):
        classes_in(save(path, seg), series)


def test_rounded_geometry_is_accepted(path, series):
    seg, _ = foreign(series, tumour(), series.grid.affine.round(2))
    assert (classes_in(save(path, seg), series) == tumour()).all()


@pytest.mark.parametrize(
    ("scale", "shift", "degrees", "cause"),
    [
        ((1, 1, 1), (0.5, 0, 0), 0, "does not lie on"),
        ((1, 1, 1), (0, 0, 0.5), 0, "does not lie on"),
        ((2, 2, 1), (0, 0, 0), 0, "does not lie on"),
        ((1, 1, 2), (0, 0, -2), 0, "does not lie on"),
        ((1, 1, 0.5), (0, 0, 0), 0, "does not lie on"),
        ((1, 1, 1), (0, 0, 0), 8, "does not lie on"),
        ((1, 1, 1), (3, 0, 0), 0, "outside its scan"),
        ((1, 1, 1), (0, 0, -2), 0, "outside its scan"),
    ],
)
def test_a_seg_off_the_scans_voxels_is_refused_with_both_geometries(path, series, scale, shift, degrees, cause):
    turn = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    seg, _ = foreign(series, tumour(), series.grid.affine @ nib.affines.from_matvec(turn * scale, shift))
    with pytest.raises(Refusal, match=rf"{cause}.*it has 7x5x\d+ voxels of") as refusal:
        classes_in(save(path, seg), series)
    assert str(series.grid) in str(refusal.value)


def test_the_thickness_of_overlapping_slices_is_not_taken_for_another_lattice(tmp_path, path):
    series = scan(tmp_path / "scan", SpacingBetweenSlices=None, SliceThickness=5)
    voxels = tumour() * (np.arange(6) != 1)
    seg, _ = foreign(series, voxels)
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 5
    assert (classes_in(save(path, seg), series) == voxels).all()


def test_a_seg_of_another_scan_on_the_same_voxels_is_refused(tmp_path, path, series):
    other = scan(tmp_path / "other", study_uid="1.2.4")
    seg = write(path, series, tumour())
    for _ in range(2):
        assert (classes_in(save(path, seg), series) == tumour()).all()
        with pytest.raises(Refusal, match=r"another scan: it has 7x5x4 voxels .* has 7x5x6 voxels"):
            classes_in(path, other)
        seg.ReferencedSeriesSequence = []


def first_frame(seg):
    return seg.PerFrameFunctionalGroupsSequence[0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda seg: setattr(seg, "PixelData", seg.PixelData[:-6]), "cut short"),
        (lambda seg: setattr(seg, "Rows", 4), "does not fit its header"),
        (lambda seg: delattr(seg, "PixelData"), "damaged"),
        (lambda seg: setattr(seg, "Modality", "MR"), "not a DICOM segmentation"),
        (lambda seg: setattr(seg, "SegmentationType", "HEIGHTMAP"), "not supported"),
        (lambda seg: seg.PerFrameFunctionalGroupsSequence.pop(), "frames and describes"),
        (lambda seg: seg.SegmentSequence.pop(), "segment 10 but does not describe"),
        (lambda seg: setattr(seg.SegmentSequence[0], "SegmentNumber", 20), "same number"),
        (lambda seg: delattr(first_frame(seg), "PlanePositionSequence"), "does not say where"),
        (lambda seg: seg.PerFrameFunctionalGroupsSequence[1].update(first_frame(seg)), "two frames in one place"),
    ],
)
def test_a_damaged_seg_is_refused_by_name(path, series, damage, cause):
    seg, _ = foreign(series, tumour())
    damage(seg)
    with pytest.raises(Refusal, match=rf"seg\.dcm: .*{cause}"):
        classes_in(save(path, seg), series)


def test_a_file_cut_anywhere_is_refused(path, series):
    write(path, series, tumour())
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 397), len(whole) - 2]:
        path.write_bytes(whole[:length])
        with pytest.raises(Refusal):
            classes_in(path, series)


@pytest.mark.parametrize(
    ("tags", "things"),
    [
        ({"NumberOfFrames": seg_reader.MOST_FRAMES + 1}, "frames"),
        ({"Rows": 60000, "Columns": 60000}, "pixels"),
        ({"SegmentSequence": [item(SegmentNumber=number) for number in range(1, 257)]}, "segments"),
    ],
)
def test_limits_are_checked_before_anything_is_decoded(path, series, tags, things):
    seg, _ = foreign(series, tumour())
    seg.update(tags)
    with pytest.raises(TooLarge, match=f"{things}; the limit is"):
        classes_in(save(path, seg), series)


def test_a_small_seg_cannot_ask_for_masks_that_fill_the_memory(path, series):
    vast = replace(series, grid=Grid((1024, 1024, 600), series.grid.affine))
    with pytest.raises(TooLarge, match="masks; the limit is"):
        read_seg(DicomFile(save(path, foreign(series, tumour())[0])), vast)
