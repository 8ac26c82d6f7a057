"""Annotation replayed round by round, with the datasets' labels standing in for the annotator.

It needs 300 training runs, so the scans are coarsened and each round takes a fixed number of steps. Choosing,
suggesting, training and predicting are the product's own. No test patient takes part.
"""

import json
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from bench import Bench
from harness import glioma_split
from vessel_tumor.active_learning.features import features_of
from vessel_tumor.active_learning.ranking import coverage_gain, worth_by
from vessel_tumor.annotation.suggested_slices import doubt_per_slice, suggest
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.metrics import Overlap, mean_over_regions
from vessel_tumor.learning.model import Model, Prediction
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.learning.training import Trainer
from vessel_tumor.recipes import Recipe
from vessel_tumor.store.workspace import visiting
from vessel_tumor.tasks import TUMOR, VESSEL, Task
from vessel_tumor.training.examples import Example, labelled_cases, read_example

SEEDS = (0, 1, 2)
FULL = "full pool"
# How each arm chooses its cases, and its slices if it does not label whole volumes.
ARMS = {
    FULL: ("random", None),
    "random": ("random", None),
    "auto, suggested slices": ("auto", "suggested"),
    "random, foreground slices": ("random", "foreground"),
    "random, random slices": ("random", "random"),
    "auto, random slices": ("auto", "random"),
    "random, suggested slices": ("random", "suggested"),
    "auto": ("auto", None),
    "uncertainty": ("uncertainty", None),
    "diversity": ("diversity", None),
}
# As in nnActive, this share of a foreground-aware choice is taken from a class of the true label.
FOREGROUND_SHARE = 2 / 3


@dataclass(frozen=True)
class Setting:
    task: Task
    recipe: Recipe
    # Per round.
    steps: tuple[int, ...]
    whole_cases: tuple[int, ...]
    visits: int
    slices_per_visit: int


SETTINGS = {
    "glioma": Setting(
        TUMOR,
        TUMOR.recipes["few_labels"].changed(
            preparation={"spacing": (2.4, 2.4, 2.4)},
            augmentation={"elastic_alpha": 25, "elastic_sigma": 4, "blur": 0.75, "thickness": (2.0, 3.0)},
            optimisation={"patch": 48},
            smallest_piece=8,
            scout_step=2,
        ),
        steps=(240, 120, 120, 120, 120),
        whole_cases=(1, 1, 1, 2, 2),
        visits=4,
        slices_per_visit=4,
    ),
    "two-photon": Setting(
        VESSEL,
        VESSEL.recipes["microscopy"].changed(
            preparation={"spacing": (0.004, 0.004, 0.005)}, optimisation={"patch": 32}
        ),
        steps=(160, 80, 80, 80, 80),
        whole_cases=(1, 1, 1, 1, 1),
        visits=2,
        slices_per_visit=1,
    ),
}


def _coarsened(example: Example, recipe: Recipe) -> Example:
    """On the model's working voxels, so that a slice of the scan is a slice that the network sees."""
    fine = example.scan.grid
    step = np.maximum(1, recipe.preparation.spacing / fine.spacing)
    grid = Grid(tuple((fine.shape / step).round().astype(int).tolist()), fine.affine @ np.diag([*step, 1]))
    smoothed = (ndimage.gaussian_filter(one.astype(np.float32), (step - 1) / 3) for one in example.scan.channels)
    channels = tuple(resampled(Volume(one, fine), grid, labels=False).voxels for one in smoothed)
    return Example(Scan(channels, grid), resampled(example.label, grid, labels=True))


def examples_of(bench: Bench, name: str) -> dict[str, Example]:
    setting = SETTINGS[name]
    with visiting(bench.data / ("glioma/pool" if name == "glioma" else "twophoton")) as workspace:
        read = (
            (case.id, read_example(workspace, setting.task, case)) for case in labelled_cases(workspace, setting.task)
        )
        return {case: _coarsened(example, setting.recipe) for case, example in read}


def scored_cases(bench: Bench, name: str, seed: int) -> list[str]:
    """Each seed is scored on another third of the cases, and chooses among the rest."""
    if name == "glioma":
        return glioma_split("pool")[seed % 3 :: 3]
    return [case for case, fold in bench.two_photon_folds().items() if int(fold) == seed % 3 + 1]


