"""The `vessel-tumor` command. Each command imports what it needs, so that help and `check` start without torch."""

import argparse
import json
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from vessel_tumor import __version__
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.tasks import TASKS
from vessel_tumor.terminal import ProgressBar, print_table, printable, tracked
from vessel_tumor.workflows.options import ServerOptions, TrainOptions
from vessel_tumor.workspace.cases import Source
from vessel_tumor.workspace.locations import Location, location_of
from vessel_tumor.workspace.runs import Run
from vessel_tumor.workspace.versions import Version, starters_named
from vessel_tumor.workspace.workspace import Workspace, visiting, workspace_near


def serve(args: argparse.Namespace) -> int:
    from vessel_tumor.server import app

    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    conf = {key: str(value) for key in ServerOptions.model_fields if (value := getattr(args, key)) is not None}
    app.serve(args.studies, args.port, conf)
    return 0


def demo(args: argparse.Namespace) -> int:
    from vessel_tumor.workflows.demo import write_demo

    write_demo(args.folder)
    print(f"Generated studies are in {args.folder}")
    return 0


def _sequence_text(name: str, source: Source) -> str:
    return f"{name}={source.series.number}" if source.series and source.series.number is not None else name


def check(args: argparse.Namespace) -> int:
    from vessel_tumor.workflows.check import check_case, skipped_files

    with visiting(args.studies, args.workspace) as workspace:
        workspace.catch_up()
        cases = list(workspace.studies.catalog.cases.values())
        findings = [check_case(workspace, case) for case in tracked(cases, len(cases), "Reading")]
        skipped = skipped_files(workspace)
    rows = [
        [
            one.case.id,
            one.case.task.name,
            " ".join(_sequence_text(name, source) for name, source in one.case.sequences.items()),
            "yes" if one.labelled else "no",
            one.fault or "",
        ]
        for one in findings
    ]
    print_table([["case", "model", "sequences", "label", "problem"], *rows])
    for entry in skipped:
        print(printable(f"Skipped {entry.name_under(workspace.root)}: {entry.reason}"))
    faults, labelled = sum(bool(one.fault) for one in findings), sum(one.labelled for one in findings)
    print(f"{len(findings)} cases, {labelled} labelled, {faults} with a problem; {len(skipped)} files skipped")
    return int(faults == len(findings))


def choose(args: argparse.Namespace) -> int:
    from vessel_tumor.workspace.dicom_cases import cases_of

    study = Workspace(args.studies, args.workspace).studies.choose_series(args.case, args.series)
    cases = cases_of(study)
    used = {source.series for case in cases for source in case.sequences.values()}
    rows = [
        [one.number, one.description, study.sequence_of(one), "yes" * (one in used), one.uid] for one in study.series
    ]
    print_table([["series", "description", "sequence", "used", "UID"], *rows])
    for doubt in (doubt for case in cases for doubt in case.doubts):
        print(printable(doubt))
    return 0


def _version(args: argparse.Namespace, near: Location) -> Version:
    with workspace_near(args.models_from or near, args.workspace, starters_named(args.starters)) as workspace:
        return workspace.versions.get(TASKS[args.model], args.version)


def _relaunched(args: argparse.Namespace) -> int | None:
    """Run the command again as several processes, if it asks for them, and give the exit status."""
    from vessel_tumor.learning.team import under_torchrun
    from vessel_tumor.workflows.launch import require_room_for, torchrun

    if args.processes < 1:
        raise Refusal("--processes must be at least 1.")
    if args.processes == 1 or under_torchrun():
        return None
    require_room_for(args.processes, args.device)
    return torchrun(args.processes, "vessel_tumor.cli", args.words, this_machine_only=True)


def segment(args: argparse.Namespace) -> int:
    from vessel_tumor.learning.team import joined
    from vessel_tumor.workflows import export

    task = TASKS[args.model]
    version = _version(args, args.input)
    with workspace_near(args.input, None if args.models_from else args.workspace, None) as workspace:
        plan = export.plan_masks(task, args.input, args.output, workspace, args.sequences, args.sequence, args.series)
        if (status := _relaunched(args)) is not None:
            return status
        with joined() as team:
            outcomes = export.write_masks(
                task,
                plan,
                version,
                args.device,
                workspace,
                team,
                lambda share: tracked(share, len(share), "Segmenting"),
            )
    if not team.leads:
        return 0
    for report in outcomes.reports:
        print(json.dumps(report))
    for failure in (*(f"{entry.path.name}: {entry.reason}" for entry in plan.skipped), *outcomes.failures):
        print(printable(f"Not segmented: {failure}"), file=sys.stderr)
    return int(bool(outcomes.failures))


