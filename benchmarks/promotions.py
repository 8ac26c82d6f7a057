"""Labels that arrive over time, retrained and promoted by the product's own rule, with what is served then scored.

The glioma parts need a starter that has seen no low-grade study. Each seed's result is kept, and not repeated.
"""

import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import nibabel as nib
import numpy as np

import pools
from bench import Bench
from choosing import assessed_pool, handed_out
from figures import Result, figure
from loop import CLASSES, Patient
from slips import FAULTS, OF_CLASSES, spoiled
from vessel_tumor.active_learning.strategies import DEFAULT_STRATEGY
from vessel_tumor.errors import Conflict
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.metrics import Overlap, as_number
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, VESSEL, Task
from vessel_tumor.training.examples import Example
from vessel_tumor.training.run import retrain

# The new hospital's scans, how many of them are labelled, and the minutes of training.
SCANS, LABELS, MINUTES = 30, 6, 3
# By number of labels: the minutes of the run that follows.
GLIOMA_ROUNDS = {1: 0.05, 2: 0.3, 4: 0.6, 8: 1, 16: 2}
TRUE_ROUNDS = {count: GLIOMA_ROUNDS[count] for count in (4, 16)}
STACK_ROUNDS = {1: 0.5, 4: 0.8, 6: 1.2}
UNLABELLED, MOST_LOST = 6, 0.01
Scores = dict[str, float]


class Team:
    """A studies folder that holds all of a team's scans from the start, and gains their labels one by one."""

    def __init__(self, bench: Bench, name: str, task: Task, patients: list[Patient], *, has_starter: bool) -> None:
        self._bench, self._task = bench, task
        studies = bench.studies(name, patients)
        self._label_files = {patient.id: next(studies.rglob(f"{patient.id}_seg.nii.gz")) for patient in patients}
        for file in self._label_files.values():
            file.unlink()
        self.workspace = Workspace(studies, starters=bench.starters if has_starter else None)
        # A server has registered a study by the time that it is labelled, to draft it.
        if (registrations := bench.folder / "registrations" / self.workspace.alignments.name).exists():
            shutil.copytree(registrations, self.workspace.alignments, dirs_exist_ok=True)

    def label(self, patient: Patient) -> None:
        self._label_files[patient.id].symlink_to(patient.label)

    def retrain(self, minutes: float, seed: int) -> Result:
        options = TrainOptions(minutes=self._bench.minutes(minutes), seed=seed)
        try:
            run = retrain(self.workspace, self._task, options, lambda _: None)
        except Conflict as refusal:
            return {"served": False, "message": str(refusal), "kept_out": []}
        skipped = [found[1] for note in run.notes if (found := re.match(r"Skipped (\S+):", note))]
        kept_out = sorted(name.rpartition("/")[2] for name in (*run.held_back, *skipped))
        return run.model_dump(include={"served", "message", "steps", "notes"}) | {"kept_out": kept_out}


def _scorer(bench: Bench, task: Task, groups: Mapping[str, list[Patient]]) -> Callable[[Version], Scores]:
    """Return a function that gives a version's mean Dice in each region, for each group of unseen patients."""

    @cache
    def examples(group: str) -> list[Example]:
        return list(bench.examples(task, groups[group]).values())

    def scores(version: Version) -> Scores:
        model, found = model_of(version, device_named("auto")), {}
        for group, example in ((name, one) for name in groups for one in examples(name)):
            bench.require_unseen(version, example)
            mask = model.segment(example.scan).labels.voxels
            overlap = Overlap.of(task, mask, example.label.voxels, outline_only=not example.has_parts(task))
            for region, dice in overlap.dice().items():
                if region in task.regions:
                    found.setdefault(f"{group} {region}", []).append(as_number(dice))
        return {name: float(np.mean(values)) for name, values in found.items()}

    return scores


def _glioma_scorer(bench: Bench) -> Callable[[Version], Scores]:
    return _scorer(bench, TUMOR, {"low-grade": bench.scored(pools.low_grade), "BraTS": bench.gliomas("test")})


