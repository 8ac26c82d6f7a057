import gzip

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

from support import AFFINE, ORIENTATIONS, SHAPE, itk_affine, itk_voxels, noise, save, tilted
from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.formats import read_channels, read_header, write_volume
from vessel_tumor.imaging.geometry import Grid, Volume, resampled, same_voxels

EXTENSIONS = [".nii", ".nii.gz", ".nrrd", ".mha"]


@pytest.mark.parametrize("source", EXTENSIONS)
@pytest.mark.parametrize("target", EXTENSIONS)
def test_itk_finds_a_written_volume_on_its_source(tmp_path, source, target):
    scan = save(tmp_path / f"scan{source}", affine=tilted(AFFINE), orientation=ORIENTATIONS[29])
    header, voxels = read_channels(scan)
    write_volume(tmp_path / f"copy{target}", Volume(voxels[..., 0], header.grid), {"labels": {"vessel": 1}})
    assert np.allclose(itk_affine(tmp_path / f"copy{target}"), itk_affine(scan), atol=1e-4)
    assert np.array_equal(itk_voxels(tmp_path / f"copy{target}"), itk_voxels(scan))
    assert read_header(tmp_path / f"copy{target}").notes == {"labels": {"vessel": 1}}


@pytest.mark.parametrize("units", ["mm", "micron", "meter", "unknown"])
@pytest.mark.parametrize(("qform_code", "sform_code"), [(0, 0), (1, 0), (0, 2), (1, 1), (1, 2), (2, 4)])
def test_nifti_transforms_that_disagree_are_read_as_itk_reads_them(tmp_path, qform_code, sform_code, units):
    image = nib.Nifti1Image(noise(), None)
    image.set_qform(AFFINE, qform_code)
    image.set_sform(tilted(AFFINE), sform_code)
    image.header.set_xyzt_units(units)
    nib.save(image, tmp_path / "scan.nii")
    grid = read_header(tmp_path / "scan.nii").grid
    assert np.allclose(grid.affine, itk_affine(tmp_path / "scan.nii"), rtol=1e-4, atol=1e-6 * grid.spacing[0])
    write_volume(tmp_path / "mask.nii", Volume(noise(), grid))
    assert np.allclose(nib.load(tmp_path / "mask.nii").affine, nib.load(tmp_path / "scan.nii").affine)


def with_pixdim(path, sform, pixdim, codes=(0, 2)):
    """A NIfTI file whose pixdim need not fit its transforms."""
    image = nib.Nifti1Image(noise(), None)
    image.set_qform(sform, codes[0])
    image.set_sform(sform, codes[1])
    content = image.to_bytes()
    path.write_bytes(content[:80] + np.array(pixdim, "<f4").tobytes() + content[92:])
    return path


@pytest.mark.parametrize("seed", range(60))
def test_pixdim_gives_the_voxel_size_as_in_itk_and_a_mask_lies_there_too(tmp_path, seed):
    random = np.random.default_rng(seed)
    sform = tilted(AFFINE, random.uniform(-180, 180, 3))
    pixdim = random.uniform(0.3, 3, 3) * random.choice([1, 1, 1, -1], 3)
    codes = random.choice([0, 1, 2]), random.choice([0, 1, 2, 4])
    scan = with_pixdim(tmp_path / "scan.nii", sform, pixdim, tuple(map(int, codes)))
    grid = read_header(scan).grid
    assert np.allclose(grid.affine, itk_affine(scan), atol=1e-3)
    for mask in (tmp_path / "mask.nii", tmp_path / "mask.nrrd"):
        write_volume(mask, Volume(noise(), grid))
        assert np.allclose(itk_affine(mask), itk_affine(scan), atol=1e-3)


def nrrd_with(path, line):
    fields = {"space": "left-posterior-superior", "space directions": np.diag([1.0, 2, 5]), "space origin": [7, 0, 0]}
    nrrd.write(str(path), noise(), fields)
    path.write_bytes(path.read_bytes().replace(b"\nencoding", b"\n" + line + b"\nencoding", 1))
    return path


