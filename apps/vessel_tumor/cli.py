"""The `vessel-tumor` command. Each command imports what it needs, so that help and `check` start without torch."""

import argparse
import dataclasses
import json
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vessel_tumor import __version__
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.tasks import TASKS
from vessel_tumor.terminal import ProgressBar, print_table, printable, tracked
from vessel_tumor.workspace.versions import VersionStore, starters_named
from vessel_tumor.workspace.workspace import Workspace, models_near, visiting


def serve(args: argparse.Namespace) -> int:
    from vessel_tumor.server import app

    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    conf = {key: str(value) for key in app.CONF_KEYS if (value := getattr(args, key))}
    app.serve(args.studies, args.port, conf)
    return 0


def demo(args: argparse.Namespace) -> int:
    from vessel_tumor.workflows.demo import write_demo

    write_demo(args.folder)
    print(f"Generated studies are in {args.folder}")
    return 0


def check(args: argparse.Namespace) -> int:
    from vessel_tumor.workflows.check import check_case, skipped_files

    with visiting(args.studies, args.workspace) as workspace:
        cases = list(workspace.studies.catalog.cases.values())
        findings = [check_case(workspace, case) for case in tracked(cases, len(cases), "Reading")]
        skipped = skipped_files(workspace)
    rows = [
        [
            one.case.id,
            one.case.task.name,
            " ".join(one.case.sequences),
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


@contextmanager
def _versions(args: argparse.Namespace, near: Path) -> Iterator[VersionStore]:
    with models_near(args.models_from or near, args.workspace, starters_named(args.starters)) as versions:
        yield versions


def segment(args: argparse.Namespace) -> int:
    from vessel_tumor.workflows import export

    task = TASKS[args.model]
    with _versions(args, args.input) as versions:
        version = versions.get(task, args.version)
    plan = export.plan_masks(task, args.input, args.output, args.sequences, args.sequence)
    failures = [f"{entry.path.name}: {entry.reason}" for entry in plan.skipped]
    reports = []
    for view, path in tracked(plan.targets, len(plan.targets), "Segmenting"):
        try:
            reports.append(
                {"case": view.case.id, "output": str(path)} | export.write_mask(task, view, version, path, args.device)
            )
        except Refusal as refusal:
            failures.append(f"{view.case.id}: {refusal}")
    for report in reports:
        print(json.dumps(report))
    for failure in failures:
        print(printable(f"Not segmented: {failure}"), file=sys.stderr)
    return int(len(reports) < len(plan.targets))


def train(args: argparse.Namespace) -> int:
    started = time.monotonic()
    from vessel_tumor.workflows.options import TrainOptions
    from vessel_tumor.workflows.retrain import retrain

    options = TrainOptions.parse({name: getattr(args, name) for name in TrainOptions.model_fields})
    workspace = Workspace(args.studies, args.workspace, starters_named(args.starters))
    with ProgressBar() as bar:
        run = retrain(
            workspace, TASKS[args.model], options, lambda run: bar.show(run.progress, run.line()), started=started
        )
    for line in (*run.notes, run.line()):
        print(printable(line))
    return 0


def evaluate(args: argparse.Namespace) -> int:
    from vessel_tumor.workflows.evaluate import evaluate, mean_on_new_cases
    from vessel_tumor.workflows.examples import labelled_cases

    task = TASKS[args.model]
    with _versions(args, args.studies) as versions:
        version = versions.get(task, args.version)
    with visiting(args.studies, None if args.models_from else args.workspace) as workspace:
        if not (cases := labelled_cases(workspace, task)):
            raise Conflict(f"There is no labelled {task.name} case to score.")
        results = list(tracked(evaluate(workspace, task, cases, version, args.device), len(cases), "Scoring"))
    mean = mean_on_new_cases(results)
    if args.json:
        print(json.dumps({"model_version": version.id, "mean": mean, "cases": list(map(dataclasses.asdict, results))}))
    else:
        names = list(dict.fromkeys((*task.regions, *task.labels)))
        rows = [[one.case, *map(one.dice.get, names), one.skipped or "trained on" * one.trained_on] for one in results]
        print(f"Dice of {task.name} {version.id}")
        print_table([["case", *names, ""], *rows, ["mean", *map(mean.get, names), "of cases not trained on"]])
    return int(all(one.skipped for one in results))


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
    studies.add_argument("studies", type=Path, metavar="STUDIES", help="the folder of scans")
    running = argparse.ArgumentParser(add_help=False)
    running.add_argument("--model", required=True, choices=TASKS)
    running.add_argument("--device", default="auto", help="auto (the GPU if there is one), cpu or cuda:N")
    predicting = argparse.ArgumentParser(add_help=False, parents=[running])
    predicting.add_argument("--version", default="served", help="served, latest, starter or a version id")
    predicting.add_argument("--models-from", type=Path, metavar="STUDIES", help="use the versions trained there")

    command = commands.add_parser("serve", parents=[studies], help="run the server on this machine")
    command.add_argument("--port", type=int, default=8000)
    command.set_defaults(run=serve)

    command = commands.add_parser("check", parents=[studies], help="say what was found, what was skipped and why")
    command.set_defaults(run=check)

    command = commands.add_parser("segment", parents=[predicting, stored], help="write masks for one case or many")
    command.add_argument("input", type=Path, metavar="INPUT", help="a file, a patient's folder, or a folder of cases")
    command.add_argument("--output", type=Path, required=True, help="a file for one case, else a folder")
    command.add_argument("--sequences", help="the order of numbered files or 4D channels, such as flair,t1,t1c,t2")
    command.add_argument("--sequence", default="", help="the sequence whose grid the mask lies on")
    command.set_defaults(run=segment)

    command = commands.add_parser("train", parents=[studies, running], help="train a version, and serve it if better")
    command.add_argument("--minutes", type=float, help="wall-clock budget (default: 10)")
    command.add_argument("--start-from", "--start_from", choices=["served", "starter", "scratch"])
    command.add_argument("--recipe", choices=["default", "paper"])
    command.add_argument("--seed", type=int)
    command.set_defaults(run=train)

    command = commands.add_parser("evaluate", parents=[studies, predicting], help="score a version against labels")
    command.add_argument("--json", action="store_true", help="print JSON in place of a table")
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
    args = _parser().parse_args(arguments)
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
