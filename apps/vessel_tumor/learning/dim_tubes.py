"""Dim tubes that a vessel label leaves out. People stop tracing where a vessel fades, so these are no background."""

import numpy as np
from scipy import ndimage

from vessel_tumor.imaging.scan import subsample

# A tube is narrower than this, and stands out by this much of the `inflow` scale, on which brain is about 2.
WIDEST_MM = 3.0
LEAST_CONTRAST = 0.3
SHORTEST_MM = 4.0
TISSUE_LEVEL = 1.0
# Scalp and skull lie within this of the skin, and the face further than this from any labelled vessel.
SCALP_MM, FURTHEST_MM = 13.0, 22.0
# The voxel size at which those distances are measured.
ROUGH_MM = 1.5


def omitted_tubes(image: np.ndarray, labelled: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return where unlabelled tubes lie that are dimmer than most of the label.

    A brighter one was left out on purpose.
    """
    smooth = ndimage.gaussian_filter(image.astype(np.float32), 0.3 / spacing, truncate=2)
    tissue = subsample(smooth)[subsample(smooth) > TISSUE_LEVEL]
    if not labelled.any() or not tissue.size:
        return np.zeros_like(labelled)
    floor = ndimage.grey_opening(smooth, 2 * np.rint(WIDEST_MM / 2 / spacing).astype(int) + 1)
    # A ridge between two sulci stands out too, but is no brighter than brain.
    bright = smooth > np.maximum(floor, np.percentile(tissue, 60)) + LEAST_CONTRAST
    pieces, _ = ndimage.label(bright & _among_the_vessels(smooth, labelled, spacing), np.ones((3, 3, 3)))
    lengths = [np.linalg.norm(spacing * pieces[box].shape) for box in ndimage.find_objects(pieces)]
    # The voxels beside the label stay known: they say where a vessel's wall is.
    clear = ~ndimage.maximum_filter(labelled, 3)
    tubes = (np.array([0, *lengths]) >= SHORTEST_MM)[pieces] & clear & (smooth < np.median(smooth[labelled]))
    return ndimage.maximum_filter(tubes, 3) & clear


def _among_the_vessels(image: np.ndarray, labelled: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return roughly the inside of the skull. Streaks of fat elsewhere look like tubes, and must stay background."""
    steps = np.maximum(1, np.rint(ROUGH_MM / spacing)).astype(int)
    tissue = image[tuple(slice(None, None, step) for step in steps)] > TISSUE_LEVEL / 2
    # Whatever has tissue on all four sides in its slice is head, bone and sinuses included.
    head, unlabelled = np.ones((2, *tissue.shape), bool)
    for axis in (1, 2):
        head &= np.maximum.accumulate(tissue, axis) & np.flip(np.maximum.accumulate(np.flip(tissue, axis), axis), axis)
    unlabelled[tuple((np.argwhere(labelled) // steps).T)] = False
    among = ndimage.distance_transform_edt(unlabelled, spacing * steps) < FURTHEST_MM
    if not head.all():
        among &= ndimage.distance_transform_edt(head, spacing * steps) > SCALP_MM
    return among[np.ix_(*(np.arange(size) // step for size, step in zip(image.shape, steps, strict=True)))]