def _kept(bench: Bench, name: str, work: Callable[[], Result]) -> Result:
    path = bench.folder / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(work(), indent=1))
    return json.loads(path.read_bytes())


def _starter_scores(bench: Bench, scores: Callable[[Version], Scores]) -> Scores:
    starter = bench.starter(TUMOR)
    return _kept(bench, f"scores of {starter.id}", lambda: scores(starter))


def _low_grade_pool(bench: Bench, seed: int) -> list[Patient]:
    pool = [patient for patient in pools.low_grade(bench.data, "pool") if patient.id not in pools.VALIDATION]
    return [pool[index] for index in np.random.default_rng(seed).permutation(len(pool))]


def _most_lost(changes: Iterable[tuple[Scores, Scores]]) -> float:
    return max((before[name] - after[name] for before, after in changes for name in before), default=0)


def new_hospital(bench: Bench) -> Result:
    """Six outlines, of the scans that the default strategy hands out."""
    scores, assessed = _glioma_scorer(bench), assessed_pool(bench)

    def replay(seed: int) -> Result:
        patients = {patient.id: patient for patient in _low_grade_pool(bench, seed)[:SCANS]}
        team = Team(bench, f"new-hospital-{seed}", TUMOR, list(patients.values()), has_starter=True)
        for name in handed_out(DEFAULT_STRATEGY, {name: assessed[name] for name in patients}, LABELS, seed):
            team.label(patients[name])
        return team.retrain(MINUTES, seed) | {"candidate": scores(team.workspace.versions.get(TUMOR, "latest"))}

    before = _starter_scores(bench, scores)
    runs = [_kept(bench, f"new-hospital, seed {seed}", partial(replay, seed)) for seed in range(bench.seeds)]
    served = [run["candidate"] if run["served"] else before for run in runs]

    def removed(after: list[Scores]) -> float:
        here = "low-grade whole_tumor"
        return (np.mean([one[here] for one in after]) - before[here]) / (1 - before[here])

    figures = [
        figure(f"Served, of {len(runs)} runs", sum(run["served"] for run in runs)),
        figure("Share of the error removed", removed(served), least=0.1),
        figure("The same, had every candidate been served", removed([run["candidate"] for run in runs])),
        figure("Most lost in any region", _most_lost((before, after) for after in served), most=MOST_LOST),
    ]
    return {"figures": figures, "before": before, "seeds": runs}


def _with_fault(bench: Bench, patient: Patient, fault: str, stranger: Patient) -> Patient:
    """Return the patient with a bad label. The faults of classes take a label with BraTS's values."""
    image = nib.load(patient.label)
    own, other = (np.asanyarray(one.dataobj).astype(np.uint8) for one in (image, nib.load(stranger.label)))
    voxels = spoiled(fault, own, image.header.get_zooms(), CLASSES["tumor"], other)
    path = bench.folder / f"{patient.id}, {fault}.nii.gz"
    nib.save(nib.Nifti1Image(voxels, image.affine), path)
    return replace(patient, label=path)


def _rounds(
    team: Team,
    task: Task,
    arrivals: Sequence[Patient],
    minutes: Mapping[int, float],
    scores: Callable[[Version], Scores],
    seed: int,
) -> list[Result]:
    """Retrain at each number of labels. A round whose candidate is served has that version's scores."""
    rounds = []
    for had, count in pairwise([0, *minutes]):
        for patient in arrivals[had:count]:
            team.label(patient)
        run = team.retrain(minutes[count], seed) | {"labels": count}
        rounds.append(run | {"scores": scores(team.workspace.versions.get(task))} if run["served"] else run)
    return rounds


def _promotion_figures(replays: list[list[Result]], start: list[Scores], arm: str = "") -> list[Result]:
    """`start` holds the starter's scores, if there is a starter. `arm` begins each figure's name."""
    served = [[*start, *(run["scores"] for run in rounds if run["served"])] for rounds in replays]
    # Small losses must not add up, so each version is compared with every one before it.
    changes = [(before, after) for one in served for place, after in enumerate(one) for before in one[:place]]
    return [
        figure(
            f"{arm}Promotions over a served version, in {len(replays)} replays", sum(len(one[1:]) for one in served)
        ),
        figure(f"{arm}Most lost in any region", _most_lost(changes), most=MOST_LOST),
        *(
            figure(
                f"{arm}Mean gain at the end: {name}", np.mean([one[-1][name] - one[0][name] for one in served if one])
            )
            for name in next(one[0] for one in served if one)
        ),
    ]


