"""Finding a label that was moved, from a mask that is no perfect match."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.metrics import ExpectedError
from vessel_tumor.tasks import VESSEL
from vessel_tumor.training.examples import Example
from vessel_tumor.training.slips import slip_in


@pytest.mark.parametrize("seed", range(6))
def test_a_moved_label_is_found_at_any_voxel_size_however_unsure_the_model(seed):
    random = np.random.default_rng(seed)
    spacing = random.choice([0.5, 1, 2.5], 3)
    grid = Grid(tuple((80 / spacing).astype(int).tolist()), np.diag([*spacing, 1]))
    field = ndimage.zoom(random.normal(size=(6, 6, 6)), np.array(grid.shape) / 6, order=1)
    label, too_wide = ((field > np.quantile(field, share)).astype(np.uint8) for share in (0.93, 0.89))
    errors = {"vessel": ExpectedError(0.9, 0.9)}
    mask = SimpleNamespace(labels=Volume(too_wide, grid), errors=errors, unknown=frozenset(), outline_only=False)

    def slip(voxels):
        return slip_in(VESSEL, Example(Scan((field,), grid), Volume(voxels, grid)), mask, is_familiar=False)

    axis = seed % 3
    assert slip(label) is None
    moved = slip(np.roll(label, round(random.choice([-10, 10]) / spacing[axis]), axis))
    assert float(moved.split()[-2]) == pytest.approx(10, abs=3)
