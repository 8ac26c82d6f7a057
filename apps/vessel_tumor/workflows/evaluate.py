"""Scoring a model version against labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.metrics import Overlap, as_number
from vessel_tumor.tasks import Task
from vessel_tumor.workflows.examples import read_example
from vessel_tumor.workflows.segment import model_of, require_known_input
from vessel_tumor.workspace.cards import Scores
from vessel_tumor.workspace.cases import Case
from vessel_tumor.workspace.versions import Version
from vessel_tumor.workspace.workspace import Workspace


@dataclass(frozen=True)
class CaseScore:
    case: str
    dice: Scores
    trained_on: bool = False
    skipped: str | None = None


def evaluate(workspace: Workspace, task: Task, cases: list[Case], version: Version, device: str) -> Iterator[CaseScore]:
    model = model_of(version, device_named(device))
    for case in cases:
        try:
            example = read_example(workspace, task, case)
            require_known_input(task, version, example.scan)
            overlap = Overlap.of(task, model.segment(example.scan).labels.voxels, example.label.voxels)
        except Refusal as refusal:
            yield CaseScore(case.id, {}, skipped=str(refusal))
        else:
            yield CaseScore(case.id, overlap.dice(), version.card.has_seen(example.scan.digest))


def mean_on_new_cases(results: list[CaseScore]) -> dict[str, float]:
    """Per class, over the cases that the version was not trained on. Empty if there are none."""
    scores = [result.dice for result in results if result.dice and not result.trained_on]
    return {name: float(np.mean([as_number(dice[name]) for dice in scores])) for name in (scores or [{}])[0]}
