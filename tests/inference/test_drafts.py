"""What a draft costs: no network runs twice for one, and its mask travels compressed."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from fastapi.testclient import TestClient

from support import save_tumor
from vessel_tumor.inference.drafts import Drafter
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.background.scheduler import PeriodicJob
from vessel_tumor.server.service import Service
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR


@pytest.fixture
def workspace(studies):
    save_tumor(studies, "p1", 1, labelled=False)
    return Workspace(studies)


def test_a_draft_made_ahead_gets_its_evidence_back_without_the_networks(workspace, studies, predictions):
    view, version = workspace.studies.view("p1"), workspace.versions.get(TUMOR)

    def opened():
        return Drafter(workspace).draft(TUMOR, workspace.studies.view("p1"), version, "cpu", evidence=True)

    made = Drafter(workspace).ahead(view, version)
    for again in (opened(), Drafter(workspace).ahead(view, version, evidence=True)):
        assert again.summary() == made.summary() and made.evidence.beliefs.any()
        assert np.array_equal(again.evidence.beliefs, made.evidence.beliefs)
        assert np.array_equal(again.evidence.prepared.voxels, made.evidence.prepared.voxels)
        assert again.evidence.prepared.box == made.evidence.prepared.box
    assert len(predictions) == 1

    save_tumor(studies, "p1", 2, labelled=False)
    replaced = opened()
    assert np.array_equal(opened().evidence.beliefs, replaced.evidence.beliefs)
    assert not np.array_equal(replaced.evidence.beliefs, made.evidence.beliefs)
    (kept,) = workspace.folder.glob("drafts/*/beliefs-*")
    kept.write_bytes(kept.read_bytes()[:200])
    assert opened().summary() == replaced.summary()
    workspace.mask_cache.clear(view.case)
    assert not kept.exists()


def test_identical_requests_at_once_share_one_prediction(workspace, predictions):
    drafter, view, version = Drafter(workspace), workspace.studies.view("p1"), workspace.versions.get(TUMOR)
    with ThreadPoolExecutor(30) as callers:
        summaries = list(callers.map(lambda _: drafter.draft(TUMOR, view, version, "cpu").summary(), range(30)))
    assert len(predictions) == 1 and all(summary == summaries[0] for summary in summaries)


def test_a_crowds_drafts_are_not_made_again_when_they_drop_out_of_memory(workspace, studies, predictions, monkeypatch):
    save_tumor(studies, "p2", 2, labelled=False)
    monkeypatch.setattr(PeriodicJob, "start", lambda _: None)
    service = Service(workspace, ServerOptions())
    service.drafter._evidence_bytes = 1
    service._scorer.start(drafting=True)
    client = TestClient(create_api(service, service.info), "http://localhost", client=("127.0.0.1", 1))
    for annotator in ("one", "other"):
        case = client.post("/activelearning/first", json={"client_id": annotator}).json()["id"]
        assert client.post("/infer/tumor", params={"image": case}).is_success
    for _ in range(2):
        service._scorer._work()
    assert len(predictions) == 2


def test_the_mask_of_an_uncompressed_scan_travels_compressed(workspace, studies):
    for path in studies.glob("*.nii.gz"):
        nib.save(nib.load(path), path.with_suffix(""))
        path.unlink()
    service = Service(workspace, ServerOptions())
    client = TestClient(create_api(service, service.info), "http://localhost", client=("127.0.0.1", 1))
    bare = client.post("/infer/tumor?image=p1&output=image")
    mask = np.asarray(nib.Nifti1Image.from_bytes(bare.content).dataobj)
    assert mask.any() and int(bare.headers["Content-Length"]) < mask.size / 10
    unpacked = client.post("/infer/tumor?image=p1&output=image", headers={"Accept-Encoding": "identity"})
    assert unpacked.content == bare.content and "Content-Encoding" not in unpacked.headers

    assert len(client.post("/infer/tumor?image=p1").content) < mask.size / 5
    plain = client.post("/infer/tumor?image=p1", data={"params": json.dumps({"result_compress": False})})
    assert len(plain.content) > mask.size
    path, _ = service.model_named("tumor")({"image": "p1"})
    assert Path(path).name.endswith(".nii.gz") and np.array_equal(nib.load(path).dataobj, mask)
