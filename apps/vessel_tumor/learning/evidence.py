"""What a model saw and believed of a scan. Clicks and suggestions work from it, and need no second prediction."""

from dataclasses import dataclass

import numpy as np
import torch

from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.learning.prepare import Prepared

CERTAIN = 255


@dataclass(frozen=True, eq=False)
class Evidence:
    prepared: Prepared
    # (region, z, y, x) on the working grid, from 0 to CERTAIN. Only the regions that were assessed.
    beliefs: np.ndarray
    # The scan's canonical grid.
    grid: Grid

    @classmethod
    def of(cls, prepared: Prepared, probabilities: torch.Tensor, grid: Grid) -> "Evidence":
        beliefs = torch.empty(probabilities.shape, dtype=torch.uint8)
        for belief, probability in zip(beliefs, probabilities, strict=True):
            belief.copy_((probability * CERTAIN).round_())
        return cls(prepared, beliefs.numpy(), grid)

    @property
    def nbytes(self) -> int:
        return self.prepared.image.nbytes + self.beliefs.nbytes
