"""Segmenting without a server."""

import argparse
from contextlib import AbstractContextManager
from dataclasses import replace

from vessel_tumor.cli.results import output_path, print_results
from vessel_tumor.cli.shared import (
    Commands,
    chosen_version,
    operator,
    predicting,
    processes,
    relaunch_in_parallel,
    stored,
)
from vessel_tumor.cli.terminal import with_progress
from vessel_tumor.errors import Refusal
from vessel_tumor.server.memory import reuse_free_memory, share_one_heap
from vessel_tumor.store.locations import location_of
from vessel_tumor.store.workspace import Workspace, visiting, workspace_near


def _workspace(args: argparse.Namespace) -> AbstractContextManager[Workspace]:
    """Open the workspace that holds the input's choices and caches."""
    folder = None if args.models_from else args.workspace
    if isinstance(args.input, str):
        return visiting(args.input, folder, None)
    return workspace_near(args.input, folder, None)


def segment(args: argparse.Namespace) -> int:
    from vessel_tumor.learning.distributed import join_process_group
    from vessel_tumor.reporting import segment_files
    from vessel_tumor.reporting.sending import SENT

    if args.send and not isinstance(args.input, str):
        raise Refusal("--send stores results in the archive that the scans came from. Give its address as the input.")
    share_one_heap()
    reuse_free_memory()
    output = output_path(args.output)
    task, version = chosen_version(args, args.input)
    with _workspace(args) as workspace:
        plan = segment_files.plan_masks(
            task, args.input, output, workspace, args.sequences, args.sequence, args.series, args.also, args.case
        )
        if (status := relaunch_in_parallel(args)) is not None:
            return status
        with join_process_group() as group:
            outcomes = segment_files.write_masks(
                task,
                replace(plan, send=args.send),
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
            if "sent" in report:
                workspace.audit.record(operator(), SENT, report["case"], f"{task.name} {version.id}")
    print_results(args, task, plan, outcomes, "segmented")
    return int(bool(outcomes.failures) or any("not_sent" in report for report in outcomes.reports))


def register(commands: Commands) -> None:
    command = commands.add_parser(
        "segment",
        parents=[predicting, stored, processes],
        help="write masks, measures and reports for one case or many",
    )
    command.add_argument(
        "input",
        type=location_of,
        metavar="INPUT",
        help="a file, a patient's folder, a folder of cases, a zip or a DICOMweb URL",
    )
    command.add_argument("--output", required=True, help="a file for one case (.dcm for DICOM SEG), else a folder")
    command.add_argument(
        "--also",
        metavar="OUTPUTS",
        help="what to write beside each mask: any of report,nifti,nrrd,dicom,mesh,centrelines,probabilities, "
        "or all or none (default: all but probabilities in a folder, none beside a file)",
    )
    command.add_argument(
        "--case",
        action="append",
        default=[],
        metavar="UID",
        help="of an archive, only this study or series; may be repeated",
    )
    command.add_argument("--send", action="store_true", help="also store each mask in that archive, as a DICOM SEG")
    command.add_argument("--sequences", help="the order of numbered files or 4D channels, such as flair,t1,t1c,t2")
    command.add_argument("--sequence", default="", help="the sequence whose grid the mask lies on")
    command.add_argument("--series", default="", help="which DICOM series to use, such as flair=7,t1=none")
    command.set_defaults(run=segment)
