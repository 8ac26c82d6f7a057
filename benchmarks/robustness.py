"""The Dice that models lose on simulated scans from other scanners."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

import shifts
from bench import Bench
from figures import Result, figure
from harness import dice
from loop import Patient
from vessel_tumor.inference.segment import model_of, require_known_input
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.metrics import Overlap, as_number
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import visiting
from vessel_tumor.tasks import TUMOR, VESSEL, Task
from vessel_tumor.training.examples import Example, labelled_cases, read_example

MOST_LOST = 0.03
# By shift: each case's Dice without it and with it.
Pairs = dict[str, list[tuple[float, float]]]


def _examples(bench: Bench, task: Task, patients: list[Patient]) -> Iterator[tuple[Example, Version]]:
    """Each with the shipped starter."""
    with visiting(bench.studies(f"{task.name}-shifts", patients)) as workspace:
        for case in labelled_cases(workspace, task):
            yield read_example(workspace, task, case), bench.starter(task)


def _labels(task: Task, version: Version, example: Example) -> np.ndarray:
    require_known_input(task, version, example.scan)
    return model_of(version, device_named("auto")).segment(example.scan).labels.voxels


def _dice(task: Task, version: Version, example: Example) -> float:
    return dice(_labels(task, version, example) > 0, example.label.voxels > 0)


def _losses(pairs: Pairs) -> list[Result]:
    return [figure(name, np.subtract(*np.mean(both, axis=0)), most=MOST_LOST) for name, both in pairs.items()]


def tumor_shifts(bench: Bench) -> Result:
    """The shipped starter on the test patients."""

    def regions(example: Example, version: Version) -> Iterator[tuple[str, float]]:
        scores = Overlap.of(TUMOR, _labels(TUMOR, version, example), example.label.voxels).dice()
        return ((region, as_number(scores[region])) for region in TUMOR.regions)

    pairs: Pairs = defaultdict(list)
    for example, starter in _examples(bench, TUMOR, bench.gliomas("test")):
        plain = dict(regions(example, starter))
        for name, shift in shifts.TUMOR_SHIFTS.items():
            for region, shifted in regions(shift(example), starter):
                pairs[f"{name}, {region}"].append((plain[region], shifted))
    return {"figures": _losses(pairs), "dice": pairs}


def vessel_shifts(bench: Bench) -> Result:
    """The shipped starter on the angiogram that it has not seen."""
    pairs: Pairs = defaultdict(list)
    for example, starter in _examples(bench, VESSEL, bench.angiograms()[1:]):
        mask, truth = _labels(VESSEL, starter, example) > 0, example.label.voxels > 0
        for name, shift in shifts.VESSEL_SHIFTS.items():
            pairs[name].append((dice(mask, truth), _dice(VESSEL, starter, shift(example))))
        for name, size in shifts.VESSEL_CUTS.items():
            box = shifts.circle_of_willis(example, *size)
            pairs[name].append((dice(mask[box], truth[box]), _dice(VESSEL, starter, shifts.cut(example, box))))
    return {"figures": _losses(pairs), "dice": pairs}
