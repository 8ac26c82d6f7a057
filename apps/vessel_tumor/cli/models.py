"""Model versions."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from vessel_tumor.cli.shared import (
    Commands,
    open_workspace,
    operator,
    studies,
    visit_workspace,
)
from vessel_tumor.cli.terminal import print_table, printable
from vessel_tumor.errors import Refusal

if TYPE_CHECKING:
    from vessel_tumor.store.workspace import Workspace


def _export(args: argparse.Namespace) -> int:
    from vessel_tumor.admin.model_file import export_model

    with visit_workspace(args) as workspace:
        version = workspace.versions.get(workspace.tasks.named(args.model), args.version or "served")
        export_model(version, args.export)
        workspace.audit.record(operator(), "exported model", args.model, version.id)
    print(
        printable(f"{args.export} holds the {args.model} model {version.id}. Its card names the cases it learned from.")
    )
    return 0


def _import(args: argparse.Namespace) -> int:
    from vessel_tumor.admin.model_file import import_model

    workspace = open_workspace(args)
    version, is_new, notes = import_model(workspace, args.imported, args.model)
    task = version.card.task
    workspace.audit.record(operator(), "imported model", task, version.id)
    state = "is stored, but not served," if is_new else "was already here"
    print("\n".join([f"The {task} model {state} as {version.id}.", *notes]))
    print(f"To serve it: vessel-tumor models STUDIES --model {task} --serve {version.id}")
    return 0


def _change_served(workspace: "Workspace", args: argparse.Namespace) -> None:
    from vessel_tumor.training.serving import promote, roll_back

    versions, task = workspace.versions, workspace.tasks.named(args.model)
    if args.rollback:
        workspace.audit.record(operator(), "rolled back", task.name, roll_back(versions, task).id)
    else:
        version = promote(versions, task, args.serve, versions.served_id(task))
        workspace.audit.record(operator(), "promoted", task.name, version.id)


def models(args: argparse.Namespace) -> int:
    if (args.rollback or args.serve or args.export) and not args.model:
        raise Refusal("Say which model with --model.")
    if args.version and not args.export:
        raise Refusal("--version goes with --export.")
    if args.export or args.imported:
        return _export(args) if args.export else _import(args)
    with visit_workspace(args) as workspace:
        versions = workspace.versions
        if args.rollback or args.serve:
            _change_served(workspace, args)
        rows = []
        for task in [workspace.tasks.named(args.model)] if args.model else workspace.tasks.all().values():
            for card in (version.card for version in versions.all(task)):
                scores = ", ".join(f"{name} {dice:.3f}" for name, dice in card.scores.items() if dice is not None)
                served = "yes" if card.id == versions.served_id(task) else ""
                rows.append([task.name, card.id, served, card.created, card.started_from, len(card.trained_on), scores])
    print_table([["model", "version", "served", "created", "started from", "cases", "held-out Dice"], *rows])
    return 0


def register(commands: Commands) -> None:
    command = commands.add_parser("models", parents=[studies], help="list, serve, export or import versions")
    command.add_argument("--model")
    change = command.add_mutually_exclusive_group()
    change.add_argument("--rollback", action="store_true", help="serve the version that was served before")
    change.add_argument("--serve", metavar="VERSION", help="serve this version")
    change.add_argument("--export", type=Path, metavar="FILE", help="write a version as one file")
    change.add_argument("--import", type=Path, metavar="FILE", dest="imported", help="store such a file's version")
    command.add_argument("--version", help="the one to export: served (the default), latest, starter or an id")
    command.set_defaults(run=models)
