"""Changing a volume's voxel count, one axis at a time. Each step is a matrix from an axis's old voxels to its new."""

from collections.abc import Callable, Sequence

import numpy as np

from vessel_tumor.learning.threads import in_parallel

# Gives new values for a slab of a volume, which comes as 32-bit floats with its place in the volume.
Scaling = Callable[[np.ndarray, tuple[slice, ...]], np.ndarray]
# A slab of this size stays in a core's cache through all its steps.
SLAB_VOXELS = 200_000


def interpolation(old: int, new: int) -> np.ndarray:
    """Return the matrix that interpolates linearly. The outer faces of the first and last voxels stay in place."""
    positions = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    return (1 - np.abs(positions[:, None] - np.arange(old))).clip(0)


def averaging(old: int, new: int) -> np.ndarray:
    """Return the matrix that gives each new voxel the mean of what it covers."""
    edges = np.linspace(0, old, new + 1)[:, None] - np.arange(old)
    return np.diff(edges.clip(0, 1), axis=0) * new / old


def resizing(old: int, new: int) -> np.ndarray:
    """Return the matrix that interpolates, after averaging whole voxels if they would alias."""
    if old <= 2 * new:
        return interpolation(old, new)
    edges, voxels = np.arange(2 * new + 1)[:, None] * old, np.arange(old) * 2 * new
    touched = (voxels + 2 * new > edges[:-1]) & (voxels < edges[1:])
    pooling = touched / touched.sum(axis=1, keepdims=True)
    return (pooling[::2] + pooling[1::2]) / 2


def resized(voxels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return the voxels at another shape. At their own, they are returned as they are."""
    if voxels.shape == tuple(shape):
        return voxels
    return resize_into(np.empty(shape, np.float32), voxels)


def resize_into(out: np.ndarray, voxels: np.ndarray, scaling: Scaling | None = None) -> np.ndarray:
    """Fill `out` with the voxels at its shape, after scaling their values, and return it."""
    matrices = [resizing(old, new) for old, new in zip(voxels.shape, out.shape, strict=True)]
    return transformed(voxels, matrices, out, scaling)


def transformed(
    voxels: np.ndarray, matrices: Sequence[np.ndarray], out: np.ndarray | None = None, scaling: Scaling | None = None
) -> np.ndarray:
    """Apply one matrix along each of a volume's axes, and return 32-bit floats."""
    result = np.empty([len(matrix) for matrix in matrices], np.float32) if out is None else out
    rows, columns = _Band(matrices[1]), _Band(matrices[2])
    most = max(voxels[:, rows.source, columns.source].size, result.size)
    step = max(1, len(result) * SLAB_VOXELS // most)
    # Thick slices are enlarged last, as each gives several new ones.
    thickness_first = len(result) <= len(voxels)

    def fill(start: int) -> None:
        depths = _Band(matrices[0][start : start + step])
        slab = voxels[depths.source, rows.source, columns.source].astype(np.float32, order="C", copy=False)
        if scaling:
            slab = scaling(slab, (depths.source, rows.source, columns.source))
        steps = [(depths, 0), (rows, 1), (columns, 2)]
        for band, axis in steps if thickness_first else reversed(steps):
            slab = band.applied(slab, axis)
        result[start : start + step] = slab

    in_parallel(fill, range(0, len(result), step))
    return result


class _Band:
    """A matrix as each new voxel's few old neighbours. A matrix product would leave BLAS's threads spinning."""

    def __init__(self, matrix: np.ndarray) -> None:
        reached = np.flatnonzero(matrix.any(axis=0))
        # The old voxels that have a part in any new one.
        self.source = slice(reached[0], reached[-1] + 1)
        matrix = matrix[:, self.source]
        width = np.count_nonzero(matrix, axis=1).max()
        firsts = (matrix > 0).argmax(axis=1).clip(max=matrix.shape[1] - width)
        self._neighbours = firsts + np.arange(width)[:, None]
        self._weights = matrix[np.arange(len(matrix)), self._neighbours].astype(np.float32)
        self._is_identity = matrix.shape == (len(matrix), len(matrix)) and (matrix.diagonal() == 1).all()

    def applied(self, voxels: np.ndarray, axis: int) -> np.ndarray:
        """Return the new voxels, from those of `source`."""
        if self._is_identity:
            return voxels
        total = self._term(voxels, axis, 0)
        for index in range(1, len(self._weights)):
            total += self._term(voxels, axis, index)
        return total

    def _term(self, voxels: np.ndarray, axis: int, index: int) -> np.ndarray:
        # Checking each index would take longer than the gathering.
        term = voxels.take(self._neighbours[index], axis, mode="clip")
        term *= self._weights[index].reshape(-1, *[1] * (voxels.ndim - 1 - axis))
        return term
