"""The vessel starter's training scans, and the whole-head renderings that it is scored on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from rendering.heads import SURFACE_MM, Head
from rendering.tof import Protocol, Rendering, render
from rendering.trees import Tree
from vessel_tumor.imaging.formats import read_channels, write_volume
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.appearance import appearance_of, traits_of
from vessel_tumor.preprocessing.registration import resample_mean
from vessel_tumor.recipes import Appearance
from vessel_tumor.tasks import VESSEL

# Neither the test tree nor the test angiogram takes any part in training, not even as a background.
TRAINING_TREE, TEST_TREE = "AB13258", "Guys330"
TRAINING_ANGIOGRAM, TEST_ANGIOGRAM, FILTERED_ANGIOGRAM = "manual/MNI_0656", "manual/MNI_0663", "frangi/MNI_0648"
# The angiograms' fat is suppressed. A spin-echo T1 shows it as other scanners' angiograms do.
FATTY_HEAD = "controls/sub-ms04/ses-1/anat/sub-ms04_ses-1_T1w.nii.gz"
# A label draws no vessel under 1 mm wide, so radii are narrowed by this many mm: for the test, and at most.
TEST_NARROWING, MOST_NARROWING = 0.3, 0.5
TRAINING_SCANS, BLOCK = 300, (176, 176, 48)
# Of every six training scans, one is a slab of the real angiogram, and one a block of it in voxels of another size.
KINDS, REAL_SLICES = 6, 56
# In the angiograms' 8 bits.
WHITE = 235
BRAIN_LEVEL = 400
# Under a half, so that a vessel one voxel wide survives interpolation.
LABELLED_SHARE = 0.4


def read(path: Path) -> Volume:
    header, voxels = read_channels(path)
    return Volume(voxels[..., 0], header.grid).canonical()


def angiogram(data: Path, name: str) -> tuple[Volume, np.ndarray]:
    path = data / "mra" / f"{name}.nii.gz"
    return read(path), read(path.parent / "labels" / "final" / path.name).voxels > 0


def traced(data: Path, name: str) -> Tree:
    return Tree.traced(read(data / "trees" / f"{name}.nii.gz"))


def whole_head(data: Path, tree_name: str, head_name: str) -> Rendering:
    """A real tree, on a grid like its own, with its middle on the brain's and its top near the brain's top."""
    head, tree = Head.of(*angiogram(data, head_name)), traced(data, tree_name)
    brain, spacing = head.brain_points, np.array([0.47, 0.47, 0.8])
    shift = (brain.min(0) + brain.max(0) - tree.points.min(0) - tree.points.max(0)) / 2
    shift[2] = brain[:, 2].max() - 35 - tree.points[:, 2].max()
    tree = tree.moved(np.eye(3), shift).narrowed(TEST_NARROWING)
    low, high = brain.min(0) - 18, brain.max(0) + 18
    low[2], high[2] = tree.points[:, 2].min(), tree.points[:, 2].max()
    grid = Grid(tuple(((high - low) / spacing).astype(int).tolist()), from_matvec(np.diag(spacing), low))
    return render(tree, head, grid, Protocol(), np.random.default_rng(0))


@dataclass(frozen=True, eq=False)
class Material:
    """What the training scans are made of."""

    scan: Volume
    label: Volume
    heads: list[Head]
    tree: Tree

    @classmethod
    def of(cls, data: Path) -> Self:
        scan, manual = angiogram(data, TRAINING_ANGIOGRAM)
        filtered, fatty = angiogram(data, FILTERED_ANGIOGRAM), read(data / FATTY_HEAD)
        heads = [Head.of(scan, manual), Head.of(*filtered), Head.of(fatty)]
        return cls(scan, _with_bright_vessels(scan, manual, heads[0]), heads, traced(data, TRAINING_TREE))

    def training_scan(self, number: int) -> tuple[Volume, Volume]:
        """A scan and its label. The first is the whole real angiogram."""
        random = np.random.default_rng(number)
        if not number:
            return self.scan, self.label
        if number % KINDS == 0:
            start = random.integers(self.scan.grid.shape[2] - REAL_SLICES + 1)
            return _slab(self.scan, start), _slab(self.label, start)
        if number % KINDS == 1:
            return _in_other_voxels(self.scan, self.label, random)
        block = self.rendering(random)
        return Volume(block.scan.voxels * BRAIN_LEVEL, block.scan.grid), block.label

    def rendering(self, random: np.random.Generator) -> Rendering:
        return _block(self.tree, self.heads[random.choice(3, p=[0.4, 0.4, 0.2])], random)


def write_training_scans(data: Path, folder: Path) -> Path:
    material = Material.of(data)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(TRAINING_SCANS):
        scan, label = material.training_scan(number)
        write_volume(folder / f"scan{number}_tof.nii", Volume(scan.voxels.astype(np.int16), scan.grid))
        write_volume(folder / f"scan{number}_seg.nii.gz", label)
    return folder


def real_appearance(data: Path) -> Appearance:
    """How the real training angiograms look. The renderings vary so widely that no scan would be unlike them."""
    scans = (Scan.of({"tof": angiogram(data, name)[0]}) for name in (TRAINING_ANGIOGRAM, FILTERED_ANGIOGRAM))
    return appearance_of(traits_of(VESSEL, scan) for scan in scans)


def _slab(volume: Volume, start: int) -> Volume:
    voxels = volume.voxels[..., start : start + REAL_SLICES]
    return Volume(voxels, Grid(voxels.shape, volume.grid.affine @ from_matvec(np.eye(3), [0, 0, start])))


def _random_spacing(random: np.random.Generator) -> np.ndarray:
    pixel = float(np.exp(random.uniform(np.log(0.28), np.log(0.85))))
    return np.array([pixel, pixel, np.clip(pixel * random.uniform(0.9, 2.2), 0.3, 1.2)])


def _in_other_voxels(scan: Volume, label: Volume, random: np.random.Generator) -> tuple[Volume, Volume]:
    """A block near a labelled vessel, interpolated as scanners do, so that real tissue is seen at every voxel size."""
    steps, sides = _random_spacing(random) / scan.grid.spacing, np.array(scan.grid.shape)
    shape = np.minimum(BLOCK, sides // steps).astype(int)
    corner = random.choice(np.argwhere(label.voxels)) - steps * shape * random.uniform(0.1, 0.9, 3)
    corner = corner.clip(0, sides - steps * shape)
    grid = Grid(tuple(shape.tolist()), scan.grid.affine @ from_matvec(np.diag(steps), corner))
    voxels, shares = (
        ndimage.affine_transform(one.voxels, steps, corner, grid.shape, np.float32, order, "nearest")
        for one, order in ((scan, 3), (label, 1))
    )
    return Volume(voxels.clip(0), grid), Volume((shares >= LABELLED_SHARE).astype(np.uint8), grid)


def _with_bright_vessels(scan: Volume, manual: np.ndarray, head: Head) -> Volume:
    """The label omits many vessels that are as bright as those it has. A threshold adds those within the skull."""
    bright = (scan.voxels >= WHITE) & (resample_mean(head.distance, scan.grid, np.inf) < SURFACE_MM)
    pieces = ndimage.label(manual | bright, np.ones((3, 3, 3)))[0]
    return Volume((manual | (bright & (np.bincount(pieces.ravel()) >= 8)[pieces])).astype(np.uint8), scan.grid)


def _block(tree: Tree, head: Head, random: np.random.Generator) -> Rendering:
    """A part of the head with a part of the real tree, or a generated one, under a random protocol."""
    spacing = _random_spacing(random)
    extent, brain = spacing * BLOCK, head.brain_points
    # Most false finds arise round the brain, in the orbits, the skull base and the scalp.
    centre = brain.mean(0) + (random.choice(brain) - brain.mean(0)) * random.uniform([0.7, 0.7, 0.8], [1.1, 1.2, 1.4])
    centre[2] -= random.uniform(0, 15)
    grid = Grid(BLOCK, from_matvec(np.diag(spacing), centre - extent / 2))
    if random.random() < 0.3:
        placed = Tree.generated(extent, extent.prod() / random.uniform(80, 250), random).moved(np.eye(3), centre)
    else:
        turn = (
            Rotation.random(random_state=random)
            if random.random() < 0.4
            else Rotation.from_rotvec(random.normal(0, 0.2, 3))
        )
        spot = random.choice(tree.points, p=tree.radii / tree.radii.sum()) * 0.7 + 0.3 * tree.points.mean(0)
        placed = tree.moved(turn.as_matrix(), centre - turn.apply(spot))
        placed = placed.narrowed(random.uniform(-0.05, MOST_NARROWING))
        if random.random() < 0.3:
            placed = placed.with_aneurysm(centre, random.uniform(1.5, 5))
    if (
        np.count_nonzero((np.abs(placed.points - centre) < extent / 2).all(1) & (head.distance_at(placed.points) < 2))
        < 600
    ):
        return _block(tree, head, random)
    block = render(placed, head, grid, Protocol.random(spacing, random), random)
    return block if np.count_nonzero(block.label.voxels) > 300 else _block(tree, head, random)
