"""DICOM files as they come, into series and volumes: right in world space, or with a sentence that says why not."""

import copy
import itertools
import shutil
import time
import zipfile
from datetime import UTC, datetime

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_pixel_data_frame
from scipy.spatial.transform import Rotation

from dicom_writer import SEQUENCES, TRANSFER_SYNTAXES, write_series, write_study
from harness import SCANS
from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.dicom import files, instances
from vessel_tumor.imaging.dicom.instances import Instance, instances_in
from vessel_tumor.imaging.dicom.series import assemble, read_series
from vessel_tumor.imaging.geometry import Grid, Volume, rearranged, same_voxels
from vessel_tumor.imaging.names import UNKNOWN

VOXELS = np.random.default_rng(0).integers(0, 4000, (10, 8, 12))
AFFINE = np.array([[-0.8, 0, 0, 4], [0, -1.1, 0, 7], [0, 0, 2, -9], [0, 0, 0, 1]])
SAGITTAL = np.array([[0, 0, 2, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
STUDY, SERIES = "1.2.3", "1.2.3.4"

# The app silences pydicom, but pytest resets that.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write(folder, voxels=VOXELS, affine=AFFINE, description="t2_tse", **tags):
    """Returns the new files, in the order of their slices."""
    before = set(folder.glob("*"))
    write_series(folder, voxels, affine, description, **{"study_uid": STUDY, "series_uid": SERIES} | tags)
    return sorted(set(folder.glob("*")) - before, key=lambda path: pydicom.dcmread(path).get("InstanceNumber") or 0)


def edit(path, **tags):
    dataset = pydicom.dcmread(path)
    for keyword, value in tags.items():
        if value is None:
            delattr(dataset, keyword)
        else:
            setattr(dataset, keyword, value)
    dataset.save_as(path)


def moved(slices):
    return AFFINE @ np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, slices], [0, 0, 0, 1]])


def zipped(path, paths):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member in paths:
            archive.write(member, f"Doe^Jane/{member.name}")
    return path


def contents(folder):
    """Through JSON, as from the cache."""
    found = [(path, instance.model_dump_json()) for path in folder.rglob("*") for instance in instances_in(path)]
    return assemble((path, Instance.model_validate_json(record)) for path, record in found)


def only_series(folder):
    (series,) = contents(folder).series
    return series


def assert_whole(series, voxels=VOXELS, affine=AFFINE):
    assert (series.unused, series.incomplete) == (None, None)
    volume, expected = read_series(series), Grid(voxels.shape, affine)
    assert same_voxels(volume.grid, expected)
    np.testing.assert_array_equal(rearranged(volume, expected).voxels, voxels)


