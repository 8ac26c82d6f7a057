"""Test studies and segmentations as DICOM, written without the code under test."""

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.coding import Code

from dicom_writer import write_study
from support import SEQUENCES
from vessel_tumor.tasks import TUMOR
from vessel_tumor.workflows.demo import tumor_phantom


def save_dicom_tumor(folder, seed, sequences=SEQUENCES, *, shape=(40, 44, 40), **tags):
    """Gives the study's UID, its series' UIDs by sequence, and the label."""
    volumes, label = tumor_phantom(seed, shape)
    scans = {name: (volumes[name].voxels, volumes[name].grid.affine) for name in sequences}
    return *write_study(folder, scans, **tags), label


def save_seg(path, source, masks, *, automatic=False, date="20240301", codes=None):
    """As another tool would. `masks` are (x, y, z) by name, on the voxels that the folder `source` was written from."""
    images = sorted(map(pydicom.dcmread, source.iterdir()), key=lambda image: image.InstanceNumber)
    tissue = Code("85756007", "SCT", "Tissue")
    algorithm = hd.AlgorithmIdentificationSequence("other", Code("123110", "DCM", "Artificial Intelligence"), "1")
    kind = "AUTOMATIC" if automatic else "SEMIAUTOMATIC"
    segments = [
        hd.seg.SegmentDescription(number, name, tissue, Code(*(codes or {}).get(name, tissue[:3])), kind, algorithm)
        for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack([mask.T for mask in masks.values()], -1).astype(np.uint8)
    seg = hd.seg.Segmentation(images, pixels, "BINARY", segments, hd.UID(), 99, hd.UID(), 1, "Other", "Tool", "1", "1")
    seg.ContentDate = date
    seg.save_as(path)
    return path


def by_class(voxels):
    return {name: voxels == value for name, value in TUMOR.labels.items()}
