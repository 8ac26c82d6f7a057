"""What commit e56ff4d stored opens whole. freeze.py says what the archive holds."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from fastapi.testclient import TestClient

from harness import dice
from released import phantoms
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import BUILT_IN

PASSWORD = "for the frozen workspace only"
DRAFTED = {"tumor": "g5", "vessel": "a2_tof"}


@pytest.fixture
def frozen(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-5.zip"), tmp_path / "frozen")
    phantoms.write_scans(tmp_path / "frozen/studies")
    return tmp_path / "frozen"


def signed_in(workspace, name="rita"):
    api = create_api(Service(workspace, ServerOptions(auto_train=False, draft_ahead=False)), dict)
    client = TestClient(api, "http://localhost", client=("127.0.0.1", 1))
    token = client.post("/auth/token", data={"username": name, "password": PASSWORD}).json()["access_token"]
    client.headers["Authorization"] = f"Bearer {token}"
    return client


def voxels_in(response):
    return np.asarray(nib.Nifti1Image.from_bytes(response.raise_for_status().content).dataobj)


def mask_of(client, model, version="served"):
    params = json.dumps({"result_extension": ".nii", "version": version})
    return voxels_in(client.post(f"/infer/{model}?image={DRAFTED[model]}&output=image", data={"params": params}))


def assert_same_mask(frozen, mask, model):
    expected = np.load(frozen / "arrays.npz")[f"mask {model}"]
    # Another processor may round a few voxels the other way.
    assert expected.any() and np.count_nonzero(mask != expected) <= 0.002 * np.count_nonzero(expected)


def assert_whole(frozen, workspace, tmp_path):
    answers, arrays = json.loads((frozen / "answers.json").read_bytes()), np.load(frozen / "arrays.npz")
    client = signed_in(workspace)
    listed = client.get("/datastore/?output=all").json()["objects"]
    assert {f"{case} {tag}" for case in listed for tag in listed[case]["labels"]} == answers["labels"].keys()
    for key, expected in answers["labels"].items():
        named = dict(zip(("label", "tag"), key.split(), strict=True))
        info = client.get("/datastore/label/info", params=named).json()
        assert all(Path(past["file"]).exists() for past in info["history"])
        info["history"] = [past | {"file": Path(past["file"]).name} for past in info["history"]]
        assert info == expected
        (tmp_path / "got.nii.gz").write_bytes(client.get("/datastore/label", params=named).content)
        assert np.array_equal(nib.load(tmp_path / "got.nii.gz").dataobj, arrays[key])
    counted = workspace.reviews.counted(workspace.studies.catalog.cases.values())
    assert {case: label.tag for case, label in counted.items()} == answers["counted"]
    assert signed_in(workspace, "anna").get("/team/").status_code == 403
    for waiting in workspace.folder.glob("drafts/*/waiting-*"):
        waiting.unlink()
    for model in DRAFTED:
        assert_same_mask(frozen, mask_of(client, model), model)


def test_the_workspace_opens_whole_and_gives_the_same_masks(frozen, tmp_path):
    workspace = Workspace(frozen / "studies", starters=None)
    assert_whole(frozen, workspace, tmp_path)
    token = json.loads((frozen / "answers.json").read_bytes())["token"]
    assert signed_in(workspace).get("/audit/", headers={"Authorization": token}).status_code == 200
    assert len(workspace.studies.view("6").case.sequences) == 3


def test_the_backup_restores_whole(frozen, run, tmp_path):
    phantoms.write_scans(tmp_path / "elsewhere")
    run("restore", tmp_path / "elsewhere", frozen / "backup.zip")
    for name in ("rita", "anna"):
        run("users", "unlock", tmp_path / "elsewhere", name)
    assert_whole(frozen, Workspace(tmp_path / "elsewhere", starters=None), tmp_path)


def test_the_model_file_is_imported(frozen, run):
    shutil.rmtree(frozen / "studies/.vessel_tumor/models/tumor")
    run("models", frozen / "studies", "--import", frozen / "tumor.zip")
    client = signed_in(Workspace(frozen / "studies", starters=None))
    assert_same_mask(frozen, mask_of(client, "tumor", "latest"), "tumor")


@pytest.mark.parametrize("model", DRAFTED)
def test_a_version_trains_on(frozen, train, model):
    workspace, task = Workspace(frozen / "studies", starters=None), BUILT_IN[model]
    train(5, task, on=workspace)
    parent, child = (workspace.versions.get(task, name).card for name in ("v1", "v2"))
    assert (child.started_from, child.recipe.network) == ("v1", parent.recipe.network)
    expected = np.load(frozen / "arrays.npz")[f"mask {model}"]
    assert dice(mask_of(signed_in(workspace), model, "v2") > 0, expected > 0) > 0.8
