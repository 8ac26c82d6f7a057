"""Model versions."""

import argparse

from vessel_tumor.commands.shared import (
    Commands,
    operator,
    studies,
)
from vessel_tumor.errors import Refusal
from vessel_tumor.tasks import TASKS
from vessel_tumor.terminal import print_table
from vessel_tumor.workspace.versions import starters_named
from vessel_tumor.workspace.workspace import visiting


def models(args: argparse.Namespace) -> int:
    if (args.rollback or args.serve) and not args.model:
        raise Refusal("Say which model with --model.")
    with visiting(args.studies, args.workspace, starters_named(args.starters)) as workspace:
        versions = workspace.versions
        if args.rollback:
            workspace.audit.record(operator(), "rolled back", args.model, versions.roll_back(TASKS[args.model]).id)
        elif args.serve:
            workspace.audit.record(operator(), "promoted", args.model, versions.serve(TASKS[args.model], args.serve).id)
        rows = []
        for task in [TASKS[args.model]] if args.model else TASKS.values():
            for card in (version.card for version in versions.all(task)):
                scores = ", ".join(f"{name} {dice:.3f}" for name, dice in card.scores.items() if dice is not None)
                served = "yes" if card.id == versions.served_id(task) else ""
                rows.append([task.name, card.id, served, card.created, card.started_from, len(card.trained_on), scores])
    print_table([["model", "version", "served", "created", "started from", "cases", "held-out Dice"], *rows])
    return 0


def register(commands: Commands) -> None:
    command = commands.add_parser("models", parents=[studies], help="list versions, or change the served one")
    command.add_argument("--model", choices=TASKS)
    change = command.add_mutually_exclusive_group()
    change.add_argument("--rollback", action="store_true", help="serve the version that was served before")
    change.add_argument("--serve", metavar="VERSION", help="serve this version")
    command.set_defaults(run=models)
