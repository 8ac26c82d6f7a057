"""The public patients: BraTS gliomas, raw low-grade gliomas, glioblastomas after surgery, and controls."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np

from harness import SCANS
from loop import Patient, add_scans, glioma

SPLITS = json.loads((SCANS / "splits.json").read_bytes())
# The part of the pools on which settings are compared.
VALIDATION = (*SPLITS["glioma"]["pool"][4::3][:5], *SPLITS["lowgrade"]["pool"][2::4], "sub-ms04_ses-1")


def gliomas(data: Path, split: str) -> list[Patient]:
    return [glioma(data, split, name) for name in SPLITS["glioma"][split]]


def low_grade(data: Path, split: str) -> list[Patient]:
    folders = (data / "lowgrade" / split / name for name in SPLITS["lowgrade"][split])
    return [Patient(one.name, sorted(one.glob("*_[ft]*.nii.gz")), one / f"{one.name}_seg.nii.gz") for one in folders]


def after_surgery(data: Path, split: str) -> list[Patient]:
    """One for each visit: a contrast T1 with the skull on, and a label of its enhancing tumour."""
    return [
        Patient(label.name.removesuffix("_seg.nii.gz"), [*label.parent.glob("*T1w.nii.gz")], label)
        for name in SPLITS["followup"][split]
        for label in sorted((data / "followup" / name).glob("*/anat/*_seg.nii.gz"))
    ]


def controls(data: Path, split: str) -> list[Patient]:
    """One for each visit. Its empty label is written beside the data."""
    patients = []
    for visit in sorted(one for name in SPLITS["controls"][split] for one in (data / "controls" / name).iterdir()):
        name, scans = f"{visit.parent.name}_{visit.name}", sorted(visit.glob("anat/*.nii.gz"))
        flair, label = nib.load(visit / "anat" / f"{name}_FLAIR.nii.gz"), data / f"{name}_empty.nii.gz"
        nib.save(nib.Nifti1Image(np.zeros(flair.shape, np.uint8), flair.affine), label)
        patients.append(Patient(name, scans, label))
    return patients


def link(studies: Path, patients: list[Patient]) -> Path:
    """Fill a studies folder with these patients and their labels."""
    for patient in patients:
        # The low-grade labels' one value is named by the file beside their folders.
        names = patient.label.parents[1] / "dataset.json"
        folder = studies / ("outlines" if names.exists() else "")
        folder.mkdir(parents=True, exist_ok=True)
        add_scans(folder, [patient])
        (folder / f"{patient.id}_seg.nii.gz").symlink_to(patient.label)
        if names.exists():
            shutil.copy(names, folder)
    return studies
