"""What the benchmark's parts share: the scans, and training and scoring through the product's own workflows."""

import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pools
from figures import Result
from harness import SCANS, glioma_split, unpack
from loop import ANGIOGRAMS, Patient, angiogram
from vessel_tumor.cli.evaluation_tables import evaluation_record
from vessel_tumor.evaluation.evaluate import CaseScore, evaluate
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.models.versions import SHIPPED_STARTERS, Version
from vessel_tumor.store.workspace import Workspace, visiting
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import Example, labelled_cases, read_example
from vessel_tumor.training.plan import plan_training
from vessel_tumor.training.run import retrain

GRADES = {name: "low grade" if name in glioma_split("low_grade") else "high grade" for name in glioma_split("test")}


@dataclass(frozen=True)
class Trained:
    version: Version
    # Seconds, and Dice of the outermost region on the latest training patches.
    curve: list[tuple[float, float]]

    def record(self) -> Result:
        card = self.version.card
        return {
            "steps": card.steps,
            "batch": card.recipe.optimisation.batch,
            "seconds": card.seconds,
            "cases": len(card.trained_on),
            "notes": card.notes,
            "held_out": card.scores,
            "curve": self.curve,
        }


class Bench:
    def __init__(
        self,
        folder: Path,
        time_factor: float,
        starters: Path = SHIPPED_STARTERS,
        *,
        validate: bool = False,
        seeds: int = 5,
        minutes: float | None = None,
        data: Path | None = None,
    ) -> None:
        """`minutes` takes the place of every training budget. `data` holds scans that are already unpacked."""
        self._validate, self.seeds, self._minutes, self._data = validate, seeds, minutes, data
        self.folder, self._time_factor, self.starters = folder.resolve(), time_factor, starters

    def minutes(self, stated: float) -> float:
        return self._minutes or stated * self._time_factor

    @cached_property
    def data(self) -> Path:
        if self._data:
            return self._data.resolve()
        data = self.folder / "data"
        if not (data / "unpacked").exists():
            (unpack(data) / "unpacked").touch()
        return data

    def gliomas(self, split: str) -> list[Patient]:
        return pools.gliomas(self.data, split)

    def scored(self, kind: Callable[[Path, str], list[Patient]]) -> list[Patient]:
        """The test patients of that kind or, while settings are compared, those of the validation part."""
        if self._validate:
            return [patient for patient in kind(self.data, "pool") if patient.id in pools.VALIDATION]
        return kind(self.data, "test")

    def angiograms(self) -> list[Patient]:
        return [angiogram(self.data, name) for name in ANGIOGRAMS]

    def two_photon_folds(self) -> dict[str, str]:
        folds = json.loads((SCANS / "splits.json").read_bytes())["twophoton_folds"]
        return {name: str(number) for number, names in enumerate(folds, 1) for name in names}

    def fresh(self, name: str) -> Path:
        folder = self.folder / "runs" / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder

    def studies(self, name: str, patients: list[Patient]) -> Path:
        return pools.link(self.fresh(name), patients)

    def train(
        self,
        name: str,
        task: Task,
        patients: list[Patient],
        minutes: float,
        *,
        parent: Version | None = None,
        hold_out: bool = True,
        recipe: str = "default",
        **switches: Any,
    ) -> Trained:
        """The recipe with `switches` changed, from scratch or from a `parent`. No starter takes part."""
        workspace, curve = Workspace(self.studies(name, patients), starters=None), []
        options = TrainOptions(minutes=self.minutes(minutes), start_from="scratch", recipe=recipe)
        plan = plan_training(workspace, task, options)
        plan = replace(plan, recipe=plan.recipe.changed(**switches), parent=parent)
        retrain(workspace, task, options, lambda run: note_progress(curve, run), hold_out=hold_out, plan=plan)
        trained = Trained(workspace.versions.get(task, "latest"), curve)
        announce(name, trained.record())
        return trained

    def starter(self, task: Task) -> Version:
        return Workspace(self.fresh("starter"), starters=self.starters).versions.get(task, "starter")

    def examples(self, task: Task, patients: list[Patient]) -> dict[str, Example]:
        """By patient, as training reads them. The registrations are kept for later parts."""
        workspace = Workspace(self.studies("examples", patients), self.folder / "registrations", starters=None)
        cases = labelled_cases(workspace, task)
        return {case.id.rpartition("/")[2]: read_example(workspace, task, case) for case in cases}

    def require_unseen(self, version: Version, example: Example) -> None:
        if version.card.has_seen(example.digests):
            raise RuntimeError(f"{version.id} was trained on a scored patient. Build one with --validate.")

    def trained(self, name: str, task: Task) -> Version:
        """The version that an earlier part trained."""
        return Workspace(self.folder / "runs" / name, starters=None).versions.get(task, "latest")

    def result(self, part: str) -> Result | None:
        """None if that part has not been run."""
        path = self.folder / f"{part}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def score(self, name: str, task: Task, version: Version, patients: list[Patient]) -> Result:
        """As `vessel-tumor evaluate --json` gives it. The error maps are kept beside the results."""
        with visiting(self.studies(f"{name}-scored", patients)) as workspace:
            cases, maps = labelled_cases(workspace, task), self.folder / "error-maps" / name
            scores = [announced(score) for score in evaluate(workspace, task, cases, version, "auto", maps)]
        if unfit := [score.case for score in scores if score.skipped or score.trained_on]:
            raise RuntimeError(f"{name}: {unfit} were skipped or trained on")
        return evaluation_record(task, scores, {case.id: GRADES[case.id] for case in cases if case.id in GRADES})


def announce(name: str, result: Result) -> None:
    """Print a result at once, so that a part that is cut short leaves what it had measured."""
    print(f"{name}: {json.dumps(result)}", file=sys.stderr, flush=True)


def announced(score: CaseScore) -> CaseScore:
    announce(score.case, score.dice)
    return score


def note_progress(curve: list[tuple[float, float]], run: Run) -> None:
    if run.message == "Training":
        curve.append((run.seconds, round(next(iter(run.training_dice.values())), 3)))
