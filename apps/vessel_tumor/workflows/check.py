"""Reading every file of the studies, to say what can be used and what cannot."""

from dataclasses import dataclass

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.names import titles
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.workspace.cases import Case
from vessel_tumor.workspace.discovery import Skipped
from vessel_tumor.workspace.labels import FINAL
from vessel_tumor.workspace.workspace import Workspace


@dataclass(frozen=True)
class Finding:
    case: Case
    labelled: bool
    fault: str | None


def check_case(workspace: Workspace, case: Case) -> Finding:
    missing = case.missing(case.task)
    fault = f"It is missing {titles(missing)}." if missing else None
    try:
        volumes = case.read()
        Scan.of(volumes)
        label = workspace.labels.read(case, FINAL, volumes)
    except NotFound:
        return Finding(case, False, fault)
    except Refusal as refusal:
        return Finding(case, False, str(refusal))
    if label.task is not case.task:
        fault = f"It has a {label.task.name} label, but its name does not say which sequence it is."
    return Finding(case, True, fault)


def skipped_files(workspace: Workspace) -> list[Skipped]:
    catalog = workspace.studies.catalog
    used = {path for paths in workspace.labels.find(catalog.cases.values(), FINAL).values() for path in paths}
    unused = (path for paths in workspace.labels.files(FINAL).values() for path in paths if path not in used)
    return [*catalog.skipped, *(Skipped(path, "It is a label, but no usable case has its name.") for path in unused)]
