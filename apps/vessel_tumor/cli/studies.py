"""Looking at the studies and the team."""

import argparse
import json

from vessel_tumor.cli.shared import (
    Commands,
    open_workspace,
    studies,
    visit_workspace,
)
from vessel_tumor.cli.terminal import print_table, printable, with_progress
from vessel_tumor.store.cases.case import Source


def _sequence_text(name: str, source: Source) -> str:
    return f"{name}={source.series.number}" if source.series and source.series.number is not None else name


def check(args: argparse.Namespace) -> int:
    from vessel_tumor.admin.check import check_cases, skipped_files

    with visit_workspace(args) as workspace:
        workspace.catch_up()
        cases = list(workspace.studies.catalog.cases.values())
        findings = list(with_progress(check_cases(workspace, cases), len(cases), "Reading"))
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
    from vessel_tumor.store.cases.dicom_cases import cases_of

    study = open_workspace(args).studies.choose_series(args.case, args.series)
    cases = cases_of(study)
    used = {source.series for case in cases for source in case.sequences.values()}
    rows = [
        [one.number, one.description, study.sequence_of(one), "yes" if one in used else "", one.uid]
        for one in study.series
    ]
    print_table([["series", "description", "sequence", "used", "UID"], *rows])
    for doubt in (doubt for case in cases for doubt in case.doubts):
        print(printable(doubt))
    return 0


def show_team(args: argparse.Namespace) -> int:
    from vessel_tumor.reporting.dashboard import overview

    with visit_workspace(args) as workspace:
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


def register(commands: Commands) -> None:
    command = commands.add_parser("check", parents=[studies], help="say what was found, what was skipped and why")
    command.set_defaults(run=check)

    command = commands.add_parser("choose", parents=[studies], help="list a DICOM study's series, or choose among them")
    command.add_argument("case", metavar="CASE", help="a case id, or the UID of a study or a series")
    command.add_argument("--series", default="", help="the choice to remember, such as flair=7,t1=none")
    command.set_defaults(run=choose)

    command = commands.add_parser("team", parents=[studies], help="show reservations, effort and what to review")
    command.add_argument("--json", action="store_true", help="print JSON in place of tables")
    command.set_defaults(run=show_team)
