"""The app from Python, with the requests that any MONAI Label app takes."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import requests
from fastapi.testclient import TestClient
from monailabel.interfaces.exception import MONAILabelException
from monailabel.interfaces.tasks.batch_infer import BatchInferImageType
from monailabel.utils.async_tasks.task import AsyncTask

from support import itk_affine, itk_voxels, save, save_tumor, save_vessels
from vessel_tumor.server.api import create_api
from vessel_tumor.server.monailabel.app import VesselTumorApp

SMALL = (32, 32, 32)


@pytest.fixture
def app(studies, tmp_path, monkeypatch):
    monkeypatch.setattr(AsyncTask, "run", lambda *_, **__: pytest.fail("It ran a stock job."))
    monkeypatch.setattr(requests, "post", lambda *_, **__: pytest.fail("It called itself over HTTP."))
    save_vessels(studies, "a1", 1)
    save_vessels(studies, "a2", 2, labelled=False, shape=SMALL)
    save_tumor(studies, "p1", 3, labelled=False, shape=SMALL)
    threads = set(threading.enumerate())
    app = VesselTumorApp(str(tmp_path), str(studies), {})
    assert set(threading.enumerate()) <= threads
    return app


def test_an_id_a_file_a_folder_and_the_route_give_one_mask(app, studies, tmp_path, monkeypatch):
    outside = shutil.copytree(studies, tmp_path / "p1", ignore=shutil.ignore_patterns("a?*", ".*"))
    before = set(outside.rglob("*"))
    monkeypatch.chdir(tmp_path)
    answer = app.infer({"model": "tumor", "image": "p1", "save_label": "true"})
    mask = itk_voxels(answer["file"])
    assert (answer["label"], answer["tag"]) == ("p1", "original")
    assert app.datastore().get_labels_by_image_id("p1") == {"original": "p1"}
    assert answer["params"]["volumes_ml"]["whole_tumor"] == pytest.approx(np.count_nonzero(mask) * 1.5**3 / 1000, 1e-3)
    assert mask.any()
    for image in (str(outside / "p1_flair.nii.gz"), outside):
        request = {"model": "tumor", "image": image, "output_dir": "masks", "params": {"result_extension": ".nrrd"}}
        answer = app.infer(request)
        assert Path(answer["label"]).match("masks/*.nrrd")
        assert np.array_equal(itk_voxels(answer["label"]), mask)
        assert not any("Unknown" in note for note in answer["params"]["notes"])
    assert set(outside.rglob("*")) == before

    client = TestClient(create_api(app.service, app.info), "http://localhost", client=("127.0.0.1", 1))
    (tmp_path / "sent.nii.gz").write_bytes(client.post("/infer/tumor?image=p1&output=image").content)
    assert np.array_equal(itk_voxels(tmp_path / "sent.nii.gz"), mask)
    assert client.post("/infer/tumor", params={"image": str(outside)}).status_code == 404


def test_a_click_corrects_the_mask_that_label_names(app, studies, tmp_path):
    drawn = np.zeros(SMALL, np.uint8)
    drawn[2:4, 2:4, 2:6] = drawn[26:28, 26:28, 22:28] = 1
    label = save(tmp_path / "drawn.nii.gz", drawn, itk_affine(studies / "a2.nii.gz"))
    answer = app.infer({"model": "vessel_clicks", "image": "a2", "label": str(label), "background": [[2, 2, 3]]})
    mask = itk_voxels(answer["file"])
    assert (mask[2, 2, 3], mask[26, 26, 24]) == (0, 1)


def test_refusals_are_stock_exceptions_and_no_prediction_becomes_final(app, studies):
    final = {"model": "vessel", "image": "a2", "save_label": True, "label_tag": "final"}
    for method, request, reason in [
        (app.infer, final, "cannot be stored as `final`"),
        (app.batch_infer, final, "cannot be stored as `final`"),
        (app.infer, {"model": "vessel", "image": studies / "a2.nii.gz", "save_label": True}, "needs a stored case"),
        (app.infer, {"model": "vessel", "image": np.zeros(SMALL)}, "must be a case's id"),
        (app.infer, {"image": "a2"}, "no model"),
        (app.batch_infer, {"model": "vessel", "images": "a2"}, "must be all"),
        (app.train, {"model": "vessel", "max_epochs": 1}, "minutes"),
        (app.scoring, {"method": "dice"}, "no scoring method"),
    ]:
        with pytest.raises(MONAILabelException, match=reason):
            method(request)
    assert app.datastore().get_labels_by_image_id("a2") == {}


def test_picking_scoring_and_batches(app):
    sample = app.next_sample({"strategy": "first", "model": "vessel"})
    assert (sample["id"], Path(sample["path"]).name) == ("a2", "a2.nii.gz")
    assert app.next_sample({"model": "vessel"}) == {}
    assert {"a2", "p1"} <= app.scoring({"method": "uncertainty"})["scores"].keys()
    drafts = app.batch_infer({"model": "vessel", "images": BatchInferImageType.IMAGES_UNLABELED})
    assert {case: draft["params"]["label_names"] for case, draft in drafts.items()} == {"a2": {"vessel": 1}}
    drafts = app.batch_infer({"model": "vessel", "images": ["p1", "a1", "a2"], "max_batch_size": 2})
    assert {case: draft.get("label") for case, draft in drafts.items()} == {"p1": None, "a1": "a1"}
    assert app.async_scoring(None)["uncertainty"]["request"] == {"method": "uncertainty"}
    app.service.scoring.queue.stop()


def test_training_returns_the_finished_run(app):
    run = app.train({"model": "vessel", "minutes": 0.02})
    assert run["status"] == app.info()["train_stats"]["vessel"]["status"] == "DONE"
    queued = app.async_training(None, {"vessel": {"minutes": 2}})
    app.service.training.stop()
    assert {name: job["request"]["minutes"] for name, job in queued.items()} == {"vessel": 2}
