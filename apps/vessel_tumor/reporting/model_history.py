"""A task's versions, each beside the one it was compared with, and its latest training run."""

import re
from collections.abc import Collection, Iterator, Mapping
from statistics import fmean
from typing import Any

from vessel_tumor.errors import SystemFault
from vessel_tumor.learning.metrics import as_number
from vessel_tumor.store.models.cards import Card, Comparison, PatientScores
from vessel_tumor.store.models.runs import AWAITS_ADMIN, NOT_SERVED, NOW_SERVED, Run
from vessel_tumor.store.models.versions import STARTER, VersionStore
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

Row = dict[str, Any]
# By region or class: the rival's Dice, and the version's own.
Pairs = dict[str, tuple[float, float]]
# What a run's message says of its version, which a promotion or a rollback can make untrue.
SERVING_CLAIM = re.compile(rf"(\S+) is ({NOW_SERVED}|{NOT_SERVED})\.")


def version_rows(versions: VersionStore, task: Task, case_ids: Collection[str]) -> Iterator[Row]:
    """Yield a task's versions, also beside a damaged card: that is when a rollback is needed."""
    served = versions.served_id(task)
    for name in (*([STARTER] if versions.starter(task) else []), *versions.trained_ids(task)):
        try:
            card = versions.get(task, name).card
        except SystemFault as fault:
            yield {"id": name, "scores": {}, "notes": [str(fault)]}
            continue
        rival = card.comparison and card.comparison.rival
        yield card.model_dump(include={"id", "created", "started_from", "scores", "notes"}) | {
            "labels": len(card.trained_on),
            "held_out": len(card.scored_on),
            "comparison": card.comparison and _comparison(task, card, card.comparison, case_ids),
            "earned": rival == served and any(note.endswith(AWAITS_ADMIN) for note in card.notes),
        }


def _comparison(task: Task, card: Card, comparison: Comparison, case_ids: Collection[str]) -> Row:
    """Return the paired Dice of each patient, and its mean over them, as the promotion rule takes it."""
    patients = comparison.patients
    # An older card has only the Dice of all its patients' voxels together.
    each = list(patients.values()) or [PatientScores(rival=comparison.scores, own=card.scores)]
    parts = list(map(_pairs, each))
    names = dict.fromkeys(name for pairs in parts for name in pairs)
    # A card outlives a deleted patient, and an imported one has another server's case ids.
    known = () if card.imported_as else case_ids
    return {
        "rival": comparison.rival,
        "mean": _mean([mean for scores in each if (mean := _mean_over_regions(task, scores))]),
        "dice": {name: _mean([pairs[name] for pairs in parts if name in pairs]) for name in names},
        "patients": [
            {"case": name if name in known else None, "mean": _mean_over_regions(task, scores), "dice": _pairs(scores)}
            for name, scores in patients.items()
        ],
    }


def _pairs(scores: PatientScores) -> Pairs:
    return {
        name: (as_number(scores.rival[name]), as_number(own))
        for name, own in scores.own.items()
        if name in scores.rival
    }


def _mean_over_regions(task: Task, scores: PatientScores) -> tuple[float, float] | None:
    pairs = _pairs(scores)
    return _mean([pairs[name] for name in task.regions if name in pairs and name not in scores.unmarked])


def _mean(pairs: list[tuple[float, float]]) -> tuple[float, float] | None:
    return (fmean(rival for rival, _ in pairs), fmean(own for _, own in pairs)) if pairs else None


def run_rows(workspace: Workspace, jobs: Mapping[str, bool]) -> list[Row]:
    """Return each model's latest run as it stands now, the most recently active first.

    `jobs` gives the models that the server is to train, in order, each with whether its trainer has reported yet.
    """
    runs, (first, *queued) = workspace.runs.current(), jobs or [""]
    if first and not jobs[first]:
        runs = {first: Run()} | {name: run for name, run in runs.items() if name != first}
    tasks, rows = workspace.tasks.all(), list[Row]()
    for name, run in runs.items():
        served = workspace.versions.served_id(tasks[name]) if name in tasks else None
        line = run.line() if run.status == "RUNNING" else _in_hindsight(run.message, served)
        rows.append({"model": name, "status": run.status, "progress": run.progress, "line": line, "notes": run.notes})
    return rows + [{"model": name, "status": "QUEUED"} for name in queued]


def _in_hindsight(message: str, served: str | None) -> str:
    """Return a run's message, put right if another version is served than when it ended."""
    if not (claim := SERVING_CLAIM.search(message)) or (claim[1] == served) == (claim[2] == NOW_SERVED):
        return message
    since = "has been promoted since" if claim[1] == served else f"was served then, but {served} is now"
    verdict = message[claim.end() :]
    return f"{message[: claim.start()]}{claim[1]} {since}." + (f" The verdict then:{verdict}" if verdict else "")
