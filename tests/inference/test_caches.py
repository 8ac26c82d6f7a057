"""Nothing that is kept for speed may stand in for another scan, or for what a viewer really shows."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from fastapi.testclient import TestClient

from support import save, save_tumor
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.annotation.viewer_state import ViewerState
from vessel_tumor.inference.turns import checking_caller
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.cases import studies as studies_module
from vessel_tumor.store.models.versions import SHIPPED_STARTERS
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR

LEFT_HANDED = np.diag([-3.0, 3.0, 3.0, 1.0])


def serve(studies, **options):
    service = Service(Workspace(studies, **options), ServerOptions())
    return service, TestClient(create_api(service, service.info), "http://localhost", client=("127.0.0.1", 1))


@pytest.fixture(params=["a few files", "many files"])
def twins(studies, request, monkeypatch):
    """Two patients whose files have the same names, sizes and dates, as uncompressed scans from one zip may."""
    if request.param == "many files":
        monkeypatch.setattr(studies_module, "FEW_FILES", 0)
    for seed, patient in enumerate(("p1", "p2"), 1):
        for sequence, volume in tumor_phantom(seed, (40, 44, 40))[0].items():
            os.utime(save(studies / patient / f"{sequence}.nii", volume.voxels, LEFT_HANDED), (1e9, 1e9))
    return studies


def swap(first, second):
    aside = first.rename(first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def draft_of(client, case):
    response = client.post(f"/infer/tumor?image={case}&output=image").raise_for_status()
    return np.asarray(nib.Nifti1Image.from_bytes(response.content).dataobj)


def test_each_of_two_patients_with_like_files_is_shown_their_own_scan(twins):
    service, _ = serve(twins)
    for patient in ("p1", "p2"):
        shown = nib.load(service.datastore.get_image_uri(f"{patient}@right-handed")).get_fdata()
        assert np.allclose(shown[:, :, ::-1], nib.load(twins / patient / "t1c.nii").get_fdata()), patient


def test_folders_that_were_mixed_up_and_then_swapped_get_new_drafts(twins, tmp_path):
    _, client = serve(twins)
    first, second = draft_of(client, "p1"), draft_of(client, "p2")
    assert first.any() and not np.array_equal(first, second)
    swap(twins / "p1", twins / "p2")

    label = save(tmp_path / "label.nii.gz", first, LEFT_HANDED).read_bytes()
    params = json.dumps({"label_info": [{"name": name} for name in TUMOR.names]})
    refused = client.put("/datastore/label?image=p1", data={"params": params}, files={"label": ("l.nii.gz", label)})
    assert refused.status_code == 409 and "has been replaced" in refused.text
    assert np.array_equal(draft_of(client, "p1"), second)
    _, restarted = serve(twins)
    assert np.array_equal(draft_of(restarted, "p2"), first)


def label_twin(studies, number, enhancing=3):
    voxels = tumor_phantom(number, (40, 44, 40))[1].voxels
    path = save(studies / f"p{number}" / "seg.nii", np.where(voxels == 3, enhancing, voxels), LEFT_HANDED)
    os.utime(path, (1e9, 1e9))
    return path


def page_of(client, case):
    return client.post(f"/app/results?case={case}").raise_for_status().json()


def test_the_page_follows_labels_that_were_mixed_up_and_then_swapped(twins):
    labels = label_twin(twins, 1), label_twin(twins, 2)
    _, client = serve(twins)
    before = page_of(client, "p1")
    assert page_of(client, "p1")["id"] == before["id"]
    swap(*labels)
    assert page_of(client, "p1")["volumes_ml"] != before["volumes_ml"]


def test_the_page_follows_doubt_that_another_label_casts_on_the_numbering(twins):
    label_twin(twins, 1)
    label_twin(twins, 2)
    _, client = serve(twins)
    drawn = page_of(client, "p1")
    other = label_twin(twins, 2, enhancing=4)
    client.post("/reload").raise_for_status()
    assert page_of(client, "p1")["origin"] != drawn["origin"]
    other.unlink()
    client.post("/reload").raise_for_status()
    assert page_of(client, "p1")["volumes_ml"] == drawn["volumes_ml"]


def test_like_requests_of_the_page_at_once_share_one_result(studies):
    save_tumor(studies, "p1", 1, labelled=False)
    _, client = serve(studies)
    with ThreadPoolExecutor(3) as pool:
        assert len({result["id"] for result in pool.map(page_of, [client] * 3, ["p1"] * 3)}) == 1


def test_a_waiting_draft_does_not_outlast_its_starters_recipe(twins, tmp_path):
    starters = tmp_path / "starters"
    card_file = shutil.copytree(SHIPPED_STARTERS / "tumor", starters / "tumor") / "card.json"
    before = draft_of(serve(twins, starters=starters)[1], "p1")
    card = json.loads(card_file.read_text())
    card["recipe"]["outline"] = 0.8
    card_file.write_text(json.dumps(card))
    assert 0 < np.count_nonzero(draft_of(serve(twins, starters=starters)[1], "p1")) < np.count_nonzero(before)


def test_a_draft_whose_caller_has_gone_is_kept_but_not_noted_as_shown(studies, predictions):
    save_tumor(studies, "p1", 1, labelled=False)
    service, client = serve(studies)
    viewer = ViewerState(service.workspace.mask_cache, service.workspace.studies.view("p1").case, "")

    def gone_by_the_end():
        if predictions:
            raise ConnectionError

    with pytest.raises(ConnectionError), checking_caller(gone_by_the_end):
        service.model_named(TUMOR.name)({"image": "p1"})
    assert not viewer.last_mask()
    client.post("/infer/tumor?image=p1").raise_for_status()
    assert viewer.last_mask() and len(predictions) == 1


def test_the_first_pick_in_a_large_folder_does_not_walk_it(studies, monkeypatch):
    save_tumor(studies, "p1", 1, labelled=False)
    monkeypatch.setattr(studies_module, "FEW_FILES", 0)
    monkeypatch.setattr(studies_module, "REST_FACTOR", 0)
    _, client = serve(studies)
    monkeypatch.setattr(studies_module, "list_files", lambda *_: pytest.fail("The folder was walked."))
    assert client.post("/activelearning/first", json={}).json()["id"] == "p1"
