"""NRRD, with Slicer's segmentation fields."""

import itertools
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats.header import (
    LPS,
    NOTES_KEY,
    Header,
    Notes,
    Segment,
    affine_of,
    notes_in,
    notes_text,
    require_volume,
)
from vessel_tumor.imaging.geometry import Grid, Volume

TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), np.eye(4)),
    **dict.fromkeys(("left-anterior-superior", "las"), np.diag([-1.0, 1.0, 1.0, 1.0])),
}


def _spatial_axes(fields: dict[str, Any]) -> list[int]:
    if "space directions" in fields:
        return list(np.flatnonzero(np.isfinite(fields["space directions"]).all(axis=1))[:3])
    kinds = fields.get("kinds", ["domain"] * fields["dimension"])
    return [axis for axis, kind in enumerate(kinds) if kind in ("domain", "space")][:3]


def _segments(fields: dict[str, Any]) -> tuple[Segment, ...]:
    indices = itertools.takewhile(lambda index: f"Segment{index}_Name" in fields, itertools.count())
    # Before Slicer 4.11, each segment had a layer to itself and the value 1.
    return tuple(
        Segment(
            fields[f"Segment{index}_Name"],
            int(fields.get(f"Segment{index}_Layer", index)),
            int(fields.get(f"Segment{index}_LabelValue", 1)),
        )
        for index in indices
    )


def read_header(path: Path) -> Header:
    fields = nrrd.read_header(str(path))
    if "data file" in fields or "datafile" in fields:
        raise Refusal("its voxels are in another file; save it as one .nrrd")
    axes = _spatial_axes(fields)
    shape = tuple(int(fields["sizes"][axis]) for axis in axes)
    segments = _segments(fields)
    # Slicer may crop a segmentation to a single slice.
    if not segments or len(shape) < 3:
        require_volume(shape)
    if "space directions" in fields:
        directions = fields["space directions"][axes, :3].T
    else:
        directions = np.diag(fields["spacings"][axes] if "spacings" in fields else np.ones(3))
    affine = affine_of(directions, fields.get("space origin", np.zeros(3))[:3])
    grid = Grid(
        shape,
        TO_RAS.get(fields.get("space", "").lower(), LPS) @ affine,
        measured="space directions" in fields or "spacings" in fields,
    )
    channels = int(np.prod(np.delete(fields["sizes"], axes)))
    return Header(grid, channels, notes_in(fields.get(NOTES_KEY, "")), segments)


def read_voxels(path: Path) -> np.ndarray:
    voxels, fields = nrrd.read(str(path))
    voxels = np.moveaxis(voxels, _spatial_axes(fields), [0, 1, 2])
    return voxels.reshape((*voxels.shape[:3], -1), order="F")


def write(path: Path, volume: Volume, notes: Notes, *, compress: bool) -> None:
    affine = LPS @ volume.grid.affine
    fields = {
        "space": "left-posterior-superior",
        "space directions": affine[:3, :3].T,
        "kinds": ["domain"] * 3,
        "space origin": affine[:3, 3],
        "encoding": "gzip" if compress else "raw",
    }
    if notes:
        fields[NOTES_KEY] = notes_text(notes)
    if path.name.lower().endswith(".seg.nrrd"):
        for index, (name, value) in enumerate(notes["labels"].items()):
            segment = {"ID": name, "Name": name, "Layer": 0, "LabelValue": value}
            fields |= {f"Segment{index}_{key}": str(entry) for key, entry in segment.items()}
    nrrd.write(str(path), volume.voxels, fields, compression_level=1)