@pytest.mark.parametrize(
    ("line", "millimetres"),
    [
        (b'space units: "microns" "microns" "microns"', 1e-3),
        ('space units: "µm" "µm" "µm"'.encode(), 1e-3),
        ('space units: "µm" "µm" "µm"'.encode("latin-1"), 1e-3),
        (b'units: "um" "um" "um"', 1e-3),
        (b'space units: "cm" "cm" "cm"', 10),
        (b'space units: "m" "m" "m"', 1000),
        (b'space units: "mm" "mm" "mm"', 1),
        (b'space units: "" "" ""', 1),
        (b'space units: "pixel" "pixel" "pixel"', None),
    ],
)
def test_nrrd_units(tmp_path, line, millimetres):
    scan = nrrd_with(tmp_path / "scan.nrrd", line)
    header, voxels = read_channels(scan)
    assert np.array_equal(voxels[..., 0], noise())
    assert header.grid.measured == bool(millimetres)
    assert np.allclose(header.grid.affine[:3], (millimetres or 1) * np.c_[np.diag([-1, -2, 5]), [-7, 0, 0]])
    write_volume(mask := tmp_path / "mask.nrrd", Volume(noise(), header.grid))
    assert np.allclose(read_header(mask).grid.affine, header.grid.affine)
    # ITK ignores the units, and must still find the mask on its scan.
    assert np.allclose(itk_affine(mask), np.r_[np.c_[np.diag([-1, -2, 5]), [-7, 0, 0]], [[0, 0, 0, 1]]])


def imagej_without_spacing(path):
    tifffile.imwrite(path, noise().T, imagej=True, resolution=(2, 2), metadata={"axes": "ZYX", "unit": "micron"})
    return path


def test_imagej_leaves_out_a_step_of_one(tmp_path):
    grid = read_header(imagej_without_spacing(tmp_path / "stack.tif")).grid
    assert grid.measured and np.allclose(grid.spacing, [0.0005, 0.0005, 0.001])


@pytest.mark.parametrize("kind", ["pixdim", "flipped", "nrrd", "imagej"])
def test_a_label_placed_by_another_reading_of_its_scans_header_lies_on_the_scan(tmp_path, kind):
    scan, affine = {
        "pixdim": lambda: (with_pixdim(tmp_path / "scan.nii", AFFINE, (0.5, 0.5, 0.7)), AFFINE),
        "flipped": lambda: (with_pixdim(tmp_path / "scan.nii", AFFINE, (-1, 1.2, 2)), AFFINE),
        "nrrd": lambda: (
            nrrd_with(tmp_path / "scan.nrrd", b'space units: "um" "um" "um"'),
            nib.affines.from_matvec(np.diag([-1.0, -2, 5]), [-7, 0, 0]),
        ),
        "imagej": lambda: (imagej_without_spacing(tmp_path / "scan.tif"), np.diag([-1.0, -1, 1, 1])),
    }[kind]()
    grid = read_header(scan).grid
    header, voxels = read_channels(save(tmp_path / "label.nii.gz", noise(1), affine, ORIENTATIONS[29]))
    assert not np.allclose(grid.affine, affine)
    assert same_voxels(header.grid, grid)
    assert np.array_equal(resampled(Volume(voxels[..., 0], header.grid), grid, labels=True).voxels, noise(1))
    assert not same_voxels(Grid(SHAPE, affine @ np.diag([1.3, 1, 1, 1])), grid)


def test_an_upper_case_extension_reads(tmp_path):
    assert np.array_equal(read_channels(save(tmp_path / "UP.NII.GZ"))[1][..., 0], noise())


@pytest.mark.parametrize("extension", [".nrrd", ".mha", ".nii.gz"])
@pytest.mark.parametrize("join", [sitk.Compose, sitk.JoinSeries])
def test_channels_come_last_however_they_are_stored(tmp_path, extension, join):
    images = [sitk.ReadImage(str(save(tmp_path / f"{seed}.nii", noise(seed)))) for seed in range(4)]
    sitk.WriteImage(join(images), str(tmp_path / f"all{extension}"))
    header, voxels = read_channels(tmp_path / f"all{extension}")
    assert np.allclose(header.grid.affine, AFFINE)
    assert np.array_equal(voxels, np.stack([noise(seed) for seed in range(4)], axis=-1))


@pytest.mark.parametrize("encoding", ["raw", "text", "gzip", "bzip2"])
@pytest.mark.parametrize("kind", ["u1", ">i2", "<f8"])
def test_nrrd_in_each_encoding_and_type(tmp_path, encoding, kind):
    given = np.arange(8 * 9 * 10).reshape(8, 9, 10).astype(kind)
    nrrd.write(str(tmp_path / "scan.nrrd"), given, {"encoding": encoding})
    assert np.array_equal(read_channels(tmp_path / "scan.nrrd")[1][..., 0], given)


def test_nrrd_in_ras_space(tmp_path):
    fields = {"space": "right-anterior-superior", "space directions": AFFINE[:3, :3].T, "space origin": AFFINE[:3, 3]}
    nrrd.write(str(tmp_path / "scan.nrrd"), noise(), fields)
    assert np.allclose(read_header(tmp_path / "scan.nrrd").grid.affine, AFFINE)


