"""Defining tasks and classes."""

import argparse
from collections import Counter
from dataclasses import replace

from vessel_tumor.cli.shared import Commands, open_workspace, operator, studies, visit_workspace
from vessel_tumor.cli.terminal import print_table, printable
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.classes import meaning_of
from vessel_tumor.imaging.names import UNKNOWN, sequence_named
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.labels.tags import FINAL
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.tasks.editing import new_task, with_class, with_setting

# How many of the label files that come with a new task's cases are read, to see whose they are.
LABELS_TRIED = 8


def _listed(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _sequence(text: str) -> str:
    return text.lower() if (usual := sequence_named(text)) == UNKNOWN else usual


def _cases_taken(workspace: Workspace, task: Task) -> list[Case]:
    """Return the cases that would pass to a new task. Raise if another task claims one of them too."""
    catalog = workspace.studies.refresh()
    assignment = replace(catalog.assignment, tasks={**workspace.tasks.all(), task.name: task})
    taken = []
    for case in catalog.cases.values():
        # A case holds only the sequences that its present task uses, and its group of files holds all.
        sequences = catalog.groups.get(case.id, case).sequences
        try:
            if assignment.task_of(case.id, sequences) is task:
                taken.append(case)
        except Refusal:
            raise Conflict(f"{case.id} is claimed by the task {case.task.name}. Give other --cases.") from None
    return taken


def _label_fault(workspace: Workspace, case: Case) -> str | None:
    try:
        workspace.labels.read(case)
    except Refusal as refusal:
        return str(refusal)
    return None


def _require_no_label_lost(workspace: Workspace, task: Task, cases: list[Case]) -> None:
    """Raise if a label that came with one of the cases is usable now, and would not be for the new task."""
    labelled = workspace.labels.find(cases, FINAL)
    for case in [case for case in cases if case.id in labelled][:LABELS_TRIED]:
        if (fault := _label_fault(workspace, replace(case, task=task))) and not _label_fault(workspace, case):
            raise Conflict(
                f"{case.id} came with a {case.task.name} label, which the task {task.name} could not use: {fault} "
                "Or give other --cases, or move that label away."
            )


def define(args: argparse.Namespace) -> int:
    task = new_task(args.name, [*map(_sequence, args.sequences)], args.labels, args.cases, args.method)
    workspace = open_workspace(args)
    if task.name in workspace.tasks.all():
        raise Conflict(f"There is already a task {task.name}. Edit its file, or give another name.")
    workspace.catch_up()
    _require_no_label_lost(workspace, task, _cases_taken(workspace, task))
    workspace.tasks.write(task)
    workspace.audit.record(operator(), "defined task", task.name)
    workspace.catch_up()
    catalog = workspace.studies.refresh()
    claimed = [case for case in catalog.cases.values() if task.claims(case.id)]
    others = [case.id for case in claimed if case.task is not task]
    print(printable(f"{workspace.tasks.path_of(task.name)} defines the task {task.name}, and may be edited."))
    print(f"It has {len(claimed) - len(others)} cases. `vessel-tumor check` lists the cases with their tasks.")
    if labelled := workspace.labels.find((case for case in claimed if case.task is task), FINAL):
        values = ", ".join(f"{value} {name}" for name, value in task.labels.items())
        print(f"{len(labelled)} of them came with a label. Values that have no names are read as {values}.")
    if others:
        reason = "match --cases, but lack its sequences or have labels of another task"
        print(printable(f"{len(others)} more {reason}, such as {others[0]}."))
    return 0


def add_label(args: argparse.Namespace) -> int:
    workspace = open_workspace(args)
    before = workspace.tasks.named(args.name)
    task = with_class(before, args.label)
    workspace.tasks.write(task)
    workspace.audit.record(operator(), "added class", task.name, args.label)
    print(printable(f"{workspace.tasks.path_of(task.name)} gives {args.label} the value {task.labels[args.label]}."))
    print("Earlier labels say nothing of it. Label it in a case, and train.")
    if earlier := meaning_of(before, args.label):
        print(f"Until now, that was another name for {earlier}. A segment so named now means the new class.")
    return 0


def _describe_validation(workspace: Workspace, task: Task) -> str:
    from vessel_tumor.training.promotion import FEWEST_PATIENTS

    cases = [case for case in workspace.studies.refresh().cases.values() if case.task is task]
    chosen = [case for case in cases if task.validates_on(case.id)]
    labelled = workspace.reviews.counted(chosen)
    patients = {case.patient_digest() for case in chosen if case.id in labelled}
    found = f"The validation set has {len(chosen)} cases, with labels of {len(patients)} patients."
    if len(patients) < FEWEST_PATIENTS:
        return f"{found} No version can replace the served one by itself until it has {FEWEST_PATIENTS}."
    return found


def set_promotion(args: argparse.Namespace) -> int:
    workspace = open_workspace(args)
    task = before = workspace.tasks.named(args.name)
    if args.validation is not None:
        task = with_setting(task, "validation", args.validation)
    if args.approval:
        task = with_setting(task, "approval", args.approval == "on")
    if task is not before:
        workspace.tasks.write(task)
        workspace.audit.record(
            operator(), "changed promotion", task.name, f"approval {'on' if task.approval else 'off'}"
        )
    print(_describe_validation(workspace, task) if task.validation else "There is no fixed validation set.")
    print("Every promotion waits for an admin." if task.approval else "A better version is served by itself.")
    return 0


def list_tasks(args: argparse.Namespace) -> int:
    with visit_workspace(args) as workspace:
        counts = Counter(case.task.name for case in workspace.studies.catalog.cases.values())
        rows = [
            [name, task.method, " ".join(task.sequences), " ".join(task.labels), counts[name]]
            for name, task in workspace.tasks.all().items()
        ]
    print_table([["task", "method", "sequences", "classes", "cases"], *rows])
    return 0


def register(commands: Commands) -> None:
    task = commands.add_parser("task", help="define a task, add a class, or list the tasks")
    actions = task.add_subparsers(required=True, metavar="ACTION")

    command = actions.add_parser("new", parents=[studies], help="write the file of a new task")
    command.add_argument("name", metavar="NAME")
    command.add_argument("--sequences", type=_listed, required=True, help="such as t1c, or flair,t2")
    command.add_argument("--labels", type=_listed, required=True, help="its classes, such as artery,vein")
    command.add_argument(
        "--cases",
        action="append",
        required=True,
        metavar="GLOB",
        help="its cases' ids, such as 'sub-*'; may be repeated",
    )
    command.add_argument("--method", choices=["nnret", "uur_cgan"], help="default: uur_cgan for tof, else nnret")
    command.set_defaults(run=define)

    command = actions.add_parser("add-label", parents=[studies], help="add a class to a task")
    command.add_argument("name", metavar="TASK")
    command.add_argument("label", metavar="CLASS")
    command.set_defaults(run=add_label)

    command = actions.add_parser("promotion", parents=[studies], help="show or set how a task's versions are promoted")
    command.add_argument("name", metavar="TASK")
    command.add_argument("--validation", nargs="*", metavar="GLOB", help="the ids of a fixed validation set, or none")
    command.add_argument("--approval", choices=["on", "off"], help="whether every promotion waits for an admin")
    command.set_defaults(run=set_promotion)

    command = actions.add_parser("list", parents=[studies], help="list the tasks")
    command.set_defaults(run=list_tasks)
