"""Versions that release 0.5.0 (commit e56ff4d) trained on the phantom `p1`, with the masks that it gave for `p2`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from support import save_tumor, save_vessels
from vessel_tumor.learning.metrics import Overlap
from vessel_tumor.tasks import TUMOR, VESSEL
from vessel_tumor.workflows.segment import segment

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize(("task", "save_case"), [(TUMOR, save_tumor), (VESSEL, save_vessels)], ids=["tumor", "vessel"])
def test_a_released_version_gives_the_same_mask_and_trains_on(workspace, studies, train, task, save_case):
    save_case(studies, "p1", 1)
    save_case(studies, "p2", 2, labelled=False)
    shutil.copytree(RELEASED / task.name / "v1", workspace.folder / "models" / task.name / "v1")
    released, expected = workspace.versions.serve(task, "v1"), np.load(RELEASED / task.name / "mask.npz")["mask"]

    def overlap(version):
        return Overlap.of(task, segment(task, workspace.studies.view("p2"), version).label.volume.voxels, expected)

    # Another processor may round a few voxels the other way.
    assert overlap(released).differing <= 0.002 * np.count_nonzero(expected)
    train(5, task)
    child = workspace.versions.get(task, "v2")
    assert (child.card.started_from, child.card.recipe.network) == ("v1", released.card.recipe.network)
    assert overlap(child).dice()[next(iter(task.regions))] > 0.8
