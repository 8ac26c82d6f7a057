"""Storing a draft for each of many cases."""

from collections.abc import Iterable, Iterator

from vessel_tumor.errors import Refusal
from vessel_tumor.tasks import Task
from vessel_tumor.workflows.pick import Picker
from vessel_tumor.workflows.segment import segment, store_draft
from vessel_tumor.workspace.versions import Version
from vessel_tumor.workspace.workspace import Workspace


def draft_cases(
    workspace: Workspace, task: Task, case_ids: Iterable[str], version: Version, device: str, tag: str
) -> Iterator[tuple[str, str | None]]:
    """Each case, with the reason if it was refused."""
    picker = Picker(workspace)
    for case_id in case_ids:
        try:
            view = workspace.studies.view(case_id)
            result = segment(task, view, version, device, alignments=workspace.alignments)
            picker.remember(view.case, result)
            workspace.labels.note_draft(view.case, result.label)
            store_draft(workspace, view.case, result, tag)
        except Refusal as refusal:
            yield case_id, str(refusal)
        else:
            yield case_id, None
