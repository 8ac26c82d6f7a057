"""Scoring a recipe on a team's own labels: each case by a model that was trained without it."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.evaluation.evaluate import CaseScore, evaluate
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.plan import plan_training
from vessel_tumor.training.run import retrain


def assign_folds(cases: list[Case], count: int, stated: Mapping[str, str], seed: int) -> dict[str, list[Case]]:
    """Returns the folds that the user `stated` by case id, or else even and random ones. None splits a patient."""
    patients: dict[str, list[Case]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.id):
        patients[case.patient_digest()].append(case)
    if not 2 <= count <= len(patients):
        raise Refusal(
            f"Cross-validation needs from 2 folds to as many as there are labelled patients ({len(patients)})."
        )
    if not stated:
        folds: list[list[Case]] = [[] for _ in range(count)]
        shuffled = random.Random(seed).sample(list(patients.values()), len(patients))
        for visits in sorted(shuffled, key=len, reverse=True):
            min(folds, key=len).extend(visits)
        return {str(number): fold for number, fold in enumerate(folds, 1)}
    if lacking := [case.id for case in cases if case.id not in stated]:
        raise Refusal(f"The table gives no fold for {', '.join(lacking[:5])}.")
    for first, *others in patients.values():
        if apart := [case.id for case in others if stated[case.id] != stated[first.id]]:
            raise Refusal(f"{first.id} and {apart[0]} are one patient's, but the table puts them in different folds.")
    names = sorted({stated[case.id] for case in cases})
    if len(names) != count:
        raise Refusal(f"The table has {len(names)} folds, not {count}.")
    return {name: [case for case in cases if stated[case.id] == name] for name in names}


def cross_validate(
    workspace: Workspace,
    task: Task,
    folds: Mapping[str, list[Case]],
    options: TrainOptions,
    report: Callable[[str, Run], None],
    error_maps: Path | None = None,
) -> Iterator[CaseScore]:
    """Yields each case's score by its fold's model. Versions and held-out data stay as they are."""
    for fold, cases in folds.items():
        with workspace.trial(starters=options.start_from != "scratch") as trial:
            try:
                plan = plan_training(trial, task, options, without={case.id for case in cases})
                retrain(trial, task, options, partial(report, fold), hold_out=False, plan=plan)
            except Conflict as conflict:
                yield from (
                    CaseScore(case.id, skipped=f"Its fold has no model. {conflict}", fold=fold) for case in cases
                )
                continue
            for score in evaluate(trial, task, cases, trial.versions.get(task, "latest"), options.device, error_maps):
                yield replace(score, fold=fold)