IMAGEJ = {"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYX", "spacing": 5, "unit": "um"}}
OME = {"ome": True, "metadata": {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 5}}


@pytest.mark.parametrize("options", [IMAGEJ, OME, {}, {"compression": "lzw"}, {"metadata": None}])
def test_tiff_stacks(tmp_path, options):
    tifffile.imwrite(tmp_path / "stack.tif", noise().T, **options)
    header, voxels = read_channels(tmp_path / "stack.tif")
    assert np.array_equal(voxels[..., 0], noise())
    assert header.grid.measured == (options in (IMAGEJ, OME))
    assert np.allclose(header.grid.spacing, [0.0005, 0.0005, 0.005] if header.grid.measured else 1)
    write_volume(tmp_path / "copy.tif", Volume(noise(), header.grid), {"labels": {"vessel": 1}})
    copy = read_header(tmp_path / "copy.tif")
    assert np.array_equal(tifffile.imread(tmp_path / "copy.tif"), noise().T)
    assert np.allclose(copy.grid.affine, header.grid.affine)
    assert copy.notes == {"labels": {"vessel": 1}}


def test_a_tiff_saved_page_by_page(tmp_path):
    for plane in noise().T:
        tifffile.imwrite(tmp_path / "stack.tif", plane, append=True)
    assert np.array_equal(read_channels(tmp_path / "stack.tif")[1][..., 0], noise())


@pytest.mark.parametrize("extension", [*EXTENSIONS, ".tif"])
@pytest.mark.parametrize("kept", [0, 0.05, 0.6])
def test_a_cut_file_is_refused_by_name(tmp_path, extension, kept):
    path = tmp_path / f"cut{extension}"
    write_volume(path, Volume(noise(), Grid(SHAPE, AFFINE)))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(Refusal, match=r"cut\.") as refusal:
        read_channels(path)
    assert str(tmp_path) not in str(refusal.value)


def test_a_changed_byte_in_a_gzip_is_noticed(tmp_path):
    content = bytearray(gzip.compress(save(tmp_path / "scan.nii", noise(0, (64, 64, 64))).read_bytes(), 0))
    content[-100] ^= 0xFF
    (tmp_path / "scan.nii.gz").write_bytes(content)
    with pytest.raises(Refusal, match="damaged"):
        read_channels(tmp_path / "scan.nii.gz")


def test_a_header_that_claims_a_huge_size_is_refused_unread(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(TooLarge):
        read_channels(tmp_path / "huge.nii")


@pytest.mark.parametrize(("detached", "joined"), [("scan.nhdr", "scan.nrrd"), ("scan.mhd", "scan.mha")])
def test_a_header_cannot_point_at_another_file(tmp_path, detached, joined):
    save(tmp_path / detached).rename(tmp_path / joined)
    with pytest.raises(Refusal, match="in another file"):
        read_channels(tmp_path / joined)


def test_nan_is_background_but_not_a_whole_scan(tmp_path):
    voxels = np.where(noise() > 100, noise(), np.nan).astype(np.float32)
    assert np.array_equal(read_channels(save(tmp_path / "some.nii", voxels))[1][..., 0], np.nan_to_num(voxels))
    with pytest.raises(Refusal, match="only NaN"):
        read_channels(save(tmp_path / "all.nii", voxels * np.nan))


def test_a_sheared_sform_gives_way_to_the_qform_as_in_itk(tmp_path):
    image = nib.Nifti1Image(noise(), None)
    image.set_qform(AFFINE, 1)
    image.set_sform(AFFINE + np.diag([0.1, 0, 0], 1), 1)
    nib.save(image, tmp_path / "scan.nii")
    assert np.allclose(read_header(tmp_path / "scan.nii").grid.affine, itk_affine(tmp_path / "scan.nii"))


def test_padding_that_other_readers_take_is_read_and_unstated_directions_are_known(tmp_path):
    voxels = np.arange(24, dtype=np.uint8).reshape((2, 3, 4), order="F")
    fields = "NDims = 3\nDimSize = 2 3 4\nElementType = MET_UCHAR\nHeaderSize = -1\nElementDataFile = LOCAL\n"
    (padded := tmp_path / "a.mha").write_bytes(fields.encode() + bytes(9) + voxels.tobytes("F"))
    nrrd.write(str(ended := tmp_path / "a.nrrd"), voxels, {"spacings": [1, 1, 1]})
    ended.write_bytes(ended.read_bytes() + b"\n")
    for path in (padded, ended):
        assert np.array_equal(read_channels(path)[1][..., 0], voxels)
        assert not read_header(path).grid.oriented
        assert read_header(save(path.with_stem("placed"))).grid.oriented
