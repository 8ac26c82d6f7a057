"""Where `segment`, `measure` and `compare` write, and what the first two print."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from vessel_tumor.cli.terminal import printable
from vessel_tumor.errors import Refusal
from vessel_tumor.tasks import Task

if TYPE_CHECKING:
    from vessel_tumor.reporting.segment_files import MaskPlan, Outcomes


def output_path(text: str) -> Path:
    """Return the path that `--output` names. As a path, an address would make a folder named like `http:`."""
    if re.match(r"\s*[a-z][a-z\d+.-]+://", text, re.IGNORECASE):
        raise Refusal(
            "--output is a file or a folder on this machine, not an address. "
            "`segment ADDRESS --send` also stores its results in that archive."
        )
    return Path(text)


def print_results(args: argparse.Namespace, task: Task, plan: "MaskPlan", outcomes: "Outcomes", done: str) -> None:
    """Print each case's line of JSON and the remarks on it, and write a folder's table. `done` names the work."""
    from vessel_tumor.reporting.drawn_labels import LABEL_EXISTS
    from vessel_tumor.reporting.outputs import is_mask
    from vessel_tumor.reporting.segment_files import STAYS
    from vessel_tumor.reporting.spreadsheet import write_table

    for report in outcomes.reports:
        print(json.dumps(report))
        for notice in report["notices"]:
            remark(f"{report['case']}: {notice['text']}")
        if LABEL_EXISTS in report["notes"]:
            remark(f"{report['case']}: {LABEL_EXISTS}")
        if "not_sent" in report:
            remark(f"Not sent: {report['case']}: {report['not_sent']}")
        for name, reason in report["not_written"].items():
            # Unless it was asked for by name, a file that this result cannot have needs no remark.
            if args.also or reason == STAYS:
                remark(f"Not written: {name}: {reason}")
    failures = {entry.name_under(_folder_of(args.input)): entry.reason for entry in plan.skipped} | outcomes.failures
    for name, reason in failures.items():
        remark(f"Not {done}: {name}: {reason}")
    if not is_mask(output := output_path(args.output)):
        remark(f"The measures are in {write_table(output, task, done, outcomes.reports, failures)}")


def _folder_of(source: Path) -> Path:
    return source.resolve() if source.is_dir() else source.resolve().parent


def remark(text: str) -> None:
    """Tell the user something. Standard output is kept for the JSON."""
    print(printable(text), file=sys.stderr)
