"""What the web page's viewer draws: volumes for its slices, projections, and surfaces for its 3D view."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from scipy import ndimage
from skimage.measure import marching_cubes

from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.masks import crop_to_mask
from vessel_tumor.imaging.morphometry.surface import MOST_TRIANGLES
from vessel_tumor.imaging.names import UNKNOWN, titles
from vessel_tumor.imaging.pictures import PLANES, colour_table, first_slices, projection_picture, states_directions
from vessel_tumor.reporting.findings import Findings

# The folder of the viewer's files, within a result's.
LAYERS = "layers"
SHELL_OPACITY, HEAD_OPACITY, HEAD_COLOUR = 0.35, 0.2, "#dcdcdc"
# The head's outline is traced on about this many voxels a side, from this grey level up.
HEAD_VOXELS, HEAD_LEVEL = 60, 25
# MZ3's signature, and its flags for a file of faces and vertices.
MZ3, FACES_AND_VERTICES = 23117, 3


def write_layers(folder: Path, findings: Findings) -> dict[str, Any]:
    """Write the viewer's files into a new folder, and return what the page must know of them."""
    folder.mkdir()
    mask, colours = findings.mask, colour_table(findings.task)
    is_tree = findings.task.measures == "centrelines"
    upright = _upright(mask.grid)
    write_volume(folder / "mask.nii.gz", Volume(mask.voxels, upright))
    surfaces = [*_class_surfaces(folder, findings)]
    for sequence in findings.aligned.volumes:
        levels = findings.levels(sequence)
        write_volume(folder / f"scan-{sequence}.nii.gz", Volume(levels, upright))
        for name, plane in PLANES.items() if is_tree else ():
            for kind, marked in (("plain", None), ("marked", mask.voxels)):
                picture = Image.fromarray(projection_picture(levels, marked, colours, plane))
                picture.save(folder / f"{kind}-{name}-{sequence}.png", compress_level=1)
        if sequence == findings.view.sequence and not is_tree:
            surfaces += write_surface(folder / "head.mz3", _head(Volume(levels, mask.grid)), HEAD_COLOUR, HEAD_OPACITY)
    first, is_oriented = first_slices(mask.voxels), states_directions(findings.view.grid)
    planes = {
        name: {
            "axis": plane.axis,
            "slices": mask.grid.shape[plane.axis],
            "first_shown": first[plane.axis],
            "extent": plane.extent(mask.grid),
            "marks": plane.marks if is_oriented else "",
        }
        for name, plane in PLANES.items()
    }
    return {
        "shown": {name: "scan" if name == UNKNOWN else titles([name]) for name in findings.aligned.volumes},
        "colours": colours.tolist(),
        "planes": planes,
        "projections": is_tree,
        "surfaces": surfaces,
    }


def write_surface(path: Path, mask: Volume, colour: str, opacity: float = 1.0) -> Iterator[dict[str, Any]]:
    """Write the surface where voxels pass one half, in RAS and as MZ3. Yield how to draw it, unless there is none."""
    if mask.voxels.max() <= 0.5:
        return
    part = crop_to_mask(mask)
    sides = sum(np.count_nonzero(np.diff(part.voxels > 0.5, axis=axis)) for axis in range(3))
    # A shell lies a little further out, or it would flicker where it touches what it holds.
    level = 0.499 if opacity == 1 else 0.4
    if 2 * sides > MOST_TRIANGLES:
        return
    vertices, faces, *_ = marching_cubes(part.voxels, level, gradient_direction="ascent")
    outward = faces if np.linalg.det(part.grid.affine) > 0 else faces[:, ::-1]
    header = struct.pack("<HHIII", MZ3, FACES_AND_VERTICES, len(faces), len(vertices), 0)
    points = apply_affine(part.grid.affine, vertices)
    path.write_bytes(header + outward.astype("<i4").tobytes() + points.astype("<f4").tobytes())
    yield {"file": path.name, "colour": [*bytes.fromhex(colour[1:])], "opacity": opacity}


def _class_surfaces(folder: Path, findings: Findings) -> Iterator[dict[str, Any]]:
    """Write each class's surface. One that lies round others, as edema does, is a shell that they show through."""
    task = findings.task
    for name, value in findings.result.label.notes["labels"].items():
        holders = [region for region, classes in task.regions.items() if name in classes]
        is_shell = len(holders) == 1 and len(task.regions[holders[0]]) > 1
        mask = findings.region(holders[0] if is_shell else name)
        yield from write_surface(
            folder / f"class-{value}.mz3", mask, task.colours[name], SHELL_OPACITY if is_shell else 1
        )


def _upright(grid: Grid) -> Grid:
    """Return a canonical grid without its tilt and centred on the origin, about which the viewer zooms."""
    return Grid(grid.shape, from_matvec(np.diag(grid.spacing), -grid.spacing * (np.array(grid.shape) - 1) / 2))


def _head(levels: Volume) -> Volume:
    """Return the tissue, coarse and smooth, to show where in the head a lesion lies."""
    steps = np.ceil(np.array(levels.grid.shape) / HEAD_VOXELS).astype(int)
    tissue = levels.voxels[tuple(slice(None, None, step) for step in steps)] > HEAD_LEVEL
    smooth = ndimage.gaussian_filter(ndimage.binary_fill_holes(tissue).astype(np.float32), 1, mode="constant")
    return Volume(smooth, Grid(smooth.shape, levels.grid.affine @ from_matvec(np.diag(steps))))