def _arrivals(bench: Bench, seed: int) -> tuple[list[Patient], dict[str, tuple[str, Patient]], list[Patient]]:
    """Return 16 patients in random order; for one in each four, a fault and a stranger; and some unlabelled ones."""
    random, outlined, classed = np.random.default_rng(seed), _low_grade_pool(bench, seed), bench.gliomas("pool")
    classed = [classed[index] for index in random.permutation(len(classed))]
    arrivals, faults = [], {}
    for fault in np.roll(FAULTS, seed).tolist():
        four = [classed.pop(), outlined.pop(), outlined.pop(), outlined.pop()]
        faults[four[0 if fault in OF_CLASSES else 1].id] = fault, outlined.pop()
        arrivals += [four[index] for index in random.permutation(len(four))]
    return arrivals, faults, outlined[:UNLABELLED]


def _kept_out(runs: list[Result]) -> list[Result]:
    """Count the labels that the last round of each replay did not train on, of the bad ones and of the true ones."""
    counts = Counter(run["faults"].get(name, "true") for run in runs for name in run["rounds"][-1]["kept_out"])
    return [figure(f"Kept out of training: {name}", counts[name]) for name in (*FAULTS, "true")]


def bad_labels(bench: Bench) -> Result:
    """1 to 16 labels from both pools, none reviewed. In one arm all are true, and in the other one in four is bad."""
    scores = _glioma_scorer(bench)

    def replay(arm: str, seed: int) -> Result:
        patients, faults, unlabelled = _arrivals(bench, seed)
        faults, minutes = (faults, GLIOMA_ROUNDS) if arm == "bad" else ({}, TRUE_ROUNDS)
        arrivals = [_with_fault(bench, one, *faults[one.id]) if one.id in faults else one for one in patients]
        team = Team(bench, f"{arm}-labels-{seed}", TUMOR, [*patients, *unlabelled], has_starter=True)
        rounds = _rounds(team, TUMOR, arrivals, minutes, scores, seed)
        return {"faults": {name: fault for name, (fault, _) in faults.items()}, "rounds": rounds}

    before = _starter_scores(bench, scores)
    arms = {
        arm: [_kept(bench, f"{arm}-labels, seed {seed}", partial(replay, arm, seed)) for seed in range(bench.seeds)]
        for arm in ("bad", "true")
    }
    figures = [
        one
        for arm, runs in arms.items()
        for one in _promotion_figures([run["rounds"] for run in runs], [before], f"With {arm} labels. ")
    ]
    return {"figures": [*figures, *_kept_out(arms["bad"])], "before": before, "seeds": arms}


def two_photon_promotions(bench: Bench) -> Result:
    """1 to 6 stacks, with no starter. Each of the three folds is scored in turn."""
    folder, folds = bench.data / "twophoton", bench.two_photon_folds()
    stacks = [Patient(name, [folder / f"{name}.nii.gz"], folder / f"labels/final/{name}.nii.gz") for name in folds]

    def replay(fold: str) -> Result:
        scores = _scorer(bench, VESSEL, {"stacks": [stack for stack in stacks if folds[stack.id] == fold]})
        own = [stack for stack in stacks if folds[stack.id] != fold]
        arrivals = [own[index] for index in np.random.default_rng(int(fold)).permutation(len(own))]
        team = Team(bench, f"two-photon-promotions-{fold}", VESSEL, own, has_starter=False)
        return {"rounds": _rounds(team, VESSEL, arrivals, STACK_ROUNDS, scores, int(fold))}

    names = sorted(set(folds.values()))
    runs = [_kept(bench, f"two-photon-promotions, fold {fold}", partial(replay, fold)) for fold in names]
    return {"figures": _promotion_figures([run["rounds"] for run in runs], []), "folds": runs}
