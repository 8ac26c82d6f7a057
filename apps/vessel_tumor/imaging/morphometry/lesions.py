"""A mask's separate lesions, and their diameters."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, spatial

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.masks import crop_to_mask

SAMPLES_PER_PIXEL = 4
# A ball of about 4 mm. Less is a speck.
SMALLEST_LESION_ML = 0.03


@dataclass(frozen=True)
class Lesion:
    ml: float
    longest_mm: float
    # Within one of the scan's own planes, those that lie nearest to axial.
    axial_mm: float
    perpendicular_mm: float


def largest_lesions(mask: Volume, most: int) -> tuple[int, list[Lesion]]:
    """Count a mask's lesions, and measure the largest by volume.

    Voxels that touch, if only by a corner, are one lesion.
    A speck counts only if there is nothing larger.
    """
    if not mask.voxels.any():
        return 0, []
    part = crop_to_mask(mask.canonical())
    pieces = ndimage.label(part.voxels, np.ones((3, 3, 3)))[0]
    sizes = np.bincount(pieces.ravel())[1:]
    boxes = ndimage.find_objects(pieces)
    axes = part.grid.affine[:3, :3]
    count = max(1, int(np.count_nonzero(sizes * part.grid.voxel_ml >= SMALLEST_LESION_ML)))
    lesions = []
    for index in np.argsort(-sizes, kind="stable")[: min(most, count)]:
        lesion = pieces[boxes[index]] == index + 1
        longest = float(np.linalg.norm(_longest_span(lesion, axes)))
        lesions.append(Lesion(float(sizes[index] * part.grid.voxel_ml), longest, *_axial_diameters(lesion, axes)))
    return count, lesions


def _longest_span(mask: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return the longest diameter, as a vector in 2D or 3D.

    It runs between the middles of two outer faces of voxels: corners would overstate every round shape.
    """
    centres = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    half = np.eye(mask.ndim) / 2
    faces = (centres[:, None] + [*half, *-half]).reshape(-1, mask.ndim)
    hull = faces[spatial.ConvexHull(faces).vertices] @ axes.T
    distances = spatial.distance.cdist(hull, hull)
    first, second = np.unravel_index(distances.argmax(), distances.shape)
    return hull[second] - hull[first]


def _axial_diameters(lesion: np.ndarray, axes: np.ndarray) -> tuple[float, float]:
    """Return the longest diameter in any axial slice, and the longest at a right angle to it."""
    # The same pixels, in a plane's own two coordinates.
    in_plane = np.linalg.qr(axes[:, :2])[1]
    best, best_piece = np.zeros(2), lesion[..., 0]
    for plane in np.moveaxis(lesion, 2, 0):
        # Two arms of a lesion are not measured across the tissue between them.
        pieces = ndimage.label(plane, np.ones((3, 3)))[0]
        for number, box in enumerate(ndimage.find_objects(pieces), 1):
            if np.linalg.norm(np.abs(in_plane) @ pieces[box].shape) > np.linalg.norm(best):
                piece = pieces[box] == number
                span = _longest_span(piece, in_plane)
                if np.linalg.norm(span) > np.linalg.norm(best):
                    best, best_piece = span, piece
    longest = float(np.linalg.norm(best))
    return longest, min(longest, _widest_across(best_piece, in_plane, best / longest))


def _widest_across(piece: np.ndarray, axes: np.ndarray, along: np.ndarray) -> float:
    """Measure the longest line at a right angle to `along` that begins and ends in the piece."""
    turned = np.array([along, [-along[1], along[0]]]) @ axes
    sizes = np.linalg.norm(axes, axis=0)
    step = sizes.min() / SAMPLES_PER_PIXEL
    centres = np.argwhere(piece) @ turned.T
    low, high = centres.min(0) - sizes.max(), centres.max(0) + sizes.max()
    shape = tuple(np.ceil((high - low) / step).astype(int))
    back = np.linalg.inv(turned)
    levels = ndimage.affine_transform(
        piece.astype(float), back * step, back @ low, shape, order=1, mode="grid-constant"
    )
    lines = levels[(levels >= 0.5).any(axis=1)] >= 0.5
    return float((shape[1] - lines.argmax(axis=1) - lines[:, ::-1].argmax(axis=1)).max() * step)
