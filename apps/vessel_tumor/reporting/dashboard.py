"""What a team's lead sees: each case's state, and each model's versions."""

from collections.abc import Iterator
from typing import Any

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.names import title_of
from vessel_tumor.learning.metrics import scored_names
from vessel_tumor.reporting.team import Row, effort
from vessel_tumor.store.labels.record import APPROVED, FLAGGED, author_of
from vessel_tumor.store.labels.tags import PARTIAL
from vessel_tumor.store.models.versions import STARTER, VersionStore
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

STATES = ("unlabelled", "reserved", "partly labelled", "labelled", APPROVED, FLAGGED)
UNLABELLED, RESERVED, PARTLY, LABELLED = STATES[:4]


def standing(workspace: Workspace) -> dict[str, Any]:
    efforts = list(effort(workspace))
    models = [
        {
            "name": task.name,
            "classes": {name: title_of(name) for name in scored_names(task, outline_only=False)},
            "served": workspace.versions.served_id(task),
            "previous": workspace.versions.previous_id(task),
            "versions": list(_versions(workspace.versions, task)),
            "effort": [row["share_changed"] for row in efforts if row["model"] == task.name],
        }
        for task in workspace.tasks.all().values()
    ]
    return {"states": STATES, "cases": list(_cases(workspace)), "models": models}


def _cases(workspace: Workspace) -> Iterator[Row]:
    cases, infos = workspace.studies.catalog.cases, workspace.labels.all_info()
    counted, verdicts = workspace.reviews.counted(cases.values()), workspace.reviews.verdicts()
    flagged = {case_id: tag for (case_id, tag), verdict in verdicts.items() if verdict == FLAGGED}
    reserved = workspace.reservations.current()
    for case_id, case in cases.items():
        state, tag = UNLABELLED, ""
        if label := counted.get(case_id):
            tag = label.tag
            state = APPROVED if (case_id, tag) in verdicts else PARTLY if tag == PARTIAL else LABELLED
        elif case_id in flagged:
            state, tag = FLAGGED, flagged[case_id]
        annotator = author_of(infos.get((case_id, tag), {}))
        if case_id in reserved and state in (UNLABELLED, PARTLY, FLAGGED):
            state, annotator = RESERVED, reserved[case_id].annotator
        yield {"case": case_id, "model": case.task.name, "state": state, "annotator": annotator}


def _versions(versions: VersionStore, task: Task) -> Iterator[Row]:
    """A damaged card must not hide the others: that is when a rollback is needed."""
    for name in (*([STARTER] if versions.starter(task) else []), *versions.trained_ids(task)):
        try:
            card = versions.get(task, name).card
        except Refusal as refusal:
            yield {"id": name, "scores": {}, "notes": [str(refusal)]}
        else:
            counts = {"labels": len(card.trained_on), "held_out": len(card.scored_on)}
            yield card.model_dump(include={"id", "created", "started_from", "scores", "notes"}) | counts


def training(workspace: Workspace) -> list[Row]:
    """Each model's latest run, the most recently active first."""
    runs, alive = workspace.runs.latest(), workspace.runs.in_progress()
    return [
        {"model": name, "running": alive and run.status == "RUNNING", "progress": run.progress, "line": run.line()}
        for name, run in runs.items()
    ]
