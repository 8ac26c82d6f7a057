"""Training and evaluating without a server."""

import argparse
import json
import time
from pathlib import Path

from vessel_tumor.cli.shared import (
    Commands,
    chosen_version,
    open_workspace,
    predicting,
    processes,
    relaunch_in_parallel,
    running,
    studies,
)
from vessel_tumor.cli.terminal import ProgressBar, printable, with_progress
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.locations import require_safe_place
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.models.versions import starters_named
from vessel_tumor.store.workspace import Workspace, visiting


def _current_workspace(args: argparse.Namespace) -> Workspace:
    workspace = open_workspace(args)
    workspace.catch_up()
    return workspace


def train(args: argparse.Namespace) -> int:
    started = time.monotonic()
    from vessel_tumor.learning.distributed import join_process_group, under_torchrun
    from vessel_tumor.training.assist import assist
    from vessel_tumor.training.plan import plan_training
    from vessel_tumor.training.run import retrain

    options = TrainOptions.parse({name: getattr(args, name) for name in TrainOptions.model_fields})
    if options.processes > 1 and not under_torchrun():
        # Refuse here, in one line, what every process would refuse.
        workspace = _current_workspace(args)
        plan_training(workspace, workspace.tasks.named(args.model), options)
    if (status := relaunch_in_parallel(args)) is not None:
        return status
    with join_process_group() as group:
        if not group.leads:
            assist(group)
            return 0
        workspace = _current_workspace(args)
        task = workspace.tasks.named(args.model)
        # A run that cannot work must not end the server's.
        plan_training(workspace, task, options)
        workspace.runs.displace_automatic()
        with ProgressBar() as bar:
            run = retrain(
                workspace, task, options, lambda run: bar.show(run.progress, run.line()), started=started, group=group
            )
    for line in (*run.notes, run.line()):
        print(printable(line))
    return 0


def assist(_: argparse.Namespace) -> int:
    from vessel_tumor.learning.distributed import join_process_group
    from vessel_tumor.training.assist import assist

    with join_process_group() as group:
        assist(group)
    return 0


def evaluate(args: argparse.Namespace) -> int:
    from vessel_tumor.cli.evaluation_tables import evaluation_record, print_evaluation
    from vessel_tumor.evaluation.case_table import CaseTable, read_case_table
    from vessel_tumor.evaluation.cross_validation import assign_folds, cross_validate
    from vessel_tumor.evaluation.evaluate import evaluate
    from vessel_tumor.training.examples import labelled_cases

    training = {
        name: value
        for name in ("minutes", "start_from", "recipe", "seed")
        if (value := getattr(args, name)) is not None
    }
    if args.folds is None and training:
        raise Refusal("Training options need --folds.")
    if args.folds is not None and (args.version != "served" or args.models_from):
        raise Refusal("--folds trains its own models, so it takes neither --version nor --models-from.")
    chosen = chosen_version(args, args.studies) if args.folds is None else None
    notes: dict[str, list[str]] = {}
    folder = None if args.models_from else args.workspace
    require_safe_place(args.studies, folder, creating=False)
    with visiting(args.studies, folder, starters_named(args.starters)) as workspace:
        # Studies that are only scored need not define the task that they are scored for.
        if chosen and args.models_from:
            workspace.tasks.borrow(chosen[0])
        task, version = workspace.tasks.named(args.model), chosen and chosen[1]
        workspace.catch_up()
        if not (cases := labelled_cases(workspace, task)):
            raise Conflict(f"There is no labelled {task.name} case to score.")
        table = read_case_table(args.cases, workspace.studies.catalog) if args.cases else CaseTable({}, {})
        if version:
            scores = evaluate(workspace, task, cases, version, args.device, args.error_maps)
            title, results = version.id, list(with_progress(scores, len(cases), "Scoring"))
        else:
            options = TrainOptions.parse({"start_from": "scratch", "device": args.device} | training)
            folds = assign_folds(cases, args.folds, table.folds, options.seed)
            with ProgressBar() as bar:

                def show(fold: str, run: Run) -> None:
                    notes[fold] = run.notes
                    bar.show((list(folds).index(fold) + run.progress) / len(folds), f"Fold {fold}: {run.line()}")

                results = list(cross_validate(workspace, task, folds, options, show, args.error_maps))
            title = f"{len(folds)}-fold cross-validation"
    remarks = [f"Fold {fold}: {note}" for fold, made in notes.items() for note in made]
    if args.json:
        print(json.dumps({"model_version": title, "notes": remarks} | evaluation_record(task, results, table.groups)))
    else:
        print_evaluation(task, title, results, table.groups)
        for remark in remarks:
            print(printable(remark))
    return int(all(one.skipped for one in results))


def register(commands: Commands) -> None:
    training = argparse.ArgumentParser(add_help=False)
    training.add_argument("--minutes", type=float, help="wall-clock budget of a training run (default: 10)")
    training.add_argument("--recipe", choices=["default", "paper"])
    training.add_argument("--seed", type=int)

    command = commands.add_parser(
        "train", parents=[studies, running, training, processes], help="train a version, and serve it if better"
    )
    command.add_argument("--start-from", "--start_from", choices=["served", "starter", "scratch"])
    command.add_argument("--trust-labels", action="store_true", help="hold back no label that looks like a slip")
    command.set_defaults(run=train)

    command = commands.add_parser("assist", help="under torchrun, join another machine's training run")
    command.set_defaults(run=assist)

    command = commands.add_parser(
        "evaluate", parents=[studies, predicting, training], help="score a version against labels, or cross-validate"
    )
    command.add_argument("--json", action="store_true", help="print JSON in place of tables")
    command.add_argument("--error-maps", type=Path, metavar="FOLDER", help="write where each mask is wrong")
    command.add_argument("--cases", type=Path, metavar="CSV", help="a table with the columns case, and group or fold")
    command.add_argument("--folds", type=int, metavar="K", help="train K models, and score each case by one without it")
    command.add_argument("--start-from", choices=["starter", "scratch"], help="for each fold (default: scratch)")
    command.set_defaults(run=evaluate)
