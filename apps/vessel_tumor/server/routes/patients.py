"""Deleting a patient. The user's own files stay: only the command deletes those."""

from typing import Any

from vessel_tumor.admin import deletion
from vessel_tumor.admin.patients import Patient, patient_of
from vessel_tumor.errors import Conflict
from vessel_tumor.server.auth.access import ADMIN, Who, guarded_router, needs
from vessel_tumor.server.routes import Served
from vessel_tumor.store.workspace import Workspace

router = guarded_router()


def _described(workspace: Workspace, patient: Patient) -> dict[str, Any]:
    traces = deletion.traces_of(workspace, patient.marks)
    versions = deletion.trained_on(workspace, patient.marks)
    return {
        "cases": patient.ids,
        "lookalikes": patient.lookalikes,
        "files": len(traces.files),
        "rows": sum(map(len, traces.rows.values())),
        "own_files_kept": len({*traces.own_files, *traces.strays}),
        "versions": [dict(zip(("model", "version", "how"), version, strict=True)) for version in versions],
    }


@router.get("/patient")
@needs(ADMIN, saw="what a deletion would take")
def preview(service: Served, case: str, related: bool = False) -> dict[str, Any]:
    return _described(service.workspace, patient_of(service.workspace, [case], lookalikes=related))


@router.delete("/patient")
@needs(ADMIN, did="asked to delete patient")
def delete(service: Served, who: Who, case: str, confirm: int, related: bool | None = None) -> dict[str, Any]:
    """Delete a patient. `confirm` is the number of `cases` that the preview gave."""
    workspace = service.workspace
    patient = patient_of(workspace, [case], lookalikes=bool(related))
    if patient.lookalikes and related is None:
        raise Conflict(f"{', '.join(patient.lookalikes)} may be the same patient. Set `related` to true or false.")
    if confirm != len(patient.ids):
        raise Conflict(f"It would delete {', '.join(patient.ids)}. Set `confirm` to {len(patient.ids)} to go on.")
    described = _described(workspace, patient)
    deletion.delete(workspace, patient, who.audited_as, own_files=False)
    return described
