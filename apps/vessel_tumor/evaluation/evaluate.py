"""Scoring a model version against labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.evaluation.case_metrics import Estimate, Measures, estimate, measure
from vessel_tumor.evaluation.error_maps import write_error_map
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.inference.segment import model_of, require_known_input
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.metrics import Overlap, as_number, as_outline
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.models.cards import Scores
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import read_example


@dataclass(frozen=True)
class CaseScore:
    case: str
    overlap: Overlap | None = None
    measures: dict[str, Measures] = field(default_factory=dict)
    trained_on: bool = False
    skipped: str | None = None
    fold: str | None = None

    @property
    def dice(self) -> Scores:
        return self.overlap.dice() if self.overlap else {}

    def record(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("case", "dice", "measures", "trained_on", "skipped", "fold")}


@dataclass(frozen=True)
class Summary:
    # By class, then by measure.
    estimates: dict[str, dict[str, Estimate | None]]
    # Over all the cases' voxels together, so large targets weigh more.
    pooled_dice: Scores


def evaluate(
    workspace: Workspace, task: Task, cases: list[Case], version: Version, device: str, error_maps: Path | None = None
) -> Iterator[CaseScore]:
    model = model_of(version, device_named(device), task)
    for case in cases:
        try:
            example = read_example(workspace, task, case, version.card.own_task)
            if example.checked is not None:
                raise Refusal("Only some of its slices were checked.")
            require_known_input(task, version, example.scan)
            prediction = model.segment(example.scan)
        except Refusal as refusal:
            yield CaseScore(case.id, skipped=str(refusal))
            continue
        predicted, outline_only = prediction.labels.voxels, prediction.outline_only or not example.has_parts(task)
        if outline_only:
            predicted, truth = as_outline(task, predicted), as_outline(task, example.label.voxels)
            example = replace(example, label=Volume(truth, example.label.grid))
        unknown = example.unknown
        if error_maps:
            write_error_map(error_maps, task, case, example, predicted, version.id)
        overlap = Overlap.of(task, predicted, example.label.voxels, outline_only=outline_only, unknown=unknown)
        measures = measure(task, predicted, example.label, outline_only=outline_only, unknown=unknown)
        yield CaseScore(case.id, overlap, measures, version.card.has_seen(example.digests))


def _new(results: list[CaseScore]) -> list[CaseScore]:
    return [result for result in results if result.overlap and not result.trained_on]


def mean_on_new_cases(results: list[CaseScore]) -> dict[str, float]:
    """Return the Dice per class, over the cases that the version was not trained on. Empty if there are none."""
    scores = [result.dice for result in _new(results)]
    names = max(scores, key=len, default={})
    return {name: float(np.mean([as_number(dice[name]) for dice in scores if name in dice])) for name in names}


def summarise(task: Task, results: list[CaseScore]) -> Summary | None:
    """Summarise the cases that the version was not trained on, if there are any."""
    if not (new := _new(results)):
        return None
    cases = [result.measures for result in new]
    estimates = {
        name: {kind: estimate([case[name][kind] for case in cases if name in case]) for kind in kinds}
        for name, kinds in max(cases, key=len).items()
    }
    return Summary(estimates, sum((result.overlap for result in new if result.overlap), Overlap(task)).dice())


def summarise_groups(task: Task, results: list[CaseScore], groups: Mapping[str, str]) -> dict[str, Summary | None]:
    """Summarise each group apart. `groups` gives a group's name by case id."""
    return {
        group: summarise(task, [result for result in results if groups.get(result.case) == group])
        for group in sorted(set(groups.values()))
    }
