"""A tree over a head, as a time-of-flight scan would show it."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial import KDTree

from rendering.heads import SURFACE_MM, Head
from rendering.trees import Tree
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.preprocessing.registration import resample_mean

SUBVOXELS = np.array(list(itertools.product((-1 / 3, 0, 1 / 3), repeat=3)))
# Arteries of this radius pass through the skull base. Thinner ones are rendered only beside the brain.
TRUNK_MM, SKULL_BASE_MM = 1.2, 45
# A vessel is labelled where it is this much brighter than brain, and this many times the noise above it.
DIMMEST_LABELLED, LEAST_CONTRAST_TO_NOISE = 1.2, 2.5


@dataclass(frozen=True)
class Protocol:
    """Brightness is in units of the brain's, and lengths in mm."""

    # Fresh blood's brightness, and the path over which its excess falls to 1 / e.
    inflow: float = 4.5
    saturation_mm: float = 220.0
    # Blood and tissue both fade across each slab, by this share.
    slab_mm: float = 30.0
    seam: float = 0.25
    # The sigma of the scanner's blur, in voxels, and the noise that is added to the head's own.
    blur: tuple[float, float, float] = (0.4, 0.4, 0.4)
    noise: float = 0.07
    # How much brighter the fat outside the skull is than in the head's own scan.
    fat: float = 1.0
    # Where the file's range ends.
    white: float = np.inf

    @classmethod
    def random(cls, spacing: np.ndarray, random: np.random.Generator) -> Self:
        # Fine pixels are mostly interpolated from coarser ones.
        in_plane = random.uniform(0, max(0.55, 0.27 / spacing[0]))
        return cls(
            inflow=float(np.exp(random.uniform(np.log(2.4), np.log(9)))),
            saturation_mm=random.uniform(120, 600),
            slab_mm=random.uniform(15, 60),
            seam=random.uniform(0, 0.45),
            blur=(in_plane, in_plane, random.uniform(0, 0.7)),
            noise=float(np.exp(random.uniform(np.log(0.02), np.log(0.19)))),
            fat=max(1, random.uniform(0.3, 2.4)),
            white=random.uniform(1.65, 2.6) if random.random() < 0.2 else np.inf,
        )


@dataclass(frozen=True, eq=False)
class Rendering:
    # Brain is about 1.
    scan: Volume
    # The vessels that can be seen.
    label: Volume
    # For each point of the tree that was rendered: its voxel, its vessel's width, and its brightness without noise.
    centres: np.ndarray
    widths: np.ndarray
    brightness: np.ndarray


def render(tree: Tree, head: Head, grid: Grid, protocol: Protocol, random: np.random.Generator) -> Rendering:
    """The grid's axes must be the world's."""
    places = np.rint(apply_affine(np.linalg.inv(grid.affine), tree.points)).astype(int)
    offset = tree.points - head.brain_points.mean(0)
    is_trunk = (tree.radii > TRUNK_MM) & (offset[:, 2] < 0) & (np.hypot(*offset.T[:2]) < SKULL_BASE_MM)
    reach = np.where(is_trunk, 8 * SURFACE_MM, SURFACE_MM)
    shown = ((places >= 0) & (places < grid.shape)).all(1) & (head.distance_at(tree.points) < reach)
    tree, centres = tree.part(shown), places[shown]
    voxels, owners, filled = _partial_volume(tree, centres, grid)
    # From 0 where a slab begins to 1 where it ends.
    in_slab = (np.arange(grid.shape[2]) * grid.spacing[2] / protocol.slab_mm + random.random()) % 1
    tissue = _background(head, grid, protocol, random) * (1 - protocol.seam / 3 * (in_slab - 0.5)).astype(np.float32)
    blood = _blood(tree, protocol, random)[owners] * (1 - protocol.seam * in_slab[voxels[2]])
    # Turbulence mottles a large artery.
    blood *= 1 + _texture(grid, 2.5, random)[voxels] * random.uniform(0, 0.2) * (tree.radii[owners] > 1)
    # Many arteries lie in dark fluid.
    sheath = np.zeros(grid.shape, np.float32)
    sheath[voxels] = filled > 0
    sheath = (3 * ndimage.gaussian_filter(sheath, 0.8 / grid.spacing)).clip(0, 1)
    tissue *= 1 - sheath * (0.25 * _texture(grid, 8, random)).clip(0, 0.5)
    tissue[voxels] += filled * (blood.clip(1) - tissue[voxels])
    clean = ndimage.gaussian_filter(tissue, protocol.blur)
    brightness = clean[tuple(centres.T)]
    # A vessel that dims for a millimetre can still be followed.
    near = KDTree(tree.points).query(tree.points, 12)[1]
    visible = brightness[near].mean(1) > max(DIMMEST_LABELLED, 1 + LEAST_CONTRAST_TO_NOISE * protocol.noise)
    label = np.zeros(grid.shape, np.uint8)
    label[voxels] = (filled >= 0.45) & visible[owners]
    label[tuple(centres[visible].T)] = 1
    real, imaginary = (
        ndimage.gaussian_filter(part, protocol.blur) for part in random.standard_normal((2, *grid.shape), np.float32)
    )
    scan = np.hypot(clean + protocol.noise / real.std() * real, protocol.noise / real.std() * imaginary)
    return Rendering(
        Volume(scan.clip(0, protocol.white), grid), Volume(label, grid), centres, 2 * tree.radii, brightness
    )


