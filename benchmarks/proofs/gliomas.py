"""Generated gliomas, linked under many names."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from proofs.members import nifti_bytes
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.imaging.geometry import Grid, Volume

CLINICAL_SHAPE = (240, 240, 155)
# Doubled, it is a brain of 1.4 litres.
_HALF_BRAIN = (72, 86, 68)


@dataclass(frozen=True)
class Glioma:
    # By sequence, and `seg`.
    files: dict[str, Path]
    label: Volume

    @classmethod
    def written(cls, folder: Path, sequences: dict[str, Volume], label: Volume) -> "Glioma":
        folder.mkdir(parents=True)
        files = {name: folder / f"{name}.nii.gz" for name in (*sequences, "seg")}
        for path, volume in zip(files.values(), (*sequences.values(), label), strict=True):
            path.write_bytes(nifti_bytes(volume))
        return cls(files, label)

    def add_to(self, studies: Path, case: str, *, labelled: bool = False) -> None:
        (studies / case).mkdir(parents=True)
        for name, path in self.files.items():
            if labelled or name != "seg":
                (studies / case / f"{case}_{name}.nii.gz").hardlink_to(path)


def clinical_glioma(folder: Path, seed: int, smaller: int = 0) -> Glioma:
    """On the usual 1 mm grid, with noise in every voxel of the brain, so that its files are as large as real ones.

    The brain is `smaller` by twice so many millimetres along each axis.
    """
    half = tuple(size - smaller for size in _HALF_BRAIN)
    (sequences, label), random = tumor_phantom(seed, half), np.random.default_rng(seed)
    margins = [(gap // 2, gap - gap // 2) for gap in np.subtract(CLINICAL_SHAPE, 2 * np.array(half))]

    def enlarged(volume: Volume, noise: int = 0) -> Volume:
        voxels = volume.voxels.repeat(2, 0).repeat(2, 1).repeat(2, 2)
        if noise:
            voxels = (noise * voxels + random.integers(0, noise, voxels.shape, np.int16)) * (voxels > 0)
        return Volume(np.asfortranarray(np.pad(voxels, margins)), Grid(CLINICAL_SHAPE, np.eye(4)))

    return Glioma.written(folder, {name: enlarged(scan, 8) for name, scan in sequences.items()}, enlarged(label))