class Replay:
    def __init__(self, setting: Setting, pool: dict[str, Example], arm: str, seed: int) -> None:
        self._setting, self._pool, self._arm, self._seed = setting, pool, arm, seed
        self._strategy, self._slices = ARMS[arm]
        self._random = np.random.default_rng(seed)
        # One order for all arms of a seed, so that they differ by their choices alone.
        self._shuffled = [str(case) for case in self._random.permutation(sorted(pool))]
        self._features = {case: features_of(one.scan.channels, one.scan.grid) for case, one in pool.items()}
        self._checked: dict[str, list[int]] = {case: [] for case in pool}
        self._drafts: dict[str, Prediction] = {}
        self._corrected, self._rounds = 0, 0
        torch.manual_seed(seed)
        self._model = Model(setting.task, setting.recipe, device_named("auto"), None)

    def _draft(self, case: str) -> Prediction:
        if case not in self._drafts:
            self._drafts[case] = self._model.segment(self._pool[case].scan)
        return self._drafts[case]

    def _next_case(self) -> str:
        """As in the product, a partly labelled case comes again once the others have had their turn."""
        fewest = min(map(len, self._checked.values()))
        cases = [case for case in self._shuffled if len(self._checked[case]) == fewest]
        if self._strategy == "random":
            return cases[0]
        features, waiting = np.array([self._features[case] for case in self._shuffled]), np.isin(self._shuffled, cases)
        gains, errors = coverage_gain(features[waiting], features[~waiting]), np.zeros(len(cases))
        if self._rounds and self._strategy != "diversity":
            errors = np.array([self._draft(case).uncertainty for case in cases])
        return cases[int(worth_by(self._strategy, errors, gains).argmax())]

    def _next_slices(self, case: str) -> list[int]:
        truth, count, random = self._pool[case].label.voxels, self._setting.slices_per_visit, self._random
        left = sorted(set(range(truth.shape[2])) - set(self._checked[case]))
        if not self._slices:
            return left
        if self._slices == "suggested" and self._rounds:
            labelled = sum(map(bool, self._checked.values()))
            doubt = doubt_per_slice(self._setting.task, self._draft(case).evidence, 2)
            return suggest(doubt, count, self._checked[case], labelled, random)
        chosen: list[int] = []
        for _ in range(count):
            odds = np.ones(truth.shape[2])
            # With no model yet, the annotator scrolls to the target, as the foreground-aware arm always does.
            if self._slices != "random" and random.random() < FOREGROUND_SHARE:
                odds = (truth == random.choice(np.unique(truth)[1:])).sum((0, 1)) + 1e-6
            chosen.append(int(random.choice(left, p=odds[left] / odds[left].sum())))
            left.remove(chosen[-1])
        return chosen

    def _label(self) -> None:
        setting = self._setting
        visits = setting.visits if self._slices else setting.whole_cases[self._rounds]
        if self._arm == FULL:
            visits = 0 if self._rounds else len(self._pool)
        for _ in range(visits):
            case = self._next_case()
            slices, truth = self._next_slices(case), self._pool[case].label.voxels
            draft = self._draft(case).labels.voxels if self._rounds else np.zeros_like(truth)
            self._corrected += int(np.count_nonzero((draft != truth)[..., slices]))
            self._checked[case] += slices

    def _train(self, steps: int) -> None:
        task, recipe = self._setting.task, self._setting.recipe
        with tempfile.TemporaryDirectory() as folder:
            bank = PatchBank(Path(folder), recipe, self._seed)
            for case, slices in self._checked.items():
                if slices:
                    example, checked = self._pool[case], np.zeros(self._pool[case].label.voxels.shape, bool)
                    checked[..., slices] = True
                    prepared = prepare(example.scan, recipe.preparation)
                    bank.add(prepared, example.regions(task), checked=None if checked.all() else checked)
            trainer = Trainer(self._model, bank, 100 * self._seed + self._rounds, fine_tuning=bool(self._rounds))
            for step in range(steps):
                trainer.step(step / steps)
        self._drafts.clear()

    def round(self, steps: int, scored: list[Example]) -> dict[str, float]:
        task = self._setting.task
        self._label()
        self._train(steps)
        self._rounds += 1
        masks = (Overlap.of(task, self._model.segment(one.scan).labels.voxels, one.label.voxels) for one in scored)
        slices = sum(map(len, self._checked.values()))
        return {
            "dice": float(np.mean([mean_over_regions(task, overlap.dice()) for overlap in masks])),
            "cases": sum(map(bool, self._checked.values())),
            "slices": slices,
            "share_of_slices": slices / sum(example.scan.grid.shape[2] for example in self._pool.values()),
            "voxels": self._corrected,
        }


def replayed(bench: Bench, name: str) -> dict[str, list[list[dict[str, float]]]]:
    """By arm, seed and round. A finished run is kept, and not repeated."""
    folder, examples = bench.folder / "replay", {}
    folder.mkdir(parents=True, exist_ok=True)
    setting = replace(SETTINGS[name], steps=tuple(round(bench.minutes(steps)) for steps in SETTINGS[name].steps))
    runs: dict[str, list[list[dict[str, float]]]] = {arm: [] for arm in ARMS}
    for arm, seed in ((arm, seed) for arm in ARMS for seed in SEEDS):
        path = folder / f"{name}, {arm}, seed {seed}, {sum(setting.steps)} steps.json"
        if not path.exists():
            examples = examples or examples_of(bench, name)
            scored = scored_cases(bench, name, seed)
            replay = Replay(setting, {case: one for case, one in examples.items() if case not in scored}, arm, seed)
            rounds = [replay.round(steps, [examples[case] for case in scored]) for steps in setting.steps]
            path.write_text(json.dumps(rounds))
            print(path.stem, *(f"{one['dice']:.3f}" for one in rounds), file=sys.stderr, flush=True)
        runs[arm].append(json.loads(path.read_bytes()))
    return runs
