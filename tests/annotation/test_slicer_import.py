"""Slicer's Import Label names a mask's values by their position in /info, whichever task the mask is of."""

import numpy as np
import pytest

from vessel_tumor.annotation.slicer_import import names_in_import_order
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.classes import classes_of
from vessel_tumor.tasks import TUMOR, VESSEL
from vessel_tumor.tasks.editing import new_task

# Some are the built-in tasks' names, synonyms and names of the outline.
NAMES = ["edema", "necrotic_core", "necrosis", "tumor_core", "glioma", "vessel", "cyst", "vein"]


@pytest.mark.parametrize("seed", range(40))
def test_an_imported_value_keeps_its_class_or_is_refused(seed):
    random = np.random.default_rng(seed)
    own = [new_task(name, ["t1"], random.permutation(NAMES)[: random.integers(1, 6)].tolist(), ["*"]) for name in "ab"]
    tasks = [[TUMOR, VESSEL, *own][index] for index in random.permutation(4)]
    names = names_in_import_order(tasks)
    assert len({*names}) == len(names) and {name for task in tasks for name in task.names} <= {*names}
    for task in tasks:
        for value in task.names.values():
            masks = [(name, np.ones(1, bool) if position == value else None) for position, name in enumerate(names, 1)]
            try:
                assert classes_of(task, masks, (1,)) == [value]
            except Refusal as refusal:
                assert names[value - 1] in str(refusal)


def test_the_built_in_tasks_need_no_stand_in():
    assert names_in_import_order([TUMOR, VESSEL]) == [*TUMOR.names, "vessel"]
    assert names_in_import_order([VESSEL, TUMOR]) == ["vessel", *[*TUMOR.names][1:], "necrotic_core"]
