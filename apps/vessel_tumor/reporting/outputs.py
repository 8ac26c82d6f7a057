"""The files that one result can be had as."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import read_channels, read_header, split_name, write_volume
from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.labels import Label
from vessel_tumor.imaging.morphometry.surface import stl_of
from vessel_tumor.imaging.names import title_of
from vessel_tumor.reporting.findings import Findings
from vessel_tumor.reporting.probabilities import recipe_of, write_probabilities
from vessel_tumor.reporting.vessel_tree import write_branch_table, write_centrelines
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION, is_own_draft, write_label_as_seg
from vessel_tumor.tasks import Task


@dataclass(frozen=True)
class Output:
    format: str
    title: str
    # Follows the case's id in the file's name.
    ending: str
    # A refusal says why this result has no such file.
    write: Callable[[Path, Findings], None]


def _write_probabilities(path: Path, findings: Findings) -> None:
    write_probabilities(path, findings.result, recipe_of(findings))


# It is large, and so written only when asked for.
PROBABILITIES = Output("probabilities", "Probabilities (NIfTI)", "_probabilities.nii.gz", _write_probabilities)


def outputs_of(task: Task) -> list[Output]:
    """List the files that a result of this task can be written as, but for `PROBABILITIES`."""
    tree = [
        Output("centrelines", "Centre lines (.vtp)", "_centrelines.vtp", write_centrelines),
        Output("centrelines", "Branches (CSV)", "_branches.csv", write_branch_table),
    ]
    return [
        Output("report", "Report (PDF)", ".pdf", _write_report),
        Output("nifti", "NIfTI", ".nii.gz", write_mask),
        Output("nrrd", "Slicer (.seg.nrrd)", ".seg.nrrd", write_mask),
        Output("dicom", "DICOM SEG", SEG_EXTENSION, write_mask),
        *(
            Output("mesh", f"{title_of(region)} surface (STL)", f"_{region}.stl", partial(_write_mesh, region))
            for region in task.regions
        ),
        *(tree if task.measures == "centrelines" else ()),
    ]


def is_seg(path: Path) -> bool:
    return path.suffix.lower() == SEG_EXTENSION


def is_mask(path: Path) -> bool:
    """Return whether a path is named like a volume or a DICOM SEG."""
    return is_seg(path) or bool(split_name(path.name)[1])


def write_mask(path: Path, findings: Findings) -> None:
    """Write the mask in the format that its name says, marked as a model's or a person's."""
    label = findings.result.label
    if is_seg(path):
        write_label_as_seg(path, findings.view, label)
    else:
        write_volume(path, label.volume, mask_notes(label))


def mask_notes(label: Label) -> Notes:
    """Return what a mask's header says: its classes, its scan, its maker, and a digest that shows any later edit."""
    return label.notes | {"mask": _digest(label.volume.voxels)}


def is_unedited_prediction(path: Path) -> bool:
    """Return whether a file is a mask as `write_mask` left it, or is empty, and so may be replaced."""
    try:
        if is_seg(path):
            return is_own_draft(path)
        header, voxels = read_channels(path)
        return header.notes.get("mask") == _digest(voxels)
    except Refusal:
        return not path.stat().st_size


def is_copy_of_label(path: Path) -> bool:
    """Return whether `write_mask` wrote this volume from a person's label."""
    try:
        notes = read_header(path).notes
    except Refusal:
        return False
    return "mask" in notes and not notes.get("model_version")


def _digest(voxels: np.ndarray) -> str:
    return hashlib.sha256(voxels.astype(np.uint8).tobytes("F")).hexdigest()


def _write_mesh(region: str, path: Path, findings: Findings) -> None:
    if region not in findings.summary["volumes_ml"]:
        raise Refusal("It was not assessed.")
    path.write_bytes(stl_of(findings.region(region)))


def _write_report(path: Path, findings: Findings) -> None:
    from vessel_tumor.reporting.pdf import write_report

    write_report(path, findings)
