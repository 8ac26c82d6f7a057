"""What saves an annotator's time: a true ranking, and fewer slices."""

from collections import defaultdict

import numpy as np
from scipy import stats

import replay
from bench import Bench
from figures import Result, figure
from loop import Patient
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.metrics import Overlap, mean_over_regions
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import visiting
from vessel_tumor.tasks import TUMOR, VESSEL, Task
from vessel_tumor.training.examples import labelled_cases, read_example

GOOD_ENOUGH = 0.95


def _error(task: Task, mask: np.ndarray, truth: np.ndarray) -> float:
    return 1 - mean_over_regions(task, Overlap.of(task, mask, truth).dice())


def _expected_and_true(bench: Bench, task: Task, version: Version, patients: list[Patient]) -> dict[str, list[float]]:
    model, pairs = model_of(version, device_named("auto")), {}
    with visiting(bench.studies("uncertainty", patients)) as workspace:
        for case in labelled_cases(workspace, task):
            example = read_example(workspace, task, case)
            if version.card.has_seen(example.digests):
                raise RuntimeError(f"{case.id} was trained on")
            prediction = model.segment(example.scan)
            pairs[case.id] = [prediction.uncertainty, _error(task, prediction.labels.voxels, example.label.voxels)]
    return pairs


def _kept_or_trained(bench: Bench, name: str, task: Task, patients: list[Patient], minutes: float) -> Version:
    if any((bench.folder / "runs" / name).glob("*/models/*/v1")):
        return bench.trained(name, task)
    return bench.train(name, task, patients, minutes, hold_out=False).version


def uncertainty(bench: Bench) -> Result:
    """How well `uncertainty` ranks true error, on patients that the model was not trained on."""
    starter = bench.starter(TUMOR)
    pool, test, runs = bench.gliomas("pool"), bench.gliomas("test"), defaultdict(dict)
    runs["starter, test"] = _expected_and_true(bench, TUMOR, starter, test)
    for half in (0, 1):
        version = _kept_or_trained(bench, f"half{half}", TUMOR, pool[half::2], 6)
        runs[f"ten labels ({half + 1}), test"] = _expected_and_true(bench, TUMOR, version, test)
        runs["ten labels, the other half of the pool"] |= _expected_and_true(bench, TUMOR, version, pool[1 - half :: 2])
    folder, folds = bench.data / "twophoton", bench.two_photon_folds()
    stacks = [Patient(name, [folder / f"{name}.nii.gz"], folder / f"labels/final/{name}.nii.gz") for name in folds]
    for fold in sorted(set(folds.values())):
        version = _kept_or_trained(bench, f"stacks{fold}", VESSEL, [one for one in stacks if folds[one.id] != fold], 1)
        runs["two-photon"] |= _expected_and_true(
            bench, VESSEL, version, [one for one in stacks if folds[one.id] == fold]
        )
    figures = []
    for name, pairs in runs.items():
        expected, true = np.transpose(list(pairs.values()))
        least = 0.85 if name == "starter, test" else None
        figures.append(figure(f"Spearman: {name}", stats.spearmanr(expected, true).statistic, least=least))
        figures.append(figure(f"expected less true error: {name}", np.mean(expected - true)))
    return {"figures": figures, "pairs": runs}


def _needed(rounds: list[dict[str, float]], goal: float, cost: str) -> float:
    """The cost at which Dice first reaches the goal, between the rounds on either side. Infinite if it never does."""
    for before, one in zip([None, *rounds], rounds, strict=False):
        if one["dice"] >= goal:
            return (
                float(np.interp(goal, [before["dice"], one["dice"]], [before[cost], one[cost]]))
                if before
                else one[cost]
            )
    return np.inf


def _mean_rounds(seeds: list[list[dict[str, float]]]) -> list[dict[str, float]]:
    return [{key: float(np.mean([one[key] for one in same])) for key in same[0]} for same in zip(*seeds, strict=True)]


def _replay(bench: Bench, name: str) -> Result:
    runs = replay.replayed(bench, name)
    full = [rounds[-1]["dice"] for rounds in runs[replay.FULL]]
    for seeds in runs.values():
        for rounds, reference in zip(seeds, full, strict=True):
            for one in rounds:
                one["of_full"] = one["dice"] / reference
    means = {arm: _mean_rounds(seeds) for arm, seeds in runs.items()}
    goal, ours = GOOD_ENOUGH * float(np.mean(full)), means["auto, suggested slices"]
    needed = {
        arm: {cost: _needed(rounds, goal, cost) for cost in ("cases", "share_of_slices", "voxels")}
        for arm, rounds in means.items()
    }
    # Where random volumes never get there, what they had spent by the end is less than they need.
    by_volumes = min(needed["random"]["voxels"], means["random"][-1]["voxels"])
    figures = [
        figure("Dice of the full pool", np.mean(full)),
        figure("share of that from suggested slices", ours[-1]["dice"] / np.mean(full), least=GOOD_ENOUGH),
        figure("share of the slices checked by then", ours[-1]["share_of_slices"], most=0.1),
        figure(
            "voxels to reach 95%, against random volumes",
            needed["auto, suggested slices"]["voxels"] / by_volumes,
            most=0.5,
        ),
    ]
    return {"figures": figures, "arms": runs, "needed": needed}


def glioma_replay(bench: Bench) -> Result:
    return _replay(bench, "glioma")


def two_photon_replay(bench: Bench) -> Result:
    return _replay(bench, "two-photon")