def _partial_volume(
    tree: Tree, centres: np.ndarray, grid: Grid
) -> tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]:
    """The voxels near the tree, the point that each belongs to, and the share of each that is blood."""
    near, reaches = np.zeros(grid.shape, bool), np.ceil(tree.radii / grid.spacing.min() + 0.3).astype(int)
    for reach in np.unique(reaches):
        sides = np.ceil(reach * grid.spacing.min() / grid.spacing).astype(int)
        box = np.indices(2 * sides + 1).reshape(3, -1).T - sides
        around = np.unique(centres[reaches == reach], axis=0)[:, None] + box
        near[tuple(around.reshape(-1, 3).clip(0, np.array(grid.shape) - 1).T)] = True
    voxels = np.nonzero(near)
    middles = apply_affine(grid.affine, np.column_stack(voxels))
    # Beside a fork, the nearest point may be a twig's while the voxel lies in the trunk.
    search = KDTree(np.column_stack([tree.points, np.sqrt(np.max(tree.radii**2) - tree.radii**2)]))
    owners = search.query(np.column_stack([middles, np.zeros(len(middles))]))[1]
    filled, radii, headings = np.zeros(len(owners)), tree.radii[owners], tree.headings[owners]
    for offset in SUBVOXELS * grid.spacing:
        away = middles + offset - tree.points[owners]
        along = np.einsum("pa,pa->p", away, headings).clip(-0.2, 0.2)
        distance = np.linalg.norm(away - along[:, None] * headings, axis=1)
        filled += (0.5 + (radii - distance) / (grid.spacing.mean() / 3)).clip(0, 1)
    return voxels, owners, filled / len(SUBVOXELS)


def _blood(tree: Tree, protocol: Protocol, random: np.random.Generator) -> np.ndarray:
    """Blood saturates as it flows: sooner where it is slow, as in a thin vessel, or stays within a slice."""
    freshness = np.exp(-tree.paths / protocol.saturation_mm) * (tree.radii / 1.2).clip(0, 1) ** 0.25
    freshness *= 0.8 + 0.2 * np.abs(tree.headings[:, 2])
    waves = np.sin(tree.points @ random.normal(0, 0.2, (3, 6)) + random.uniform(0, 2 * np.pi, 6)).sum(1)
    return 1.3 + (protocol.inflow - 1.3) * freshness * np.exp(0.1 * waves)


def _background(head: Head, grid: Grid, protocol: Protocol, random: np.random.Generator) -> np.ndarray:
    tissue = resample_mean(head.tissue, grid)
    if protocol.fat > 1:
        outside = ((resample_mean(head.distance, grid, 1e3) - SURFACE_MM - 1) / 3).clip(0, 1)
        fatty = (2.5 * ndimage.gaussian_filter(tissue, 0.5 / grid.spacing) - 1.5).clip(0, 1)
        tissue = tissue * (1 + (protocol.fat - 1) * outside * fatty)
    return tissue * np.exp(0.06 * _texture(grid, 40, random))


def _texture(grid: Grid, grain_mm: float, random: np.random.Generator) -> np.ndarray:
    """Smooth noise with a spread of about 1."""
    coarse = random.standard_normal(np.ceil(grid.shape * grid.spacing / grain_mm).astype(int) + 1, np.float32)
    return 1.8 * resample_mean(
        Volume(coarse, Grid(coarse.shape, np.diag([grain_mm] * 3 + [1]))), Grid(grid.shape, np.diag([*grid.spacing, 1]))
    )