def _current_workspace(args: argparse.Namespace) -> Workspace:
    workspace = Workspace(args.studies, args.workspace, starters_named(args.starters))
    workspace.catch_up()
    return workspace


def train(args: argparse.Namespace) -> int:
    started = time.monotonic()
    from vessel_tumor.learning.team import joined, under_torchrun
    from vessel_tumor.workflows.assist import assist
    from vessel_tumor.workflows.plan import plan_training
    from vessel_tumor.workflows.retrain import retrain

    task = TASKS[args.model]
    options = TrainOptions.parse({name: getattr(args, name) for name in TrainOptions.model_fields})
    if options.processes > 1 and not under_torchrun():
        # Refuse here, in one line, what every process would refuse.
        plan_training(_current_workspace(args), task, options)
    if (status := _relaunched(args)) is not None:
        return status
    with joined() as team:
        if not team.leads:
            assist(team)
            return 0
        workspace = _current_workspace(args)
        # A run that cannot work must not end the server's.
        plan_training(workspace, task, options)
        workspace.runs.displace_automatic()
        with ProgressBar() as bar:
            run = retrain(
                workspace, task, options, lambda run: bar.show(run.progress, run.line()), started=started, team=team
            )
    for line in (*run.notes, run.line()):
        print(printable(line))
    return 0


def assist(_: argparse.Namespace) -> int:
    from vessel_tumor.learning.team import joined
    from vessel_tumor.workflows.assist import assist

    with joined() as team:
        assist(team)
    return 0


def evaluate(args: argparse.Namespace) -> int:
    from vessel_tumor.reports import evaluation_record, print_evaluation
    from vessel_tumor.workflows.case_table import CaseTable, read_case_table
    from vessel_tumor.workflows.cross_validation import assign_folds, cross_validate
    from vessel_tumor.workflows.evaluate import evaluate
    from vessel_tumor.workflows.examples import labelled_cases

    task = TASKS[args.model]
    training = {
        name: value
        for name in ("minutes", "start_from", "recipe", "seed")
        if (value := getattr(args, name)) is not None
    }
    if args.folds is None and training:
        raise Refusal("Training options need --folds.")
    if args.folds is not None and (args.version != "served" or args.models_from):
        raise Refusal("--folds trains its own models, so it takes neither --version nor --models-from.")
    version = _version(args, args.studies) if args.folds is None else None
    notes: dict[str, list[str]] = {}
    with visiting(
        args.studies, None if args.models_from else args.workspace, starters_named(args.starters)
    ) as workspace:
        workspace.catch_up()
        if not (cases := labelled_cases(workspace, task)):
            raise Conflict(f"There is no labelled {task.name} case to score.")
        table = read_case_table(args.cases, workspace.studies.catalog) if args.cases else CaseTable({}, {})
        if version:
            scores = evaluate(workspace, task, cases, version, args.device, args.error_maps)
            title, results = version.id, list(tracked(scores, len(cases), "Scoring"))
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


def show_team(args: argparse.Namespace) -> int:
    from vessel_tumor.workflows.overview import overview

    with visiting(args.studies, args.workspace, starters_named(args.starters)) as workspace:
        parts = overview(workspace)
    if args.json:
        print(json.dumps(parts))
        return 0
    for name, rows in parts.items():
        print(f"\n{name.replace('_', ' ').capitalize()}{'' if rows else ': none'}")
        if rows:
            columns = [column for column in rows[0] if column != "dice"]
            print_table([columns, *([row[column] for column in columns] for row in rows)])
    return 0


