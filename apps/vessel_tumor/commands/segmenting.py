"""Segmenting without a server."""

import argparse
import json
import sys
from pathlib import Path

from vessel_tumor.commands.shared import (
    Commands,
    chosen_version,
    predicting,
    processes,
    relaunched,
    stored,
)
from vessel_tumor.tasks import TASKS
from vessel_tumor.terminal import printable, tracked
from vessel_tumor.workspace.workspace import workspace_near


def segment(args: argparse.Namespace) -> int:
    from vessel_tumor.learning.team import joined
    from vessel_tumor.workflows import export

    task = TASKS[args.model]
    version = chosen_version(args, args.input)
    with workspace_near(args.input, None if args.models_from else args.workspace, None) as workspace:
        plan = export.plan_masks(task, args.input, args.output, workspace, args.sequences, args.sequence, args.series)
        if (status := relaunched(args)) is not None:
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


def register(commands: Commands) -> None:
    command = commands.add_parser(
        "segment", parents=[predicting, stored, processes], help="write masks for one case or many"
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
