"""What a model saw and believed of a scan. Clicks and suggestions work from it, and need no second prediction."""

from dataclasses import dataclass, replace

import numpy as np

from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.learning.prepare import Prepared
from vessel_tumor.learning.threads import in_parallel

CERTAIN = 255


@dataclass(frozen=True, eq=False)
class Evidence:
    prepared: Prepared
    # (region, z, y, x) on the working grid, from 0 to CERTAIN. Only the regions that were assessed.
    beliefs: np.ndarray
    # The scan's canonical grid.
    grid: Grid

    @classmethod
    def of(cls, prepared: Prepared, probabilities: np.ndarray, grid: Grid) -> "Evidence":
        probabilities = np.asarray(probabilities)
        beliefs = np.empty(probabilities.shape, np.uint8)

        def fill(depth: int) -> None:
            beliefs[:, depth] = np.rint(probabilities[:, depth] * CERTAIN)

        # Slice by slice, the floats in between stay in the cache.
        in_parallel(fill, range(beliefs.shape[1]))
        return cls(prepared, beliefs, grid)

    def compact(self) -> "Evidence":
        """Return it with the image as half floats, which is how clicks read it. This loads torch."""
        return replace(self, prepared=replace(self.prepared, image=self.prepared.image))

    @property
    def nbytes(self) -> int:
        return self.prepared.voxels.nbytes + self.beliefs.nbytes
