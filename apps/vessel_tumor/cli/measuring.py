"""Measuring people's labels, and comparing a patient's visits."""

import argparse
import json
from pathlib import Path

from vessel_tumor.cli.results import output_path, print_results, remark
from vessel_tumor.cli.shared import Commands, chosen_version, operator, predicting, stored
from vessel_tumor.cli.terminal import with_progress
from vessel_tumor.store.locations import location_of
from vessel_tumor.store.workspace import workspace_near
from vessel_tumor.tasks import Task


def _task(args: argparse.Namespace, near: Path) -> Task:
    """Return the task that a command names. It needs no trained version."""
    with workspace_near(args.models_from or args.studies or near, args.workspace, None) as workspace:
        return workspace.tasks.named(args.model)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def measure(args: argparse.Namespace) -> int:
    from vessel_tumor.reporting.drawn_labels import LabelChoice, studies_round
    from vessel_tumor.reporting.measure_files import SUFFIX, require_apart, write_measures
    from vessel_tumor.reporting.segment_files import plan_masks

    output = output_path(args.output)
    task, choice = _task(args, args.input), LabelChoice(args.label, args.label_names, args.drawn_by)
    with studies_round(args.input, args.studies, None if args.models_from else args.workspace) as studies:
        require_apart(studies, args.input, output)
        plan = plan_masks(task, args.input, output, studies, args.sequences, "", args.series, args.also, suffix=SUFFIX)
        outcomes = write_measures(plan, studies, choice, lambda cases: with_progress(cases, len(cases), "Measuring"))
        for report in outcomes.reports:
            studies.audit.record(operator(), "measured", report["case"], task.name)
    print_results(args, task, plan, outcomes, "measured")
    return int(bool(outcomes.failures))


def compare(args: argparse.Namespace) -> int:
    from vessel_tumor.reporting.follow_up.comparison import compare_visits, require_comparable
    from vessel_tumor.reporting.follow_up.files import VisitReader, require_folder, write_comparison

    output = output_path(args.output)
    sources, task = [args.before, *args.later], _task(args, args.before)
    # A lone source holds at least two.
    count = max(2, len(sources))
    require_comparable(task, count, args.region, args.repeats)
    require_folder(output)
    reader = VisitReader(
        task,
        lambda: chosen_version(args, args.studies or args.before)[1],
        args.use,
        args.device,
        args.sequences,
        args.label_names,
        args.studies,
        None if args.models_from else args.workspace,
        operator(),
    )
    visits = []
    for visit in reader.read_all(sources, args.dates, args.series):
        visits.append(visit)
        remark(f"Visit {len(visits)}: {visit.findings.view.case.id}, {visit.findings.origin}")
        for notice in visit.findings.result.notices:
            remark(f"Visit {len(visits)}: {notice['text']}")
    summary = write_comparison(output, compare_visits(visits, args.region, args.repeats, args.device))
    print(json.dumps(summary))
    for warning in summary["warnings"]:
        remark(warning["text"])
    remark(f"The report is {summary['files'][0]}")
    return 0


def register(commands: Commands) -> None:
    labelled = argparse.ArgumentParser(add_help=False)
    labelled.add_argument(
        "--studies", type=Path, help="the studies whose labels count (default: those round the scans)"
    )
    labelled.add_argument(
        "--label-names",
        type=_names,
        default=(),
        metavar="CLASSES",
        help="what a label's values 1, 2, ... mean, if its file does not say, such as enhancing_tumor",
    )
    labelled.add_argument("--sequences", help="the order of numbered files or 4D channels, such as flair,t1,t1c,t2")

    command = commands.add_parser(
        "measure", parents=[labelled], help="write the measures and reports of people's labels"
    )
    command.add_argument(
        "input", type=Path, metavar="INPUT", help="a file, a patient's folder, a folder of cases or a zip"
    )
    command.add_argument("--model", required=True, help="vessel, tumor or a task of your own")
    command.add_argument("--output", required=True, help="a folder, or a file for one case")
    command.add_argument("--label", type=Path, metavar="FILE", help="the label, if it is not the case's own")
    command.add_argument("--drawn-by", default="", metavar="NAME", help="who drew it (default: as the studies record)")
    command.add_argument("--also", metavar="OUTPUTS", help="what to write beside each label, as for segment")
    command.add_argument("--series", default="", help="which DICOM series to use, such as flair=7,t1=none")
    command.add_argument("--models-from", type=location_of, metavar="STUDIES", help="use the task defined there")
    command.add_argument("--workspace", type=Path, help="where state is kept (default: STUDIES/.vessel_tumor)")
    command.set_defaults(run=measure)

    command = commands.add_parser(
        "compare", parents=[predicting, stored, labelled], help="report what changed between a patient's visits"
    )
    command.add_argument(
        "before",
        type=Path,
        metavar="BEFORE",
        help="the earliest visit: a file, a folder or a zip; or, alone, an export of a patient's DICOM studies",
    )
    command.add_argument("later", type=Path, nargs="*", default=[], metavar="AFTER", help="the later visits, in order")
    command.add_argument(
        "--series", action="append", default=[], help="which DICOM series to use, such as flair=7; once for each visit"
    )
    command.add_argument("--output", required=True, help="a folder")
    command.add_argument(
        "--dates", type=_names, default=(), help="one for each visit, such as 2026-01-15,2026-03-31 (default: DICOM's)"
    )
    command.add_argument("--region", help="the region whose lesions are listed (default: the outermost)")
    command.add_argument(
        "--use",
        choices=("auto", "labels", "model"),
        default="auto",
        help="whose masks to compare (default: a person's label where one counts, else the model's mask)",
    )
    command.add_argument("--repeats", type=int, default=4, help="how often each visit is moved to find the noise")
    command.set_defaults(run=compare)