def assert_as_gdcm_reads(volume, folder, series):
    names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), series.uid)
    image = sitk.ReadImage(names if len(names) > 1 else names[0])
    lps = np.eye(4)
    lps[:3, :3], lps[:3, 3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()
    other = Volume(sitk.GetArrayFromImage(image).T, Grid(image.GetSize(), np.diag([-1, -1, 1, 1]) @ lps))
    np.testing.assert_allclose(volume.grid.canonical().affine, other.grid.canonical().affine, atol=2e-3)
    np.testing.assert_allclose(volume.canonical().voxels, other.canonical().voxels, rtol=1e-5)


@pytest.mark.parametrize("seed", range(16))
def test_any_orientation_is_read_into_the_same_place_in_the_viewers_order(tmp_path, seed):
    random = np.random.default_rng(seed)
    affine = np.eye(4)
    turn = Rotation.random(random_state=seed).as_matrix() if seed % 4 else random.permutation(np.eye(3))
    affine[:3, :3] = turn * random.uniform(0.3, 5, 3) * random.choice([-1, 1], 3)
    affine[:3, 3] = random.uniform(-150, 150, 3)
    enhanced = seed % 3 == 0
    paths = write(tmp_path, affine=affine, enhanced=enhanced)
    if not enhanced:
        for path, number in zip(paths, random.permutation(len(paths)), strict=True):
            edit(path, InstanceNumber=int(number) + 1)
    series = only_series(tmp_path)
    assert_whole(series, affine=affine)
    np.testing.assert_allclose(series.grid.affine[:3, :2], affine[:3, :2], atol=1e-6)
    ascending = np.linalg.det(affine) > 0
    assert np.linalg.det(series.grid.affine) > 0
    written = [(paths[0], index) for index in range(12)] if enhanced else [(path, 0) for path in paths]
    assert [(frame.file.path, frame.index) for frame in series.frames] == written[:: 1 if ascending else -1]
    assert_as_gdcm_reads(read_series(series), tmp_path, series)


@pytest.mark.parametrize("enhanced", [False, True])
@pytest.mark.parametrize("syntax", TRANSFER_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_every_transfer_syntax_gives_the_same_values_and_shows_a_cut(tmp_path, syntax, enhanced):
    *_, last = write(tmp_path, VOXELS[..., :4] - 2000, transfer_syntax=syntax, enhanced=enhanced)
    series = only_series(tmp_path)
    assert_whole(series, VOXELS[..., :4] - 2000)
    assert read_series(series).voxels.dtype == np.int16
    assert_as_gdcm_reads(read_series(series), tmp_path, series)
    last.write_bytes(last.read_bytes()[:-30])
    assert instances_in(last)[0].fault
    with pytest.raises(Refusal, match=last.name):
        read_series(series)


@pytest.mark.parametrize("syntax", TRANSFER_SYNTAXES[4:], ids=lambda syntax: syntax.keyword)
def test_a_compressed_frame_that_ends_early_is_refused(tmp_path, syntax):
    path = write(tmp_path, VOXELS[..., :3], transfer_syntax=syntax)[1]
    (frame,) = generate_pixel_data_frame(pydicom.dcmread(path).PixelData, 1)
    edit(path, PixelData=encapsulate([frame[:-40]]))
    with pytest.raises(Refusal, match=path.name):
        read_series(only_series(tmp_path))


def test_an_unknown_compression_is_named(tmp_path):
    path = write(tmp_path, transfer_syntax=uid.RLELossless)[0]
    dataset = pydicom.dcmread(path)
    dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    dataset.save_as(path)
    with pytest.raises(Refusal, match="MPEG2"):
        read_series(only_series(tmp_path))


def test_files_without_a_preamble_are_read(tmp_path):
    for path in write(tmp_path, transfer_syntax=uid.ImplicitVRLittleEndian):
        dataset = pydicom.dcmread(path)
        dataset.preamble, dataset.file_meta = None, pydicom.dataset.FileMetaDataset()
        dataset.save_as(path)
    assert_whole(only_series(tmp_path))


def test_each_slice_has_its_own_rescale(tmp_path):
    for index, path in enumerate(write(tmp_path / "classic")):
        edit(path, RescaleSlope=index + 0.5, RescaleIntercept=-index)
    (path,) = write(tmp_path / "enhanced", enhanced=True)
    dataset = pydicom.dcmread(path)
    for index, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        groups.PixelValueTransformationSequence = [Dataset()]
        groups.PixelValueTransformationSequence[0].update({"RescaleSlope": index + 0.5, "RescaleIntercept": -index})
    dataset.save_as(path)
    for folder in tmp_path.iterdir():
        assert_whole(only_series(folder), VOXELS * (np.arange(12) + 0.5) - np.arange(12))


@pytest.mark.parametrize(
    ("stored", "tags", "expected"),
    [
        (4095 - VOXELS, {"PhotometricInterpretation": "MONOCHROME1"}, VOXELS - VOXELS.min()),
        (VOXELS | 0x8000, {"BitsStored": 12, "HighBit": 11}, VOXELS),
        ((VOXELS - 2000) & 0xFFF, {"BitsStored": 12, "HighBit": 11, "PixelRepresentation": 1}, VOXELS - 2000),
        (VOXELS * 16, {}, VOXELS * 16),
    ],
)
def test_stored_bits_become_their_values(tmp_path, stored, tags, expected):
    write(tmp_path, stored, **tags)
    assert_whole(only_series(tmp_path), expected)


def test_a_mixed_folder_beside_its_zip_gives_each_series_once(tmp_path):
    study, uids = write_study(tmp_path, dict.fromkeys(SEQUENCES, (VOXELS[..., :3], AFFINE)))
    zipped(tmp_path / "study.zip", list(tmp_path.glob("*/*")))
    (report,) = write(tmp_path / "report", VOXELS[..., :1], SOPClassUID=uid.BasicTextSRStorage)
    edit(report, PixelData=None)
    (index,) = write(tmp_path / "index", VOXELS[..., :1], SOPClassUID=uid.MediaStorageDirectoryStorage)
    index.rename(tmp_path / "DICOMDIR")
    for name, data in {"README": b"text " * 50, "LOCKFILE": b"", "._IM1.dcm": b"\0\5\26\7", "1.txt": b""}.items():
        (tmp_path / "t1" / name).write_bytes(data)
    zipped(tmp_path / "viewer.zip", [tmp_path / "t1" / "README"])
    found = contents(tmp_path)
    assert {series.sequence: series.uid for series in found.series} == uids
    assert [(file.path, why) for file, why in found.skipped] == [(report, "It holds no image.")]
    for series in found.series:
        assert (series.study_uid, len(series.files)) == (study, 6)
        assert_whole(series, VOXELS[..., :3])


def test_an_intact_copy_in_a_zip_stands_in_for_a_damaged_file(tmp_path):
    paths = write(tmp_path / "loose")
    zipped(tmp_path / "export", paths)
    paths[3].write_bytes(paths[3].read_bytes()[:-9])
    assert_whole(only_series(tmp_path))


def test_slices_that_share_one_uid_are_all_kept(tmp_path):
    for path in write(tmp_path):
        edit(path, SOPInstanceUID="1.2.9")
    assert_whole(only_series(tmp_path))


def test_a_file_cut_anywhere_never_shortens_a_series_silently(tmp_path):
    *_, last = write(tmp_path, VOXELS[..., :3])
    others = [(path, instances_in(path)[0]) for path in tmp_path.iterdir() if path != last]
    data = last.read_bytes()
    for size in range(len(data)):
        last.write_bytes(data[:size])
        (instance,) = instances_in(last)
        (series,) = assemble([*others, (last, instance)]).series
        assert last.name in (series.incomplete or ""), size


@pytest.mark.parametrize(
    ("absent", "tags", "said", "slices"),
    [
        ([4], {}, "lacks 1 of its 12 slices (5)", 12),
        ([1, 5, 6, 7], {}, "lacks 4 of its 12 slices (2, 6 to 8)", 12),
        ([1, 3, 5, 7, 9, 11], {}, "lacks 5 of its 11 slices", 11),
        ([0, 1], {}, "numbered from 3", 10),
        ([11], {"ImagesInAcquisition": 12}, "count 12 images, but there are 11", 11),
    ],
)
def test_missing_slices_are_named_and_interpolated(tmp_path, absent, tags, said, slices):
    ramp = VOXELS[..., :1] + 10 * np.arange(12)
    paths = write(tmp_path, ramp, **tags)
    for index in absent:
        paths[index].unlink()
    series = only_series(tmp_path)
    first = min(set(range(12)) - set(absent))
    assert said in series.incomplete
    assert [frame is None for frame in series.frames] == [first + slot in absent for slot in range(slices)]
    np.testing.assert_allclose(series.grid.affine, moved(first), atol=1e-6)
    np.testing.assert_allclose(read_series(series).voxels, ramp[..., first : first + slices], atol=0.01)


def test_uneven_slices_are_resampled_from_where_they_lie(tmp_path):
    heights = np.array([0, 2, 4, 6, 8, 11, 14, 17, 20, 23, 26, 29])
    for path, height in zip(write(tmp_path, VOXELS[..., :1] + 10 * heights), heights, strict=True):
        edit(path, ImagePositionPatient=[0, 0, int(height)])
    series = only_series(tmp_path)
    assert "unevenly spaced, 2 to 3 mm" in series.incomplete
    expected = VOXELS[..., :1] + 10 * np.linspace(0, 29, series.grid.shape[2])
    np.testing.assert_allclose(read_series(series).voxels, expected, atol=10 * 0.12 * series.grid.spacing[2])


def test_positions_rounded_by_the_scanner_are_even(tmp_path):
    for index, path in enumerate(write(tmp_path)):
        edit(path, ImagePositionPatient=[0, 0, round(index * 0.5625, 1)])
    series = only_series(tmp_path)
    assert series.incomplete is None
    np.testing.assert_array_equal(read_series(series).voxels, VOXELS)


@pytest.mark.parametrize("numbering", ["continued", "restarted"])
def test_overlapping_slabs_are_joined_without_their_faded_ends(tmp_path, numbering):
    lower, upper = VOXELS[..., :7].copy(), VOXELS[..., 5:].copy()
    lower[..., -1] = upper[..., 0] = 0
    write(tmp_path, lower, description="TOF")
    for index, path in enumerate(write(tmp_path, upper, moved(5), "TOF")):
        edit(path, **{"continued": {"InstanceNumber": 8 + index}, "restarted": {"AcquisitionNumber": 2}}[numbering])
    assert_whole(only_series(tmp_path))


@pytest.mark.parametrize(
    ("voxels", "affine", "tags"),
    [
        (np.ones((16, 16, 1)), SAGITTAL, {}),
        (np.ones((10, 8, 1)), moved(12), {"ImageType": ["DERIVED", "SECONDARY", "PROJECTION IMAGE"]}),
        (np.ones((16, 16, 1)), AFFINE, {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImagePositionPatient": None}),
        (np.ones((10, 8, 12)), AFFINE, {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]}),
        (np.ones((10, 8, 12)), AFFINE, {"RepetitionTime": 5000, "EchoTime": 12, "ScanningSequence": "SE"}),
    ],
    ids=["reference image", "projection", "screen capture", "phase", "proton-density echo"],
)
def test_other_images_within_a_series_are_left_out(tmp_path, voxels, affine, tags):
    write(tmp_path, **SEQUENCES["t2"][1])
    write(tmp_path, voxels, affine, **tags)
    assert_whole(only_series(tmp_path))


def test_the_t2_echo_is_taken_from_a_shuffled_multi_frame_file(tmp_path):
    both = np.concatenate([VOXELS // 2, VOXELS], axis=2)
    (path,) = write(tmp_path, both, description="PD/T2", enhanced=True, **SEQUENCES["t2"][1])
    dataset = pydicom.dcmread(path)
    frames = dataset.PerFrameFunctionalGroupsSequence
    for first, second in zip(frames[:12], frames[12:], strict=True):
        second.PlanePositionSequence = copy.deepcopy(first.PlanePositionSequence)
        first.MREchoSequence = [Dataset()]
        first.MREchoSequence[0].EffectiveEchoTime = 12
    order = np.random.default_rng(0).permutation(24)
    dataset.PixelData = dataset.pixel_array[order].tobytes()
    dataset.PerFrameFunctionalGroupsSequence = [frames[int(index)] for index in order]
    dataset.save_as(path)
    assert_whole(only_series(tmp_path))


@pytest.mark.parametrize(
    ("voxels", "affine", "tags", "said"),
    [
        (VOXELS + 1, AFFINE, {}, "24 images at 12 positions"),
        (VOXELS[..., :5] + 1, AFFINE, {"AcquisitionNumber": 2}, "17 images at 12 positions"),
        (VOXELS, moved(0.1), {"AcquisitionNumber": 2}, "only 24 of the"),
        (VOXELS, moved(0.4), {"AcquisitionNumber": 2}, "overlap"),
        (VOXELS, AFFINE, {"EchoTime": 140}, "2 echoes"),
        (VOXELS, SAGITTAL, {}, "differ in orientation"),
        (VOXELS, moved(12) + np.eye(4, k=3) * 5, {}, "shifted sideways"),
    ],
    ids=["time points", "a part repeated", "near repeat", "moved repeat", "echoes", "stacks", "offset stacks"],
)
def test_a_series_of_two_volumes_is_not_guessed_at(tmp_path, voxels, affine, tags, said):
    write(tmp_path, EchoTime=100)
    write(tmp_path, voxels, affine, **{"EchoTime": 100} | tags)
    series = only_series(tmp_path)
    assert (series.sequence, series.grid) == (UNKNOWN, None)
    with pytest.raises(Refusal, match=f"seems to be T2, but .*{said}"):
        read_series(series)


@pytest.mark.parametrize(
    ("slices", "tags"),
    [
        (12, {}),
        (5, {}),
        (12, {"AcquisitionNumber": 2}),
        (12, {"transfer_syntax": uid.JPEGLSLossless}),
        (12, {"enhanced": True}),
    ],
)
def test_slices_exported_twice_count_once(tmp_path, slices, tags):
    write(tmp_path, ImagesInAcquisition=12)
    write(tmp_path, VOXELS[..., :slices], ImagesInAcquisition=12, **tags)
    assert_whole(only_series(tmp_path))


def test_overlapping_slabs_exported_twice_are_joined(tmp_path):
    lower, upper = VOXELS[..., :7].copy(), VOXELS[..., 5:].copy()
    lower[..., -1] = upper[..., 0] = 0
    for _ in range(2):
        write(tmp_path, lower, description="TOF")
        write(tmp_path, upper, moved(5), "TOF", AcquisitionNumber=2)
    assert_whole(only_series(tmp_path))


def test_a_repeat_that_differs_in_one_slice_is_no_copy(tmp_path):
    write(tmp_path)
    write(tmp_path, VOXELS + (np.arange(12) == 1))
    with pytest.raises(Refusal, match="different images at one position"):
        read_series(only_series(tmp_path))


def test_interleaved_acquisitions_make_one_volume(tmp_path):
    for number in (0, 1):
        affine = moved(number) @ np.diag([1, 1, 2, 1])
        write(
            tmp_path,
            VOXELS[..., number::2],
            affine,
            AcquisitionNumber=number,
            SpacingBetweenSlices=None,
            SliceThickness=2,
        )
    assert_whole(only_series(tmp_path))


@pytest.mark.parametrize(
    "tags", [{"ImagePositionPatient": None}, {"PixelSpacing": [2, 2]}, {"ImageOrientationPatient": [0] * 6}]
)
def test_a_last_slice_that_cannot_be_placed_is_reported(tmp_path, tags):
    edit(write(tmp_path)[-1], **tags)
    assert "1 of its images cannot be placed" in only_series(tmp_path).incomplete


@pytest.mark.parametrize(
    ("voxels", "tags", "said", "has_grid"),
    [
        (VOXELS, {"description": "Series 7"}, "Neither its description", True),
        (VOXELS, {"description": "DWI"}, "diffusion", True),
        (VOXELS, {"Modality": "CT"}, "CT, not MR", True),
        (VOXELS[..., :1], {}, "only one slice", False),
        (VOXELS, {"ImagePositionPatient": None}, "no position", False),
        (VOXELS, {"PixelSpacing": [0, 0]}, "pixel size", False),
    ],
)
def test_an_unused_series_says_why_and_keeps_any_grid(tmp_path, voxels, tags, said, has_grid):
    write(tmp_path, voxels, **tags)
    series = only_series(tmp_path)
    assert (series.sequence, series.grid is not None) == (UNKNOWN, has_grid)
    assert said in series.unused


def test_a_series_whose_slices_disagree_on_contrast_is_unused(tmp_path):
    edit(write(tmp_path, description="T1")[5], ContrastBolusAgent="Gadovist")
    assert "disagree on their sequence: T1, contrast T1" in only_series(tmp_path).unused


def test_a_file_replaced_after_listing_is_refused(tmp_path):
    paths = write(tmp_path)
    series = only_series(tmp_path)
    shutil.copy(paths[0], paths[1])
    with pytest.raises(Refusal, match="changed since"):
        read_series(series)


def test_a_damaged_zip_is_refused_and_a_damaged_member_named(tmp_path):
    paths = write(tmp_path / "loose")
    (tmp_path / "in").mkdir()
    path = zipped(tmp_path / "in" / "study.zip", paths)
    data = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        data[archive.infolist()[-1].header_offset + 300] ^= 0xFF
    path.write_bytes(data)
    incomplete = only_series(path.parent).incomplete
    assert f"{paths[-1].name} in study.zip" in incomplete
    assert "Doe" not in incomplete
    assert "zip in a zip" in instances_in(zipped(tmp_path / "outer.zip", [path]))[0].fault
    path.write_bytes(data[:-200])
    with pytest.raises(Refusal, match=r"study\.zip: it is damaged or cut short"):
        instances_in(path)


def test_sizes_past_the_limits_are_refused_from_the_header(tmp_path, monkeypatch):
    paths = write(tmp_path / "plain")
    edit(paths[0], Rows=65535, Columns=65535)
    assert "the limit is 1,073,741,824" in instances_in(paths[0])[0].fault
    (deflated,) = write(tmp_path / "deflated", np.zeros((200, 200, 1)), transfer_syntax=TRANSFER_SYNTAXES[3])
    monkeypatch.setattr(files, "MOST_FILE_BYTES", 50_000)
    assert "inflates past the limit" in instances_in(deflated)[0].fault
    monkeypatch.setattr(instances, "MOST_MEMBERS", 11)
    with pytest.raises(TooLarge, match="12 files"):
        instances_in(zipped(tmp_path / "study.zip", paths))


def test_no_record_or_log_holds_a_patient_field(tmp_path, caplog):
    (path,) = write(tmp_path, enhanced=True, PatientName="Doe^Jane", PatientID="X4711", AccessionNumber="X4711")
    path.write_bytes(path.read_bytes().replace(b"1.2.3.4\0", b"1.2.3.4x"))
    (instance,) = instances_in(path)
    assert not any(field in instance.model_dump_json() for field in ("Doe", "X4711", "19700101", path.name))
    assert not caplog.records


@pytest.fixture
def tokyo(monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("makers", "tags", "by_model", "hour"),
    [
        (["AUTOMATIC", "AUTOMATIC"], {"ContentTime": "120000.000", "TimezoneOffsetFromUTC": "-0300"}, True, 15),
        (["AUTOMATIC", "MANUAL"], {"ContentTime": "12"}, False, 3),
        (["SEMIAUTOMATIC"], {"ContentDate": "", "SeriesTime": "1400"}, False, 5),
        (
            ["AUTOMATIC"],
            {"ContentTime": "120000", **dict.fromkeys(["Manufacturer", "ManufacturerModelName"], "Unspecified")},
            False,
            12,
        ),
        ([], {"ContentDate": None, "SeriesDate": None}, False, None),
    ],
)
def test_a_segmentation_states_its_source_time_and_maker(tmp_path, tokyo, makers, tags, by_model, hour):
    source, *segments = (Dataset() for _ in range(1 + len(makers)))
    source.SeriesInstanceUID = "1.2.7"
    for segment, maker in zip(segments, makers, strict=True):
        segment.SegmentAlgorithmType = maker
    tags = tags | {"SOPClassUID": uid.SegmentationStorage, "ReferencedSeriesSequence": [source]}
    (path,) = write(tmp_path, VOXELS[..., :1], SegmentSequence=segments, **tags)
    shutil.copy(path, tmp_path / "copy")
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-5])
    found = contents(tmp_path)
    (seg,) = found.segs
    assert (seg.study_uid, seg.source_uid, seg.by_model) == (STUDY, "1.2.7", by_model)
    assert seg.made_at == (hour and datetime(2024, 1, 2, hour, tzinfo=UTC))
    assert (found.series, [file.path.name for file, _ in found.skipped]) == ([], ["cut"])


@pytest.mark.skipif(not (SCANS / "dicom.zip").exists(), reason="needs the scanner-written samples")
def test_scanner_written_series_are_read_as_gdcm_reads_them(tmp_path):
    path = SCANS / "dicom.zip"
    listed = instances_in(path)
    found = assemble(zip(itertools.repeat(path), listed))
    shutil.unpack_archive(path, tmp_path)
    assert (len(found.series), found.skipped) == (3, [])
    for series in found.series:
        assert (series.sequence, series.incomplete, series.derived) == ("t1", None, False)
        assert_as_gdcm_reads(read_series(series), (tmp_path / series.files[0].member).parent, series)
    short = assemble((path, instance) for instance in listed if instance.member != "philips_classic/0024.dcm")
    assert [series.incomplete for series in short.series if series.incomplete] == [
        "Its tags count 24 slices, but there are 23."
    ]