def models(args: argparse.Namespace) -> int:
    if (args.rollback or args.serve) and not args.model:
        raise Refusal("Say which model with --model.")
    with visiting(args.studies, args.workspace, starters_named(args.starters)) as workspace:
        versions = workspace.versions
        if args.rollback:
            versions.roll_back(TASKS[args.model])
        elif args.serve:
            versions.serve(TASKS[args.model], args.serve)
        rows = []
        for task in [TASKS[args.model]] if args.model else TASKS.values():
            for card in (version.card for version in versions.all(task)):
                scores = ", ".join(f"{name} {dice:.3f}" for name, dice in card.scores.items() if dice is not None)
                served = "yes" if card.id == versions.served_id(task) else ""
                rows.append([task.name, card.id, served, card.created, card.started_from, len(card.trained_on), scores])
    print_table([["model", "version", "served", "created", "started from", "cases", "held-out Dice"], *rows])
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vessel-tumor", description="Segment brain vessels and glioma. Research software, not a medical device."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    stored = argparse.ArgumentParser(add_help=False)
    stored.add_argument("--workspace", type=Path, help="where state is kept (default: STUDIES/.vessel_tumor)")
    stored.add_argument("--starters", help="a folder of starter models, or `none` (default: those shipped)")
    studies = argparse.ArgumentParser(add_help=False, parents=[stored])
    studies.add_argument(
        "studies", type=location_of, metavar="STUDIES", help="a folder, a zip of DICOM or a DICOMweb URL"
    )
    running = argparse.ArgumentParser(add_help=False)
    running.add_argument("--model", required=True, choices=TASKS)
    running.add_argument("--device", default="auto", help="auto (the GPU if there is one), cpu or cuda:N")
    predicting = argparse.ArgumentParser(add_help=False, parents=[running])
    predicting.add_argument("--version", default="served", help="served, latest, starter or a version id")
    predicting.add_argument("--models-from", type=location_of, metavar="STUDIES", help="use the versions trained there")
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--processes", type=int, default=1, help="share the work between this many GPUs or cores")
    training = argparse.ArgumentParser(add_help=False)
    training.add_argument("--minutes", type=float, help="wall-clock budget of a training run (default: 10)")
    training.add_argument("--recipe", choices=["default", "paper"])
    training.add_argument("--seed", type=int)

    command = commands.add_parser("serve", parents=[studies], help="run the server on this machine")
    command.add_argument("--port", type=int, default=8000)
    command.add_argument("--auto-train", metavar="on|off", help="retrain on new labels (default: on)")
    command.add_argument("--quiet-minutes", help="how long after the last new label (default: 5)")
    command.add_argument("--train-minutes", help="the budget of such a run (default: 10)")
    command.add_argument("--reserve-minutes", help="how long a case stays its annotator's (default: 240)")
    command.add_argument("--draft-ahead", metavar="on|off", help="score and draft in the background (default: on)")
    command.set_defaults(run=serve)

    command = commands.add_parser("team", parents=[studies], help="show reservations, effort and what to review")
    command.add_argument("--json", action="store_true", help="print JSON in place of tables")
    command.set_defaults(run=show_team)

    command = commands.add_parser("check", parents=[studies], help="say what was found, what was skipped and why")
    command.set_defaults(run=check)

    command = commands.add_parser(
        "segment", parents=[predicting, stored, shared], help="write masks for one case or many"
    )
    command.add_argument(
        "input", type=Path, metavar="INPUT", help="a file, a patient's folder, a folder of cases or a zip"
    )
    command.add_argument(
        "--output", type=Path, required=True, help="a file for one case (.dcm for DICOM SEG), else a folder"
    )
    command.add_argument("--sequences", help="the order of numbered files or 4D channels, such as flair,t1,t1c,t2")
    command.add_argument("--sequence", default="", help="the sequence whose grid the mask lies on")
    command.add_argument("--series", default="", help="which DICOM series to use, such as flair=7,t1=none")
    command.set_defaults(run=segment)

    command = commands.add_parser("choose", parents=[studies], help="list a DICOM study's series, or choose among them")
    command.add_argument("case", metavar="CASE", help="a case id, or the UID of a study or a series")
    command.add_argument("--series", default="", help="the choice to remember, such as flair=7,t1=none")
    command.set_defaults(run=choose)

    command = commands.add_parser(
        "train", parents=[studies, running, training, shared], help="train a version, and serve it if better"
    )
    command.add_argument("--start-from", "--start_from", choices=["served", "starter", "scratch"])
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

    command = commands.add_parser("models", parents=[studies], help="list versions, or change the served one")
    command.add_argument("--model", choices=TASKS)
    change = command.add_mutually_exclusive_group()
    change.add_argument("--rollback", action="store_true", help="serve the version that was served before")
    change.add_argument("--serve", metavar="VERSION", help="serve this version")
    command.set_defaults(run=models)

    command = commands.add_parser("demo", help="generate small studies to try the app on")
    command.add_argument("folder", type=Path, metavar="FOLDER")
    command.set_defaults(run=demo)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    args = _parser().parse_args(words, argparse.Namespace(words=words))
    try:
        return int(args.run(args))
    except (Refusal, OSError) as error:
        print(printable(f"vessel-tumor: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("vessel-tumor: stopped", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
