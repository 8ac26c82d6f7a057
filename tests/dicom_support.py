"""Test studies and segmentations as DICOM, written without the code under test."""

import copy

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.coding import Code

from dicom_writer import write_study
from support import SEQUENCES
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.tasks import TUMOR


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


def without_references(path):
    """Leaves a SEG only its frame of reference and its frames' positions to say what it was drawn on."""
    seg = pydicom.dcmread(path)
    for holder in (seg, *seg.PerFrameFunctionalGroupsSequence):
        for keyword in ("ReferencedSeriesSequence", "SourceImageSequence", "DerivationImageSequence"):
            holder.pop(keyword, None)
    seg.save_as(path)
    return path


def as_slicer_exports(path, source, masks, algorithm_name, **how):
    """Slicer keeps a loaded segment's algorithm type and name, and nothing else of its origin."""
    seg = pydicom.dcmread(save_seg(path, source, masks, automatic=True, **how))
    for segment in seg.SegmentSequence:
        segment.SegmentAlgorithmName = algorithm_name
        del segment.SegmentationAlgorithmIdentificationSequence
    seg.save_as(path)
    return path


def save_label_map(path, source, voxels):
    """A tumour's classes as one label map, in the SOP class that the standard gives those."""
    seg = pydicom.dcmread(save_seg(path, source, {"edema": np.ones_like(voxels)}))
    images = {image.SOPInstanceUID: image.InstanceNumber - 1 for image in map(pydicom.dcmread, source.iterdir())}
    planes = []
    for frame in seg.PerFrameFunctionalGroupsSequence:
        planes.append(
            voxels.T[images[frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]]
        )
        del frame.SegmentIdentificationSequence
    segments = []
    for name, value in {"Background": 0, **TUMOR.labels}.items():
        segments.append(copy.deepcopy(seg.SegmentSequence[0]))
        segments[-1].update({"SegmentNumber": value, "SegmentLabel": name})
    seg.update({"SegmentationType": "LABELMAP", "SegmentSequence": segments, "BitsAllocated": 8, "BitsStored": 8})
    seg.HighBit = 7
    seg.PixelData = np.array(planes, np.uint8).tobytes()
    seg.SOPClassUID = seg.file_meta.MediaStorageSOPClassUID = "1.2.840.10008.5.1.4.1.1.66.7"
    seg.save_as(path)
    return path


def by_class(voxels):
    return {name: voxels == value for name, value in TUMOR.labels.items()}
