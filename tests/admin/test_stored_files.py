import re
import zipfile
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import vessel_tumor
from data_support import SMALL, submit
from dicom_support import save_dicom_tumor
from support import AFFINE, SHAPE, classes, noise, save, save_patient
from vessel_tumor.admin.backup import back_up
from vessel_tumor.annotation.submit import add_scan, remove_scan
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import VESSEL


def undeclared(workspace):
    declared = {path for files in workspace.stored_files() for path in files.under(workspace.folder)}
    files = (path for path in workspace.folder.rglob("*") if path.is_file())
    return {path.name for path in files if declared.isdisjoint((path, *path.parents))}


def test_all_in_a_used_workspace_is_declared(workspace, studies, tmp_path):
    save_patient(studies, "p1_")
    study, _, _ = save_dicom_tumor(studies / "dicom", 1, ["flair"], **SMALL)
    label = Volume(classes(), Grid(SHAPE, AFFINE))
    submit(workspace, "p1", label)
    with pytest.raises(Refusal):
        submit(workspace, "p1", label, "version_1", voxels=noise())
    remove_scan(workspace, add_scan(workspace, "old_tof", save(tmp_path / "old.nii.gz", noise(8)), {}).case)
    starter = Workspace(studies).versions.get(VESSEL)
    workspace.versions.add(VESSEL, starter.card, b"weights")
    workspace.tasks.write(VESSEL)
    service = Service(workspace, ServerOptions())
    client = TestClient(create_api(service, service.info), "http://localhost", client=("127.0.0.1", 1))
    scan = ("new_tof.nii.gz", save(tmp_path / "new.nii.gz", noise(9)).read_bytes())
    replies = [
        client.get("/datastore/image", params={"image": study}),
        client.get("/datastore/label", params={"label": "p1"}),
        client.put("/datastore/image", files={"file": scan}),
        client.put("/session/", files={"files": scan}),
    ]
    assert [reply.status_code for reply in replies] == [200] * 4
    back_up(workspace, tmp_path / "backup.zip", scans=False)
    kept = {name.split("/")[1] for name in zipfile.ZipFile(tmp_path / "backup.zip").namelist() if "/" in name}
    assert {"history", "refused", "trash", "models", "tasks", "drafts", "audit.sqlite"} <= kept
    assert not {"views", "sessions", "checks"} & kept
    assert not undeclared(workspace)
    save(workspace.folder / "thumbnails/p1.nii.gz")
    assert undeclared(workspace) == {"p1.nii.gz"}


def test_every_place_that_the_source_names_is_declared(workspace):
    """For what takes too long to make here, such as a training run's checkpoint."""
    declared = [Path(files.pattern).parts[0] for files in workspace.stored_files()]
    named = {
        name
        for source in Path(vessel_tumor.__file__).parent.rglob("*.py")
        for owner in ["self" if source.name == "workspace.py" else "workspace"]
        for name in re.findall(rf'{owner}\.folder / "([^"/]+)', source.read_text())
    }
    assert "checkpoints" in named
    assert not {name for name in named if not any(map(Path(name).match, declared))}
