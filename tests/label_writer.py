"""An annotator in a process of their own, which cannot import a test module."""

from support import classes, save
from vessel_tumor.annotation.submit import submit_label
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.workspace import Workspace


def annotate(studies, writer):
    workspace = Workspace(studies)
    case = workspace.studies.view("p1").case
    for turn in range(10):
        file = save(studies.parent / str(writer) / "label.nii.gz", classes(10 * writer + turn))
        submit_label(workspace, View(case), file, "final", {"seed": 10 * writer + turn})
        workspace.studies.update_info(case, {f"{writer}-{turn}": True})
