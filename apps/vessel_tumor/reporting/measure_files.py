"""Measuring people's labels on disk into files on disk."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.reporting.drawn_labels import LabelChoice, label_findings
from vessel_tumor.reporting.findings import DrawnLabel
from vessel_tumor.reporting.segment_files import MaskPlan, Outcomes, Target, require_writable, write_files
from vessel_tumor.store.workspace import Workspace

# Follows a case's id in the names of its files, so that a model's can lie beside them.
SUFFIX = "_label"


def require_apart(studies: Workspace, source: Path, output: Path) -> None:
    """Refuse an output among the scans. A copy of a label is no model's mask, so it would be read as one of theirs."""
    # The folder round a lone file is not a folder of studies.
    if source.is_dir() or studies.folder.parent == studies.root:
        studies.require_outside(output)


def write_measures(
    plan: MaskPlan, studies: Workspace, choice: LabelChoice, track: Callable[[list[Target]], Iterable[Target]] = iter
) -> Outcomes:
    """Measure the label of each of the plan's cases, and write its files."""
    if choice.file and len(plan.targets) > 1:
        raise Refusal(f"--label names one case's label, and the input holds {len(plan.targets)} cases.")
    reports: list[dict[str, Any]] = []
    failures = {}
    for view, path in track(plan.targets):
        try:
            require_writable(path, view)
            findings = label_findings(studies, view, choice)
            if isinstance(findings.result, DrawnLabel) and path.exists() and path.samefile(findings.result.file):
                raise Conflict(f"{path} is the label itself, so it stays. Choose another output.")
            reports.append({"case": view.case.id, "output": str(path)} | write_files(path, findings, plan.extras))
        except Refusal as refusal:
            failures[view.case.id] = str(refusal)
    return Outcomes(reports, failures)
