"""A mask's surface, as a binary STL file."""

import numpy as np
from nibabel.affines import apply_affine
from skimage.measure import marching_cubes

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.formats.header import LPS
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.masks import crop_to_mask

MOST_TRIANGLES = 10_000_000
TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])


def stl_of(mask: Volume) -> bytes:
    """Return a mask's surface as an STL file.

    It is closed and unsmoothed, so that no thin vessel is lost. 3D Slicer reads the coordinate system in the header.
    """
    if not mask.voxels.any():
        raise Refusal("Nothing is marked, so there is no surface.")
    part = crop_to_mask(mask)
    if 2 * sum(np.count_nonzero(np.diff(part.voxels, axis=axis)) for axis in range(3)) > MOST_TRIANGLES:
        raise TooLarge(f"The surface would have more than {MOST_TRIANGLES:,} triangles.")
    # Just under a half, voxels that share only an edge are joined, and no saddle is a tie.
    vertices, faces, *_ = marching_cubes(part.voxels, 0.499, gradient_direction="ascent")
    affine = LPS @ part.grid.affine
    # A mirrored grid would turn the surface inside out.
    outward = faces if np.linalg.det(affine) > 0 else faces[:, ::-1]
    corners = apply_affine(affine, vertices).astype(np.float32)[outward]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    triangles = np.zeros(len(faces), TRIANGLE)
    triangles["corners"] = corners
    triangles["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30)
    header = f"vessel-tumor, research use only. SPACE=LPS UNITS={'mm' if mask.grid.measured else 'voxels'}"
    return header.encode().ljust(80) + len(faces).to_bytes(4, "little") + triangles.tobytes()
