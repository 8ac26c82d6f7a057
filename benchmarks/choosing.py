"""Which strategy gains most from a few labels, when a team starts from a starter that does not know its scans.

A run takes a fixed number of steps of the product's own fine-tuning, and is scored half-way from the starter's weights.
The starter's scores choose all the labels, as they do until a version is promoted. No test patient takes part.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pools
from bench import Bench
from figures import Result, figure
from harness import dice
from vessel_tumor.active_learning.features import features_of
from vessel_tumor.active_learning.ranking import coverage_gain, worth_by
from vessel_tumor.active_learning.strategies import DEFAULT_STRATEGY
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.distillation import Teacher
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.learning.training import Trainer
from vessel_tumor.store.models.versions import Version
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.candidate import CAUTIOUS
from vessel_tumor.training.examples import Example
from vessel_tumor.training.folds import blend
from vessel_tumor.training.plan import recipe_going_on_from

STRATEGIES = ("random", "auto", "uncertainty", "diversity")
FEW, MANY, STEPS, FOLDS = 4, 8, 400, 3


class Assessed(NamedTuple):
    """What the starter makes of a patient."""

    expected_error: float
    features: list[float]
    dice: float


def assessed_pool(bench: Bench, examples: Mapping[str, Example] | None = None) -> dict[str, Assessed]:
    """Return the starter's view of each patient of the low-grade pool. It is kept for later parts."""
    starter = bench.starter(TUMOR)
    path = bench.folder / f"low-grade pool, by {starter.id}.json"
    if not path.exists():
        model, found = model_of(starter, device_named("auto")), {}
        for name, example in (examples or bench.examples(TUMOR, pools.low_grade(bench.data, "pool"))).items():
            bench.require_unseen(starter, example)
            scan, prediction = example.scan, model.segment(example.scan)
            named = zip(TUMOR.sequences, scan.channels, strict=True)
            features = features_of([None if one in scan.missing else voxels for one, voxels in named], scan.grid)
            overlap = dice(prediction.labels.voxels > 0, example.label.voxels > 0)
            found[name] = Assessed(prediction.uncertainty, features.tolist(), overlap)
        path.write_text(json.dumps(found))
    return {name: Assessed(*values) for name, values in json.loads(path.read_bytes()).items()}


def handed_out(strategy: str, pool: Mapping[str, Assessed], count: int, seed: int) -> list[str]:
    """Return the first `count` patients that a strategy would give to the annotators."""
    waiting, chosen = [str(name) for name in np.random.default_rng(seed).permutation(sorted(pool))], []
    if strategy == "random":
        return waiting[:count]
    for _ in range(count):
        features = np.array([pool[name].features for name in (*waiting, *chosen)])
        gains = coverage_gain(features[: len(waiting)], features[len(waiting) :])
        errors = np.array([pool[name].expected_error for name in waiting])
        chosen.append(waiting.pop(int(worth_by(strategy, errors, gains).argmax())))
    return chosen


def _fine_tuned(starter: Version, labelled: list[Example], steps: int, seed: int) -> Model:
    recipe = recipe_going_on_from(starter, TUMOR, TUMOR.recipes["default"])
    model, parent = (Model(TUMOR, recipe, device_named("auto"), starter.weights) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        bank = PatchBank(Path(folder), recipe, seed)
        for example in labelled:
            bank.add(prepare(example.scan, recipe.preparation), example.regions(TUMOR))
        trainer = Trainer(model, bank, seed, fine_tuning=True, teacher=Teacher(parent, TUMOR, outline_only=False))
        for step in range(steps):
            trainer.step(step / steps)
    model.load_state_dict(blend(parent.state_dict(), [model.state_dict()], CAUTIOUS))
    return model.finish()


def choosing(bench: Bench) -> Result:
    """Each third of the pool is scored in turn, with labels chosen among the other two. Finished runs are kept."""
    examples, starter = bench.examples(TUMOR, pools.low_grade(bench.data, "pool")), bench.starter(TUMOR)
    pool, steps = assessed_pool(bench, examples), round(bench.minutes(STEPS))
    scores: dict[str, dict[str, float]] = {"starter": {name: one.dice for name, one in pool.items()}}
    for strategy, count, fold in ((s, c, f) for s in STRATEGIES for c in (FEW, MANY) for f in range(FOLDS)):
        path = bench.folder / f"choosing, {strategy}, {count} labels, fold {fold}, {steps} steps.json"
        if not path.exists():
            scored = pools.SPLITS["lowgrade"]["pool"][fold::FOLDS]
            chosen = handed_out(strategy, {name: one for name, one in pool.items() if name not in scored}, count, fold)
            model = _fine_tuned(starter, [examples[name] for name in chosen], steps, fold)
            masks = ((name, model.segment(examples[name].scan).labels.voxels) for name in scored)
            path.write_text(json.dumps({name: dice(mask > 0, examples[name].label.voxels > 0) for name, mask in masks}))
        scores.setdefault(f"{strategy}, {count}", {}).update(json.loads(path.read_bytes()))
    worst = sorted(pool, key=lambda name: pool[name].dice)[: len(pool) // 10]
    means = {arm: np.mean(list(own.values())) for arm, own in scores.items()}
    lifted = {arm: np.mean([own[name] for name in worst]) for arm, own in scores.items()}
    rivals = (lifted[f"{strategy}, {MANY}"] for strategy in STRATEGIES if strategy != DEFAULT_STRATEGY)
    figures = [
        *(figure(f"Dice: {arm}", mean) for arm, mean in means.items()),
        *(figure(f"Dice of the starter's worst tenth: {arm}", mean) for arm, mean in lifted.items()),
        figure(
            "The default's lead over random with twice its labels",
            means[f"{DEFAULT_STRATEGY}, {FEW}"] - means[f"random, {MANY}"],
            least=0,
        ),
        figure("Its lead on the worst tenth", lifted[f"{DEFAULT_STRATEGY}, {MANY}"] - max(rivals), least=0),
    ]
    return {"figures": figures, "patients": scores}
