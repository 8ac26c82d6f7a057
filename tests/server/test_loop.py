"""Training through the real server."""

import json
import shutil

import nibabel as nib
import psutil
import pytest

from harness import SCANS, Server, dice, glioma_split, voxels_of
from loop import Patient, angiogram, glioma, run_loop, score
from support import wait_for
from vessel_tumor.admin.demo import LABELLED, demo_angiogram, tumor_phantom
from vessel_tumor.cli import main
from vessel_tumor.tasks import BUILT_IN

TRUTH = {
    "tumor": ("glioma{}", lambda n: tumor_phantom(n)[1]),
    "vessel": ("angio{}_tof", lambda n: demo_angiogram(n)[1]),
}


@pytest.fixture(scope="module")
def server(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loop")
    studies = shutil.copytree(demo, folder / "studies", ignore=shutil.ignore_patterns("*_seg.nii.gz"))
    with Server(studies, folder / "client", auto_train="off") as running:
        yield running


def submit(server, model, number):
    name, truth = TRUTH[model]
    label = truth(number)
    masks = {name: label.voxels == value for name, value in BUILT_IN[model].labels.items()}
    server.submit_like_slicer(name.format(number), masks, label.grid.affine)


def start_long_run(server):
    submit(server, "vessel", 1)
    server.client.train_start("vessel", {"minutes": 30})
    wait_for(lambda: server.client.info()["train_stats"]["vessel"].get("steps"))
    (trainer,) = psutil.Process(server.process.pid).children()
    return trainer


def test_a_run_that_cannot_work_is_refused_at_once(server):
    """It comes first, while the server has no label."""
    for path, options, cause in [
        ("tumor", {}, "Submit a label first"),
        ("", {"tumor": {"minutes": 1}}, "Submit a label first"),
        ("spleen", {}, "no model"),
        ("tumor", {"minutes": -1}, "minutes"),
        ("tumor", {"gpus": [0]}, "gpus"),
    ]:
        response = server.request("POST", f"/train/{path}", json=options)
        assert 400 <= response.status_code < 500
        assert cause in response.json()["detail"]
    assert not server.client.train_status(check_if_running=True)


@pytest.mark.parametrize("model", ["tumor", "vessel"])
def test_draft_submit_train_and_serve_on_the_demo(server, model):
    name, truth = TRUTH[model]

    def on_a_new_case():
        path, result = server.client.infer(model, name.format(6), {})
        values = BUILT_IN[model].labels.values()
        return result["model_version"], sum(dice(voxels_of(path) == v, truth(6).voxels == v) for v in values) / len(
            values
        )

    starter, before = on_a_new_case()
    for number in LABELLED:
        submit(server, model, number)
    config = server.client.info()["trainers"][model]["config"]
    options = {key: value[0] if isinstance(value, list) else value for key, value in config.items()}
    assert server.client.train_start(model, options | {"minutes": 1})["status"] == "RUNNING"

    # Slicer's progress bar reads the first entry.
    leader, stats = wait_for(
        lambda: (
            (first := next(iter(server.client.info()["train_stats"].items())))[1].get("steps")
            and first[0] == model
            and first
        )
    )
    assert 0 < stats["epoch"] < stats["total_epochs"]
    assert "total_time" not in stats
    submit(server, model, 3)

    status = server.finished_training()
    assert status["status"] == "DONE", status["details"]
    assert status["result"]["served"], status["result"]["message"]
    stats = server.client.info()["train_stats"][leader]
    assert stats["total_time"]
    assert set(stats["scores"]) >= set(BUILT_IN[model].labels)
    version, after = on_a_new_case()
    assert version == status["result"]["version"]
    assert after > max(before, 0.7)

    assert main(["models", str(server.studies), "--model", model, "--rollback"]) == 0
    assert on_a_new_case() == (starter, before)


def test_a_run_can_be_stopped_with_its_queue(server):
    trainer = start_long_run(server)
    versions = server.client.info()["models"]["vessel"]["config"]["version"]
    assert server.request("POST", "/train/vessel", json={}).status_code == 429
    assert server.request("POST", "/train/", json={"vessel": {"minutes": 30}}).ok
    assert server.client.train_stop()["status"] == "STOPPED"
    assert not trainer.is_running()
    assert not server.client.train_status(check_if_running=True)
    info = server.client.info()
    assert info["train_stats"]["vessel"]["status"] == "STOPPED"
    assert info["models"]["vessel"]["config"]["version"] == versions


def test_a_killed_trainer_shows_its_reason_and_changes_nothing(server):
    served = server.client.infer("vessel", "angio6_tof", {})[1]
    start_long_run(server).kill()
    status = server.finished_training()
    assert status["status"] == "ERROR"
    assert "memory" in status["details"][-1]
    assert server.client.infer("vessel", "angio6_tof", {})[1] == served


def test_a_trainer_ends_with_its_server_which_restarts_whole(demo, tmp_path):
    server = Server(shutil.copytree(demo, tmp_path / "studies"), tmp_path / "client")
    with server:
        trainer = start_long_run(server)
    wait_for(lambda: not trainer.is_running() or trainer.status() == psutil.STATUS_ZOMBIE)
    with server:
        assert "cut off" in server.client.info()["train_stats"]["vessel"]["message"]
        assert server.client.datastore()["objects"]["angio1_tof"]["labels"]["final"]["info"]["client_id"] == "user-xyz"


def test_a_new_label_starts_a_run_which_gives_way_to_one_by_hand(demo, tmp_path):
    studies = shutil.copytree(demo, tmp_path / "studies")
    with Server(studies, tmp_path / "client", quiet_minutes="0.02", train_minutes="30") as server:

        def latest():
            return server.request("GET", "/train/").json()

        assert "status" not in latest()
        submit(server, "tumor", 3)
        wait_for(lambda: server.client.info()["train_stats"]["tumor"].get("steps"))
        assert latest()["request"].items() >= {"model": "tumor", "automatic": True, "minutes": 30}.items()
        assert server.client.infer("tumor", server.client.next_sample("auto", {"model": "tumor"})["id"], {})
        assert not server.client.train_start("vessel", {"minutes": 30})["request"]["automatic"]
        assert server.client.info()["train_stats"]["tumor"]["status"] == "STOPPED"
        server.client.train_stop()
        wait_for(
            lambda: (
                latest()["request"]["automatic"] and server.client.info()["train_stats"]["tumor"]["status"] == "RUNNING"
            )
        )
        assert main(["train", str(studies), "--model", "tumor", "--minutes", "0.02"]) == 0
        assert latest()["status"] != "RUNNING"


def test_the_short_loop_on_real_gliomas(real_scans, tmp_path):
    names = glioma_split("pool")[:2]
    data = real_scans(*(f"glioma/pool/{name}" for name in names))
    labelled, scored = (glioma(data, "pool", name) for name in names)
    assert run_loop(tmp_path, "tumor", [labelled], [scored], minutes=1)["mean"]["whole"] > 0.4


def test_the_short_loop_on_real_angiograms(real_scans, tmp_path):
    data = real_scans("mra/manual")

    def middle_slab(name):
        whole = angiogram(data, name)
        slab = Patient(name, [tmp_path / f"{name}.nii"], tmp_path / f"{name}_label.nii")
        for source, target in ((whole.scans[0], slab.scans[0]), (whole.label, slab.label)):
            nib.save(nib.load(source).slicer[60:260, 60:260, 50:110], target)
        return [slab]

    result = run_loop(tmp_path, "vessel", middle_slab("MNI_0656"), middle_slab("MNI_0663"), minutes=0.7)
    assert result["mean"]["vessel"] > 0.6


def test_the_tumor_starter_on_patients_it_has_not_seen(real_scans, tmp_path):
    data, splits = real_scans("glioma/test"), json.loads((SCANS / "splits.json").read_bytes())
    with Server(data / "glioma/test", tmp_path / "client", workspace=str(tmp_path / "state")) as server:
        trained_on = server.request("GET", "/model/info/tumor").json()["trained_on"]
        scores = [score(server, "tumor", glioma(data, "test", name))["dice"]["whole"] for name in glioma_split("test")]
    patients = {use["case"].partition("_ses-")[0] for use in trained_on}
    assert patients == {name for kind in ("glioma", "lowgrade", "controls") for name in splits[kind]["pool"]}
    assert sum(scores) / len(scores) >= 0.85
