"""`vessel_tumor.segment`, as another program calls it."""

import json
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

import vessel_tumor
from harness import voxels_of
from support import ORIENTATIONS, SEQUENCES, noise, save, save_tumor, save_vessels, tilted
from vessel_tumor.admin.demo import tumor_phantom


def test_importing_the_package_loads_no_library():
    code = "import sys, vessel_tumor; sys.exit(bool({'torch', 'numpy'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_paths_and_images_give_the_commands_mask_on_their_own_grid(run, studies, tmp_path):
    paths = {
        name: save(studies / f"p1_{name}.nii.gz", volume.voxels, tilted(volume.grid.affine), ORIENTATIONS[13])
        for name, volume in tumor_phantom(1, (40, 44, 40))[0].items()
    }
    line = json.loads(run("segment", studies, "--model", "tumor", "--output", tmp_path / "mask.nii.gz"))
    expected = voxels_of(line["output"])
    result = vessel_tumor.segment(str(studies))
    assert expected.any() and np.array_equal(result.mask.dataobj, expected)
    assert (result.volumes_ml, result.notices) == (line["volumes_ml"], line["notices"])
    regions = {"whole_tumor": [1, 2, 3], "tumor_core": [1, 3], "enhancing_tumor": [3]}
    assert list(result.probabilities) == list(regions)
    for name, image in result.probabilities.items():
        assert np.array_equal(image.get_fdata() > 0.5, np.isin(expected, regions[name]))
        assert np.allclose(image.affine, nib.load(paths["t1"]).affine)
    assert result.probabilities["whole_tumor"].get_fdata()[expected > 0].mean() > 0.8

    mixed = vessel_tumor.segment({name.upper(): nib.load(path) for name, path in paths.items()} | {"T1": paths["t1"]})
    assert np.array_equal(mixed.mask.dataobj, expected)
    assert [path.name for path in mixed.save(tmp_path / "out/a.seg.nrrd", ["report"])] == ["a.seg.nrrd", "a.pdf"]
    with pytest.raises(vessel_tumor.Refusal, match="stays"):
        mixed.save(paths["t1"])

    images = {name: sitk.ReadImage(path) for name, path in paths.items()}
    mask = vessel_tumor.segment(images).mask
    assert np.array_equal(sitk.GetArrayFromImage(mask).T, expected)
    # ITK raises if two images lie on different grids.
    sitk.Mask(images["t1"], mask)

    for unedited in (result.mask, mask):
        with pytest.raises(vessel_tumor.Refusal, match="a model's mask"):
            vessel_tumor.measure(studies, label=unedited)
    mask[0, 0, 0] = 2
    assert vessel_tumor.measure(studies, label=mask).volumes_ml["edema"] > result.volumes_ml["edema"]


def test_one_image_is_enough_for_a_model_of_one_sequence(studies):
    label = save_vessels(studies, "angio1", 1, labelled=False)
    image = nib.load(studies / "angio1.nii.gz")
    result = vessel_tumor.segment(image, model="vessel")
    assert result.labels == {"vessel": 1}
    assert result.mask.get_fdata()[label.voxels > 0].mean() > 0.5
    assert image.get_filename() == str(studies / "angio1.nii.gz")


IMAGE = nib.Nifti1Image(noise(), np.eye(4))


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        (IMAGE, vessel_tumor.Refusal, "which sequence"),
        ({"dwi": IMAGE}, vessel_tumor.Refusal, "no sequence 'dwi'"),
        ({"t1c": IMAGE, "T1ce": IMAGE}, vessel_tumor.Refusal, "t1c twice"),
        ({}, vessel_tumor.Refusal, "no usable scan"),
        ("https://pacs.example.org/dicom-web", vessel_tumor.Refusal, "not an archive's address"),
        ("nowhere", vessel_tumor.Refusal, "does not exist"),
        (dict.fromkeys(SEQUENCES, noise()), TypeError, "geometry"),
    ],
)
def test_an_unusable_source_is_refused_with_the_reason(source, error, words):
    with pytest.raises(error, match=words):
        vessel_tumor.segment(source)


def test_a_folder_of_several_cases_is_refused(studies):
    for number in (1, 2):
        save_tumor(studies, f"p{number}", number)
    with pytest.raises(vessel_tumor.Refusal, match="holds 2 tumor cases"):
        vessel_tumor.segment(studies)
