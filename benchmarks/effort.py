"""What saves an annotator's time: a true ranking, clicks that help, no waiting, and fewer slices."""

import time
from collections import defaultdict
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
from scipy import stats

import replay
from bench import Bench
from clicker import next_click
from figures import Result, figure
from harness import Server, voxels_of
from loop import CLASSES, Patient, add_scans
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.metrics import Overlap, mean_over_regions
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace, visiting
from vessel_tumor.tasks import TUMOR, VESSEL, Task
from vessel_tumor.training.examples import labelled_cases, read_example

CLICKS = 5
AS_SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8"}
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


def clicks(bench: Bench) -> Result:
    """Five simulated clicks on each of the starter's drafts, through the real server and the stock client."""
    studies, cases = bench.fresh("clicks"), {}
    warm_up, test = bench.gliomas("pool")[0], bench.gliomas("test")
    add_scans(studies, [warm_up, *test])
    names = {value: name for name, value in TUMOR.labels.items()} | {0: "background"}
    with Server(studies, bench.fresh("client")) as server:

        def timed(model: str, patient: Patient, params: dict) -> tuple[np.ndarray, float]:
            started = time.monotonic()
            path, _ = server.client.infer(model, patient.id, AS_SLICER | params)
            seconds = time.monotonic() - started
            return nrrd.read(path)[0], seconds

        for patient in (warm_up, *test):
            given, spacing = voxels_of(patient.label), nib.load(patient.label).header.get_zooms()
            truth = sum((given == value) * np.uint8(TUMOR.labels[name]) for name, value in CLASSES["tumor"].items())
            mask, full = timed("tumor", patient, {})
            points, errors, seconds = defaultdict(list), [_error(TUMOR, mask, truth)], []
            for _ in range(CLICKS):
                value, voxel = next_click(mask, truth, spacing)
                points[names[value]].append([int(index) for index in voxel])
                mask, took = timed("tumor_clicks", patient, points)
                errors.append(_error(TUMOR, mask, truth))
                seconds.append(took)
            cases[patient.id] = {"errors": errors, "full_seconds": full, "click_seconds": seconds}
    del cases[warm_up.id]
    errors = np.array([case["errors"] for case in cases.values()])
    shares = np.array([np.divide(case["click_seconds"], case["full_seconds"]) for case in cases.values()])
    figures = [
        figure("share of the mean error removed", 1 - errors[:, -1].mean() / errors[:, 0].mean(), least=0.25),
        figure("mean share of a case's error removed", np.mean(1 - errors[:, -1] / errors[:, 0])),
        figure("clicks that made it worse", np.count_nonzero(np.diff(errors) > 0)),
        figure("slowest click, as a share of its case's full request", shares.max(), most=0.2),
        figure("mean click, the same", shares.mean()),
    ]
    return {"figures": figures, "cases": cases}


def next_sample(bench: Bench) -> Result:
    """5,000 gliomas, a fifth of them labelled, while the server drafts ahead. They are links to the pool's files."""
    studies, pool = bench.fresh("next-sample"), bench.gliomas("pool")
    (studies / "labels/final").mkdir(parents=True)
    for number in range(5000):
        patient, folder = pool[number % len(pool)], studies / f"p{number}"
        folder.mkdir()
        for scan in patient.scans:
            (folder / scan.name.replace(patient.id, folder.name)).symlink_to(scan)
        if number < 1000:
            (studies / f"labels/final/p{number}.nii.gz").symlink_to(patient.label)
    figures = []
    with Server(studies, bench.fresh("client"), draft_ahead="true") as server:

        def measure(state: str, strategy: str, count: int, pause: float) -> None:
            picks, drafts = [], []
            for _ in range(count):
                time.sleep(pause)
                started = time.monotonic()
                case = server.client.next_sample(strategy, {})["id"]
                picks.append(time.monotonic() - started)
                if pause > 1:
                    server.client.infer("tumor", case, AS_SLICER)
                    drafts.append(time.monotonic() - started - picks[-1])
            most = 200 if strategy == "auto" else None
            figures.append(figure(f"{strategy}, {state}: median ms", 1000 * np.median(picks)))
            figures.append(figure(f"{strategy}, {state}: slowest ms", 1000 * max(picks), most=most))
            figures.extend([figure(f"{strategy}, {state}: slowest draft, ms", 1000 * max(drafts))] if drafts else [])

        time.sleep(20)
        measure("a new folder", "auto", 6, 10)
        measure("a new folder", "random", 6, 0.5)
        _as_if_all_were_assessed(studies)
        time.sleep(15)
        for strategy in ("auto", "uncertainty", "diversity", "random"):
            measure("all scored", strategy, 20, 0.5)
    return {"figures": figures}


def _as_if_all_were_assessed(studies: Path) -> None:
    """Scoring them all would take hours. The time of a pick does not depend on the scores' values."""
    workspace, random = Workspace(studies), np.random.default_rng(0)
    cases = workspace.studies.at_hand.cases
    real = [one for one in workspace.assessments.of_all(cases).values() if one.features and one.version]
    with workspace.database.writing() as connection:
        for case in cases.values():
            one = real[random.integers(len(real))]
            features = np.frombuffer(one.features, np.float32)
            features = features + random.normal(0, 0.1, features.size).astype(np.float32)
            row = one._replace(features=features.tobytes(), uncertainty=random.uniform(0.05, 0.5))
            connection.execute("REPLACE INTO assessments VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (case.id, case.stamp, *row))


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
