"""Voxel grids in world space (RAS, millimetres), and moving voxels between them."""

import hashlib
import itertools
from dataclasses import dataclass

import nibabel as nib
import numpy as np
from nibabel import orientations
from scipy import ndimage

from vessel_tumor.errors import Refusal

# Headers rounded to three decimals drift this far, in voxels, across a 512-voxel scan.
ROUNDING_VOXELS = 0.35
CROP_VOXELS = 0.02
FINEST_MM, COARSEST_MM = 1e-6, 1e4
# Further from the world's origin, the 32-bit numbers of a NIfTI mask no longer tell one voxel from the next.
FURTHEST_VOXELS = 4e6
# A voxel's volume, as a share of what it would be with right angles.
FLATTEST = 0.1


@dataclass(frozen=True, eq=False)
class Grid:
    """A volume's shape, and the affine from its voxel indices to the world."""

    shape: tuple[int, ...]
    affine: np.ndarray
    # False where the file states no voxel size, as in a plain TIFF.
    measured: bool = True
    # False where the format has no world coordinates.
    located: bool = True
    # Tools differ on which of a NIfTI's two transforms counts, so a mask repeats both from its scan.
    nifti_header: nib.Nifti1Header | None = None
    # False where the file does not say which way its axes run in the patient.
    oriented: bool = True
    # Where programs that read its header otherwise put the same voxels. A label that one of them made lies there.
    other_affine: np.ndarray | None = None
    # The unit of an NRRD file's numbers. ITK ignores it, so a mask repeats it to lie on its scan there too.
    nrrd_unit: str = "mm"

    def __post_init__(self) -> None:
        if not np.isfinite(self.affine).all() or np.linalg.matrix_rank(self.affine[:3, :3]) < 3:
            raise Refusal("its header has no usable voxel size or orientation")

    @property
    def affines(self) -> list[np.ndarray]:
        """Each affine that its header may be read as, the one that counts first."""
        return [self.affine] if self.other_affine is None else [self.affine, self.other_affine]

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def require_plausible(self) -> None:
        """Raise if the voxel size, orientation or position that a file states is impossible."""
        if self.spacing.min() < FINEST_MM or self.spacing.max() > COARSEST_MM:
            sizes = "x".join(f"{size:.3g}" for size in self.spacing)
            raise Refusal(f"its header states an impossible voxel size ({sizes} mm)")
        if abs(np.linalg.det(self.affine[:3, :3] / self.spacing)) < FLATTEST:
            raise Refusal("its header states an impossible orientation, with axes that nearly coincide")
        if (distance := np.abs(self.affine[:3, 3]).max()) > FURTHEST_VOXELS * self.spacing.min():
            raise Refusal(f"its header states an impossible position, {distance:.3g} mm from the origin")

    def canonical(self) -> "Grid":
        """Return the same voxels with axes swapped and flipped to run nearest to right, anterior, superior."""
        turn = orientations.io_orientation(self.affine)
        shape = tuple(self.shape[axis] for axis in np.argsort(turn[:, 0]))
        return Grid(shape, self.affine @ orientations.inv_ornt_aff(turn, self.shape), self.measured, self.located)

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        spacing = "x".join(f"{size:.4g}" for size in self.spacing)
        origin = ", ".join(f"{position:.2f}" for position in self.affine[:3, 3])
        return f"{shape} voxels of {spacing} mm, {''.join(nib.aff2axcodes(self.affine))}, origin ({origin})"


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: np.ndarray
    grid: Grid

    def canonical(self) -> "Volume":
        """Return the volume with its axes swapped and flipped as in `Grid.canonical`."""
        turn = orientations.io_orientation(self.grid.affine)
        return Volume(orientations.apply_orientation(self.voxels, turn), self.grid.canonical())

    def digest(self) -> str:
        """Return a hash of the voxels that is the same for every file format, data type and axis order."""
        voxels = self.canonical().voxels
        content = hashlib.sha256(str(voxels.shape).encode())
        for plane in voxels.T:
            content.update(np.ascontiguousarray(plane, dtype="<f4").data)
        return content.hexdigest()


def _corners(shape: tuple[int, ...]) -> np.ndarray:
    return np.array([(*corner, 1) for corner in itertools.product(*((0, size - 1) for size in shape))]).T


def _whole_voxel_map(source: Grid, target: Grid, tolerance: float = ROUNDING_VOXELS) -> np.ndarray | None:
    """Return the matrix from source to target indices, if it only swaps, flips and shifts by whole voxels."""
    found = []
    for own, other in itertools.product(source.affines, target.affines):
        exact = np.linalg.inv(other) @ own
        whole = np.rint(exact)
        steps = np.abs(whole[:3, :3])
        one_to_one = (steps.sum(axis=0) == 1).all() and (steps.sum(axis=1) == 1).all()
        if one_to_one and np.abs((exact - whole) @ _corners(source.shape)).max() <= tolerance:
            found.append(whole.astype(int))
    # Where two readings of a header differ by a flip, both fit, but only one puts the source within the target.
    return max(found, key=lambda mapping: _lies_within(mapping, source, target), default=None)


def _lies_within(mapping: np.ndarray, part: Grid, whole: Grid) -> bool:
    corners = (mapping @ _corners(part.shape))[:3]
    return bool((corners.min(axis=1) >= 0).all() and (corners.max(axis=1) < whole.shape).all())


def same_voxels(first: Grid, second: Grid) -> bool:
    """Return whether two grids hold the same voxel centres, in any order."""
    mapping = _whole_voxel_map(first, second)
    if mapping is None:
        return False
    corners = (mapping @ _corners(first.shape))[:3]
    return bool((corners.min(axis=1) == 0).all() and (corners.max(axis=1) + 1 == second.shape).all())


def is_crop(part: Grid, whole: Grid) -> bool:
    """Return whether a grid is a box of another's voxels.

    Any offset is near a whole one, so the match must be close.
    """
    mapping = _whole_voxel_map(part, whole, CROP_VOXELS)
    return mapping is not None and _lies_within(mapping, part, whole)


def rearranged(volume: Volume, target: Grid) -> Volume | None:
    """Flip, transpose, crop and pad a volume onto the target grid. Return None if voxel centres do not coincide."""
    mapping = _whole_voxel_map(volume.grid, target)
    if mapping is None:
        return None
    steps = mapping[:3, :3]
    flipped_axes = tuple(np.flatnonzero(steps.sum(axis=0) < 0))
    turned = np.flip(volume.voxels, flipped_axes).transpose(np.abs(steps).argmax(1))
    start = (mapping @ _corners(volume.grid.shape))[:3].min(axis=1)
    if not start.any() and turned.shape == target.shape:
        return Volume(turned, target)
    low, high = np.clip(start, 0, target.shape), np.clip(start + turned.shape, 0, target.shape)
    voxels = np.zeros(target.shape, turned.dtype, order="F")
    if (high > low).all():
        voxels[tuple(map(slice, low, high))] = turned[tuple(map(slice, low - start, high - start))]
    return Volume(voxels, target)


def resampled(volume: Volume, target: Grid, *, labels: bool) -> Volume:
    """Resample a volume onto any grid through world coordinates: labels by nearest neighbour, scans linearly."""
    if exact := rearranged(volume, target):
        return exact
    voxels = ndimage.affine_transform(
        volume.voxels,
        np.linalg.inv(volume.grid.affine) @ target.affine,
        output_shape=target.shape,
        output=volume.voxels.dtype if labels else np.float32,
        order=0 if labels else 1,
        mode="grid-constant",
    )
    return Volume(voxels, target)
