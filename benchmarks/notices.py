"""How often the two notices are given: on ordinary scans that the starters have not seen, and on wrong ones."""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

import shifts
from harness import SCANS, unpack
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference import inputs
from vessel_tumor.inference.notices import unlike, unsure
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.appearance import appearance_of, oddities, traits_of
from vessel_tumor.learning.metrics import mean_over_regions, overlap_of
from vessel_tumor.store.workspace import Workspace, visiting
from vessel_tumor.tasks import TUMOR, VESSEL, Task
from vessel_tumor.training.examples import Example, labelled_cases, read_example

DRAWS = 500
# Of the test patients, this many are also spoilt in each way.
MADE_WRONG = 4
Trial = tuple[Task, str, Scan, Example | None]


def examples(task: Task, folder: Path) -> Iterator[Example]:
    with visiting(folder) as workspace:
        yield from (read_example(workspace, task, case) for case in labelled_cases(workspace, task))


def noise_in(scan: Scan) -> Scan:
    random = np.random.default_rng(0)
    channels = (random.integers(20, 255, scan.grid.shape, np.uint8) * scan.tissue for _ in scan.channels)
    return Scan(tuple(channels), scan.grid)


def trials(data: Path) -> Iterator[Trial]:
    for index, example in enumerate(examples(TUMOR, data / "glioma/test")):
        scan = example.scan
        yield TUMOR, "Test patients", scan, example
        if index >= MADE_WRONG:
            continue
        for one, other in combinations(range(4), 2):
            channels = list(scan.channels)
            channels[one], channels[other] = channels[other], channels[one]
            swap = f"{TUMOR.sequences[one]} and {TUMOR.sequences[other]} swapped"
            yield TUMOR, swap, Scan(tuple(channels), scan.grid), example
        yield TUMOR, "Noise in a brain's shape", noise_in(scan), None
        yield VESSEL, "Skull-stripped T1", Scan(scan.channels[3:], scan.grid), None
    angiogram = list(examples(VESSEL, data / "mra/manual"))[-1]
    yield VESSEL, "The unseen angiogram", angiogram.scan, None
    for shift in shifts.VESSEL_SHIFTS["unclipped, 12-bit"], shifts.bias_field, shifts.noise:
        yield VESSEL, "The same, as other scanners might give it", shift(angiogram).scan, None
    yield VESSEL, "Noise in a head's shape", noise_in(angiogram.scan), None
    for case in inputs.catalog_of(SCANS / "dicom.zip").cases.values():
        if (scan := Scan.of({"tof": case.read()[case.reference]})).grid.spacing.max() < 3:
            yield VESSEL, "Whole-head T1", scan, None


def judge_starters(data: Path, workspace: Workspace) -> None:
    outcomes = defaultdict(list)
    for task, name, scan, example in trials(data):
        version = workspace.versions.get(task, "starter")
        prediction = model_of(version, torch.device("cpu")).segment(scan)
        mask = prediction.labels.voxels
        notices = [*unlike(version.card, traits_of(task, scan)), *unsure(prediction.errors, empty=not mask.any())]
        dice = mean_over_regions(task, overlap_of(task, mask, example.label.voxels).dice()) if example else np.nan
        outcomes[task.name, name].append(({notice["kind"] for notice in notices}, dice))
        print(f"{task.name}, {name}: {outcomes[task.name, name][-1]}, {prediction.uncertainty:.2f}", flush=True)
    print("| Model | Scans | Count | Unlike | Unsure | Either | Mean Dice |")
    for (model, name), found in outcomes.items():
        odd, doubted = (sum(kind in kinds for kinds, _ in found) for kind in ("unlike", "unsure"))
        either, dice = sum(bool(kinds) for kinds, _ in found), np.mean([dice for _, dice in found])
        print(f"| {model} | {name} | {len(found)} | {odd} | {doubted} | {either} | {dice:.2f} |")


def judge_small_training_sets(task: Task, folder: Path) -> None:
    pool = [traits_of(task, example.scan) for example in examples(task, folder)]
    random = np.random.default_rng(0)
    for count in (1, 4, len(pool) - 1):
        orders = [random.permutation(len(pool)) for _ in range(DRAWS)]
        odd = [bool(oddities(pool[order[-1]], appearance_of(pool[at] for at in order[:count]))) for order in orders]
        print(f"After {count} of {folder.name}, another of it is called unlike them in {np.mean(odd):.0%} of draws.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the public scans, if they are unpacked already")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = args.data or unpack(Path(scratch), "glioma", "mra", "twophoton")
        judge_small_training_sets(TUMOR, data / "glioma/pool")
        judge_small_training_sets(VESSEL, data / "twophoton")
        judge_starters(data, Workspace(Path(scratch)))


if __name__ == "__main__":
    main()
