"""What clicks and scribbles work from while a task has no model."""

from pathlib import Path

import numpy as np

from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.labels import Label
from vessel_tumor.inference.segment import Segmentation, segmentation_slot
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.metrics import NOTHING_FOUND
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.store.cases.case import View
from vessel_tumor.tasks import Task


def empty_draft(task: Task, view: View, alignments: Path) -> Segmentation:
    """Return an empty mask whose evidence is the prepared scan, with no belief in any region."""
    with segmentation_slot():
        volumes = view.case.read()
        scan = align(task, volumes, alignments).scan(view.sequence)
        prepared = prepare(scan, task.recipes["default"].preparation)
    evidence = Evidence(prepared, np.zeros((1, *prepared.voxels.shape[1:]), np.uint8), scan.grid)
    grid = view.source.header.grid
    notes = Notes(labels=dict(task.labels), scan=(view.sequence, volumes[view.sequence].digest()))
    label = Label(task, Volume(np.zeros(grid.shape, np.uint8, order="F"), grid), view.sequence, notes)
    return Segmentation(label, "", NOTHING_FOUND, dict.fromkeys(view.case.inputs), [], [], evidence)
