"""Segmenting without a server."""

import argparse
import json
import sys
from pathlib import Path

from vessel_tumor.cli.shared import (
    Commands,
    chosen_version,
    operator,
    predicting,
    processes,
    relaunch_in_parallel,
    stored,
)
from vessel_tumor.cli.terminal import printable, with_progress
from vessel_tumor.store.workspace import workspace_near


def segment(args: argparse.Namespace) -> int:
    from vessel_tumor.learning.distributed import join_process_group
    from vessel_tumor.reporting import segment_files
    from vessel_tumor.reporting.outputs import is_mask
    from vessel_tumor.reporting.spreadsheet import write_table

    task, version = chosen_version(args, args.input)
    with workspace_near(args.input, None if args.models_from else args.workspace, None) as workspace:
        plan = segment_files.plan_masks(
            task, args.input, args.output, workspace, args.sequences, args.sequence, args.series, args.also
        )
        if (status := relaunch_in_parallel(args)) is not None:
            return status
        with join_process_group() as group:
            outcomes = segment_files.write_masks(
                task,
                plan,
                version,
                args.device,
                workspace,
                group,
                lambda share: with_progress(share, len(share), "Segmenting"),
            )
        if not group.leads:
            return 0
        for report in outcomes.reports:
            workspace.audit.record(operator(), "segmented", report["case"], f"{task.name} {version.id}")
    for report in outcomes.reports:
        print(json.dumps(report))
        remarks = [f"{report['case']}: {notice['text']}" for notice in report["notices"]]
        # Unless it was asked for by name, a file that this result cannot have needs no remark.
        remarks += [
            f"Not written: {name}: {reason}"
            for name, reason in report["not_written"].items()
            if args.also or reason == segment_files.STAYS
        ]
        for remark in remarks:
            print(printable(remark), file=sys.stderr)
    root = args.input.resolve() if args.input.is_dir() else args.input.resolve().parent
    failures = {entry.name_under(root): entry.reason for entry in plan.skipped} | outcomes.failures
    for name, reason in failures.items():
        print(printable(f"Not segmented: {name}: {reason}"), file=sys.stderr)
    if not is_mask(args.output):
        table = write_table(args.output, task, outcomes.reports, failures)
        print(printable(f"The measures are in {table}"), file=sys.stderr)
    return int(bool(outcomes.failures))


def register(commands: Commands) -> None:
    command = commands.add_parser(
        "segment",
        parents=[predicting, stored, processes],
        help="write masks, measures and reports for one case or many",
    )
    command.add_argument(
        "input", type=Path, metavar="INPUT", help="a file, a patient's folder, a folder of cases or a zip"
    )
    command.add_argument(
        "--output", type=Path, required=True, help="a file for one case (.dcm for DICOM SEG), else a folder"
    )
    command.add_argument(
        "--also",
        metavar="OUTPUTS",
        help="what to write beside each mask: any of report,nifti,nrrd,dicom,mesh,centrelines,probabilities, "
        "or all or none (default: all but probabilities in a folder, none beside a file)",
    )
    command.add_argument("--sequences", help="the order of numbered files or 4D channels, such as flair,t1,t1c,t2")
    command.add_argument("--sequence", default="", help="the sequence whose grid the mask lies on")
    command.add_argument("--series", default="", help="which DICOM series to use, such as flair=7,t1=none")
    command.set_defaults(run=segment)
