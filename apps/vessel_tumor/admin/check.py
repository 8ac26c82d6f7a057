"""Reading every file of the studies, to say what can be used and what cannot."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.learning.threads import work_ahead
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.cases.groups import Skipped
from vessel_tumor.store.labels.tags import FINAL, PARTIAL
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.training.examples import read_example


@dataclass(frozen=True)
class CaseCheck:
    case: Case
    labelled: bool
    fault: str | None


def check_case(workspace: Workspace, case: Case) -> CaseCheck:
    try:
        if not any(workspace.labels.find([case], tag) for tag in (FINAL, PARTIAL)):
            # An archive may hold more studies than this disk.
            if case.fetched:
                case.require_fit(case.task)
                align(case.task, case.read(), workspace.alignments).scan(case.reference)
            return CaseCheck(case, False, None)
        read_example(workspace, case.task, workspace.studies.fetched(case))
    except Refusal as refusal:
        return CaseCheck(case, False, str(refusal))
    return CaseCheck(case, True, None)


def check_cases(workspace: Workspace, cases: Iterable[Case]) -> Iterator[CaseCheck]:
    """Yield each case's finding, in order. Several are checked at once."""
    for checking in work_ahead(partial(check_case, workspace), cases):
        yield checking.result()


def skipped_files(workspace: Workspace) -> list[Skipped]:
    catalog, labels = workspace.studies.catalog, workspace.labels
    found = (paths for tag in labels.tags() for paths in labels.find(catalog.cases.values(), tag).values())
    used = {path for paths in found for path in paths}
    stored = (path for path in sorted(workspace.root.glob("labels/*/**/[!.]*")) if split_name(path.name)[1])
    reason = "It is not labels/<tag>/<case id> for any usable case. A finished label's tag is final, in lower case."
    refused = workspace.archive.corrections.refusals() if workspace.archive else {}
    segs = [Skipped(Path(f"SEG {uid}"), refusal) for uid, refusal in refused.items()]
    for case in catalog.cases.values():
        refusals = ((seg.file, labels.refusal_of(case, seg)) for seg in case.segs)
        segs += [Skipped(file.path, refusal, file.member) for file, refusal in refusals if refusal]
    return [*catalog.skipped, *segs, *(Skipped(path, reason) for path in stored if path not in used)]
