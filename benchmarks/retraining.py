"""Retraining through the product's own rule: what a new hospital gains, what others lose, and which slips are seen."""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import pools
from bench import Bench
from figures import Result, figure
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.appearance import oddities, traits_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.metrics import Overlap, as_number
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace, visiting
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import Example, labelled_cases, read_example
from vessel_tumor.training.run import retrain
from vessel_tumor.training.slips import slip_in

LABELS, UNLABELLED, MINUTES = 6, 6, 5
SHIFT_MM = 10


def _examples(bench: Bench, name: str, patients: list[pools.Patient]) -> list[Example]:
    with visiting(bench.studies(name, patients)) as workspace:
        return [read_example(workspace, TUMOR, case) for case in labelled_cases(workspace, TUMOR)]


def _mean_dice(bench: Bench, version: Version, examples: list[Example], regions: list[str]) -> dict[str, float]:
    model, scores = model_of(version, device_named("auto")), []
    for example in examples:
        bench.require_unseen(version, example)
        mask = model.segment(example.scan).labels.voxels
        scores.append(Overlap.of(TUMOR, mask, example.label.voxels, outline_only=not example.has_parts(TUMOR)).dice())
    return {region: float(np.mean([as_number(one[region]) for one in scores])) for region in regions}


def _retrained(bench: Bench, seed: int) -> tuple[Version, Result]:
    """Train once on some of the low-grade pool's outlines. Return the candidate, and the run's record."""
    pool = [patient for patient in pools.low_grade(bench.data, "pool") if patient.id not in pools.VALIDATION]
    chosen = [pool[index] for index in np.random.default_rng(seed).permutation(len(pool))[: LABELS + UNLABELLED]]
    studies = bench.studies(f"new-hospital-{seed}", chosen)
    for patient in chosen[LABELS:]:
        next(studies.rglob(f"{patient.id}_seg.nii.gz")).unlink()
    workspace = Workspace(studies, starters=bench.starters)
    run = retrain(workspace, TUMOR, TrainOptions(minutes=bench.minutes(MINUTES), seed=seed), lambda _: None)
    return workspace.versions.get(TUMOR, "latest"), run.model_dump(include={"served", "message", "steps", "notes"})


def new_hospital(bench: Bench) -> Result:
    """Six outlines, with a starter that has seen no low-grade study. Each seed's result is kept, and not repeated."""
    here = _examples(bench, "here", bench.scored(pools.low_grade))
    elsewhere = _examples(bench, "elsewhere", bench.gliomas("test"))

    def scores(version: Version) -> dict[str, float]:
        own = _mean_dice(bench, version, here, ["whole_tumor"])["whole_tumor"]
        return {"here": own} | _mean_dice(bench, version, elsewhere, list(TUMOR.regions))

    before, runs = scores(bench.starter(TUMOR)), []
    for seed in range(bench.seeds):
        path = bench.folder / f"new-hospital, seed {seed}.json"
        if not path.exists():
            candidate, record = _retrained(bench, seed)
            path.write_text(json.dumps(record | {"candidate": scores(candidate)}))
        runs.append(json.loads(path.read_bytes()))
    after = [run["candidate"] if run["served"] else before for run in runs]
    removed = (np.mean([one["here"] for one in after]) - before["here"]) / (1 - before["here"])
    figures = [
        figure(f"Served, of {len(runs)} runs", sum(run["served"] for run in runs)),
        figure("Share of the error removed", removed, least=0.1),
        figure("Most lost in any region", max(before[name] - one[name] for one in after for name in before), most=0.01),
    ]
    return {"figures": figures, "before": before, "seeds": runs}


def _spoiled(example: Example, stranger: Example) -> Iterator[tuple[str, np.ndarray]]:
    label = example.label.voxels
    yield "shifted", np.roll(label, round(SHIFT_MM / example.scan.grid.spacing[1]), axis=1)
    centred = stranger.label.grid.affine.copy()
    centred[:3, 3] += _centre(example) - _centre(stranger)
    moved = Volume(stranger.label.voxels, replace(stranger.label.grid, affine=centred))
    yield "another patient's", resampled(moved, example.label.grid, labels=True).voxels
    if example.has_parts(TUMOR):
        yield "edema left out", label * (label != TUMOR.labels["edema"])
        yield "edema and enhancing swapped", np.array([0, 1, 3, 2], np.uint8)[label]


def _centre(example: Example) -> np.ndarray:
    return (example.scan.grid.affine @ [*np.argwhere(example.scan.tissue).mean(0), 1])[:3]


def slips(bench: Bench) -> Result:
    """The share of true labels, and of spoiled ones, that a run from the starter would hold back for review."""
    starter = bench.starter(TUMOR)
    model, held = model_of(starter, device_named("auto")), {}
    for kind in (pools.gliomas, pools.low_grade):
        examples = _examples(bench, "slips", bench.scored(kind))
        for example, stranger in zip(examples, [*examples[1:], examples[0]], strict=True):
            bench.require_unseen(starter, example)
            prediction = model.segment(example.scan)
            is_judged = not oddities(traits_of(TUMOR, example.scan), starter.card.appearance or {})
            for name, voxels in [("true", example.label.voxels), *_spoiled(example, stranger)]:
                spoiled = replace(example, label=Volume(voxels, example.label.grid))
                held.setdefault(name, []).append(slip_in(TUMOR, spoiled, prediction) if is_judged else None)
    figures = [figure(f"{name}, of {len(why)}", sum(map(bool, why))) for name, why in held.items()]
    return {"figures": figures, "reasons": held}
