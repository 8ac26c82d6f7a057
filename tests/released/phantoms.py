"""The scans of the frozen workspaces. Stored labels carry their digests, so this file must never change."""

import os

import nibabel as nib
import numpy as np

SHAPE = (40, 44, 40)
# Healthy tissue, necrosis, edema and enhancing tumour.
CONTRASTS = {
    "t1": (100, 60, 85, 90),
    "t1c": (100, 60, 90, 190),
    "t2": (100, 190, 160, 140),
    "flair": (100, 115, 170, 130),
}
GLIOMAS = ("g1", "g2", "g3", "g4", "g5")
ANGIOGRAMS = ("a1_tof", "a2_tof")
# Release 0.5.0 made three cases of these, and the FLAIR was labelled.
CONVERTED = {"flair": "Ax_T2_FLAIR_6", "t2": "Ax_T2_PROPELLER_5", "t1c": "Ax_T1_FSE_+C_9"}


def affine(millimetres):
    return np.diag([millimetres] * 3 + [1.0])


def squared_distance(centre, axes=(0, 1, 2)):
    return sum((np.indices(SHAPE)[axis] - centre[axis]) ** 2 for axis in axes)


def glioma_label(seed):
    distance = squared_distance(np.random.RandomState(seed).randint(16, 25, 3))
    return np.select([distance < 12, distance < 35, distance < 80], [1, 3, 2]).astype(np.uint8)


def vessel_label(seed):
    random = np.random.RandomState(seed)
    tubes = [squared_distance(random.randint(10, 30, 3), axes) < 4 for axes in ((0, 1), (0, 2), (1, 2))]
    return (np.any(tubes, axis=0) & head()).astype(np.uint8)


def head():
    return squared_distance((20, 22, 20)) < 19**2


def scanned(signal, seed):
    return ((signal + np.random.RandomState(seed).randint(-8, 9, SHAPE)) * head()).astype(np.int16)


def write(path, voxels, millimetres):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine(millimetres)), path)
    # Drafts are kept by the size and time of their scans' files.
    os.utime(path, (1_700_000_000, 1_700_000_000))
    return path


def write_scans(studies):
    for seed, name in enumerate((*GLIOMAS, "converted")):
        for index, (sequence, levels) in enumerate(CONTRASTS.items()):
            stem = f"{name}_{sequence}" if name in GLIOMAS else CONVERTED.get(sequence)
            if stem:
                write(
                    studies / name / f"{stem}.nii", scanned(np.array(levels)[glioma_label(seed)], 4 * seed + index), 1.5
                )
    for seed, name in enumerate(ANGIOGRAMS):
        write(studies / f"{name}.nii", scanned(100 + 200 * vessel_label(seed).astype(int), seed), 0.6)
