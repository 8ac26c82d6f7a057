"""Test files, written with the field's libraries and not with the code under test."""

import itertools
import time

import nibabel as nib
import nrrd
import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from vessel_tumor.admin.demo import tumor_phantom, vessel_phantom
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import Example

SHAPE = (12, 10, 8)
AFFINE = np.array([[-1.0, 0, 0, 20], [0, 1.2, 0, -7], [0, 0, 2.0, 3], [0, 0, 0, 1]])
SEQUENCES = ("t1", "t1c", "t2", "flair")
ORIENTATIONS = [
    np.array([order, signs]).T
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def noise(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).integers(50, 200, shape).astype(np.int16)


def classes(seed=0):
    """A tumour label with all three classes, numbered 1 to 3."""
    return np.random.default_rng(seed).choice(4, SHAPE, p=[0.7, 0.1, 0.1, 0.1]).astype(np.uint8)


def save(path, voxels=None, affine=AFFINE, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(noise() if voxels is None else voxels, affine)
    if orientation is not None:
        image = image.as_reoriented(orientation)
    plain = path.with_name(".plain.nii.gz" if path.name.lower().endswith(".gz") else ".plain.nii")
    nib.save(image, plain)
    if ".nii" in path.name.lower():
        plain.rename(path)
    else:
        sitk.WriteImage(sitk.ReadImage(str(plain)), str(path))
        plain.unlink()
    return path


def save_patient(folder, prefix="p1_", names=SEQUENCES, seed=0):
    for index, name in enumerate(names):
        save(folder / f"{prefix}{name}.nii.gz", noise(10 * seed + index))


def save_tumor(folder, name, seed, *, labelled=True, shape=(40, 44, 40)):
    sequences, label = tumor_phantom(seed, shape)
    for sequence, volume in (sequences | ({"seg": label} if labelled else {})).items():
        save(folder / f"{name}_{sequence}.nii.gz", volume.voxels, volume.grid.affine)
    return label


def save_vessels(folder, name, seed, *, labelled=True, shape=(48, 48, 48)):
    scan, label = vessel_phantom(seed, shape)
    save(folder / f"{name}.nii.gz", scan.voxels, scan.grid.affine)
    if labelled:
        save(folder / f"{name}_seg.nii.gz", label.voxels, scan.grid.affine)
    return label


def save_segmentation(path, segments, corner=(0, 0, 0), affine=AFFINE):
    """As Slicer saves overlapping segments: a layer each, on a grid that starts at `corner`."""
    lps = np.diag([-1, -1, 1, 1]) @ affine
    fields = {
        "space": "left-posterior-superior",
        "kinds": ["list", "domain", "domain", "domain"],
        "space directions": np.vstack([np.full(3, np.nan), lps[:3, :3].T]),
        "space origin": (lps @ [*corner, 1])[:3],
    }
    for index, name in enumerate(segments):
        fields |= {f"Segment{index}_Name": name, f"Segment{index}_Layer": str(index), f"Segment{index}_LabelValue": "1"}
    nrrd.write(str(path), np.stack(list(segments.values())).astype(np.uint8), fields)
    return path


def tilted(affine, degrees=(12, -9, 17)):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return turn @ affine


def itk_affine(path):
    """The voxel-to-RAS matrix as Slicer's reader sees it."""
    image = sitk.ReadImage(str(path))
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return np.diag([-1, -1, 1, 1]) @ affine


def itk_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path))).T


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


def example_of(task, seed, shape=(48, 48, 40)):
    if task is TUMOR:
        sequences, label = tumor_phantom(seed, shape)
        return Example(Scan.of({name: sequences[name] for name in task.sequences}), label)
    scan, label = vessel_phantom(seed, shape)
    return Example(Scan.of({"tof": scan}), label)


def bank_of(folder, task, recipe, example, hidden=None):
    bank = PatchBank(folder, recipe, seed=0)
    bank.add(prepare(example.scan, recipe.preparation), example.regions(task), hidden)
    return bank
