"""Slices and projections with a mask laid over them, as a radiologist expects them: the patient's right on the left."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.scan import subsample
from vessel_tumor.recipes import MICROSCOPY_MM
from vessel_tumor.tasks import Task

# Of the colour, on a label's rim and inside it.
RIM_SHARE, FILL_SHARE = 0.85, 0.25


@dataclass(frozen=True)
class Plane:
    # The canonical axis that it cuts.
    axis: int
    # The directions at the picture's left, right, top and bottom.
    marks: str

    def orient(self, section: np.ndarray) -> np.ndarray:
        """Turn a section's two canonical axes into a picture's rows and columns."""
        return section.T[::-1, ::-1]

    def extent(self, grid: Grid) -> tuple[float, float]:
        """Return the picture's true width and height."""
        width, height = np.delete(grid.shape * grid.spacing, self.axis).tolist()
        return width, height


PLANES: Mapping[str, Plane] = {"axial": Plane(2, "RLAP"), "coronal": Plane(1, "RLSI"), "sagittal": Plane(0, "APSI")}


def states_directions(grid: Grid) -> bool:
    """Return whether a grid, as its file gives it, says where the patient's left, front and top are."""
    header = grid.nifti_header
    has_transform = header is None or bool(header["qform_code"] or header["sform_code"])
    is_oriented = grid.located and grid.oriented and has_transform
    return is_oriented and grid.measured and bool(grid.spacing.min() > MICROSCOPY_MM)


def grey_levels(voxels: np.ndarray) -> np.ndarray:
    """Window a scan to 8 bits, from the air to all but the brightest thousandth of what is not air."""
    sample = subsample(voxels).astype(np.float32)
    black = float(np.percentile(sample, 0.5))
    white = float(np.percentile(sample[sample > black], 99.9)) if (sample > black).any() else black + 1
    levels = np.empty(voxels.shape, np.uint8, order="F")
    for index in range(voxels.shape[2]):
        levels[..., index] = ((voxels[..., index].astype(np.float32) - black) * (255 / (white - black))).clip(0, 255)
    return levels


def first_slices(mask: np.ndarray) -> list[int]:
    """Return the slice to show first along each axis.

    They meet in the marked voxel that is most central in the fullest axial slice, or else in the scan's middle.
    """
    areas = np.count_nonzero(mask, axis=(0, 1))
    if not areas.any():
        return [size // 2 for size in mask.shape]
    fullest = int(areas.argmax())
    marked = np.argwhere(mask[..., fullest])
    central = marked[np.linalg.norm(marked - marked.mean(axis=0), axis=1).argmin()]
    return [*central.tolist(), fullest]


def colour_table(task: Task) -> np.ndarray:
    """Return a row of RGB for each voxel value."""
    return np.array([(0, 0, 0), *(tuple(bytes.fromhex(task.colours[name][1:])) for name in task.names)], np.uint8)


def slice_picture(
    levels: np.ndarray, mask: np.ndarray | None, colours: np.ndarray, plane: Plane, index: int
) -> np.ndarray:
    """Draw a slice and its mask as rows of RGB, a pixel for each voxel. Both volumes have canonical axes."""
    cut = (*[slice(None)] * plane.axis, index)
    grey = plane.orient(levels[cut])
    labels = np.zeros_like(grey) if mask is None else plane.orient(mask[cut])
    near = np.pad(labels, 1)
    sides = near[:-2, 1:-1], near[2:, 1:-1], near[1:-1, :-2], near[1:-1, 2:]
    on_rim = (labels != sides).any(axis=0)
    share = (np.where(on_rim, RIM_SHARE, FILL_SHARE) * (labels > 0))[..., None]
    return (grey[..., None] * (1 - share) + colours[labels] * share).astype(np.uint8)


def projection_picture(levels: np.ndarray, mask: np.ndarray | None, colours: np.ndarray, plane: Plane) -> np.ndarray:
    """Draw a maximum intensity projection.

    With a mask, the brightest marked voxel on each ray is in colour, over the dimmed scan.
    """
    picture = np.repeat(plane.orient(levels.max(plane.axis))[..., None], 3, axis=2)
    if mask is None:
        return picture
    labels, marked = (plane.orient(voxels.max(plane.axis)) for voxels in (mask, levels * (mask > 0)))
    coloured = colours[labels] * (0.4 + 0.6 / 255 * marked[..., None])
    return np.where(labels[..., None] > 0, coloured, 0.6 * picture).astype(np.uint8)
