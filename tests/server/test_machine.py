"""An unusable GPU, a hung trainer, SIGTERM, and what a failure may tell a client."""

import errno
import json
import shutil
import socket
import sys

import pytest
import torch
from fastapi.testclient import TestClient

from harness import PASSWORD, REPOSITORY, PlainServer, Server
from released import phantoms
from support import save_vessels, wait_for
from vessel_tumor.errors import Refusal
from vessel_tumor.failures import failure_reason
from vessel_tumor.inference import drafts
from vessel_tumor.learning import devices
from vessel_tumor.learning.distributed import ProcessGroup
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import VESSEL
from vessel_tumor.training import worker

SECRET = "DOE^JANE"
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")


@pytest.fixture
def served(studies, tmp_path):
    """Two angiograms, of which one is labelled, and a small model."""
    save_vessels(studies, "angio1", 1)
    phantoms.write(studies / "angio2.nii", phantoms.scanned(100 + 200 * phantoms.vessel_label(1).astype(int), 1), 0.6)
    shutil.unpack_archive(REPOSITORY / "tests/released/format-5.zip", tmp_path / "frozen")
    shutil.copytree(tmp_path / "frozen/studies/.vessel_tumor/models/vessel/v1", tmp_path / "starters/vessel")
    return Workspace(studies, starters=tmp_path / "starters")


def client_of(workspace):
    service = Service(workspace, ServerOptions())
    return TestClient(create_api(service, service.info), "http://localhost", client=("127.0.0.1", 1))


def infer(client, model="vessel", **params):
    return client.post(f"/infer/{model}?image=angio2&output=json", data={"params": json.dumps(params)})


@pytest.fixture
def listed_gpus(monkeypatch):
    devices.gpu_fault.cache_clear()
    yield lambda count: monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    devices.gpu_fault.cache_clear()


@needs_no_gpu
def test_an_unusable_gpu_is_tried_once_and_the_cpu_does_the_work(served, listed_gpus, train, caplog):
    listed_gpus(1)
    client = client_of(served)
    info = client.get("/info/").json()
    assert info["device"]["name"] == "cpu" and "GPU 0 cannot be used" in info["device"]["note"]
    assert info["models"]["vessel"]["config"]["device"] == ["cpu"]
    assert infer(client, device="cuda").json()["volumes_ml"]["vessel"] > 0
    assert "GPU 0 cannot be used" in infer(client, device="cuda:0").json()["detail"]
    assert list(client.post("/scoring/uncertainty?run_sync=true").json()["result"]["scores"]) == ["angio2"]
    assert info["device"]["note"] in train(1, VESSEL, on=served, hold_out=False).notes
    assert ProcessGroup(1, 2, 1).device("auto").type == "cpu"
    assert caplog.text.count("GPU 0 cannot be used") == 1


def test_the_first_gpu_that_works_is_taken_though_it_is_full(listed_gpus, monkeypatch):
    def ones(*_, device):
        raise RuntimeError(["CUDA error: no kernel image is available", "CUDA error: out of memory"][device.index])

    listed_gpus(2)
    monkeypatch.setattr(torch, "ones", ones)
    assert devices.device_named("auto") == torch.device("cuda:1") and not devices.fallback_reason()
    assert devices.device_names() == ["cuda", "cuda:1", "cpu"]
    with pytest.raises(Refusal, match="GPUs that work"):
        ProcessGroup(0, 2, 0).device("auto")


def test_a_fault_of_the_model_is_no_cases_refusal_and_a_stored_one_does_not_last(served):
    weights, case = served.versions.get(VESSEL).weights, served.studies.view("angio2").case
    sound = weights.read_bytes()
    weights.unlink()
    weights.write_bytes(sound[:99])
    job = client_of(served).post("/scoring/uncertainty?run_sync=true").json()
    assert job["status"] == "ERROR" and "weights" in job["error"]
    assert served.assessments.of(case).version is None
    served.assessments.update(case, features=b"", version="v1", compared="v1")
    client_of(served)
    assert not any(served.assessments.of(case)) and served.assessments.of(case).features is None


def test_an_unexpected_errors_text_reaches_neither_client_nor_log(served, monkeypatch, caplog):
    def broken(*_):
        try:
            raise KeyError(SECRET)
        except KeyError as error:
            raise ValueError(f"Invalid value for VR PN: {SECRET}") from error

    monkeypatch.setattr(drafts, "segment", broken)
    client = client_of(served)
    reply = infer(client)
    assert reply.status_code == 500
    jobs = [client.post(f"{path}?run_sync=true") for path in ("/batch/infer/vessel", "/scoring/uncertainty")]
    for text in (reply.text, *(job.text for job in jobs), client.get("/logs/").text, caplog.text):
        assert "ValueError" in text and SECRET not in text
    assert "in broken" in caplog.text
    assert failure_reason(OSError(errno.EACCES, SECRET, SECRET)) == "The system reports: Permission denied."


def test_unknown_options_get_a_note_and_the_clients_own_keys_none(served):
    client = client_of(served)
    slicer = {"client_id": "user-xyz", "result_extension": ".nrrd", "result_dtype": "uint8", "series": ""}
    ohif = {"result_compress": False, "restore_label_idx": False, "label_prompt": [1]}
    clicks = {"vessel": [[9, 9, 9]], "background": [], "Segment_1": [], "label": "vessel", "reset_state": True}
    for model, own in (("vessel", {}), ("vessel_slices", {"slices": 2, "frames": False}), ("vessel_clicks", clicks)):
        (note,) = infer(client, model, threshold=0.3, **slicer, **own).json()["notes"]
        assert "ignored: 'threshold'." in note
        assert infer(client, model, **slicer, **ohif, **own).json()["notes"] == []
    batch = client.post("/batch/infer/vessel?run_sync=true", json={"threshold": 0, "multi_gpu": False}).json()
    assert "ignored: 'threshold'." in batch["result"]["notes"][0]


def with_trainer(monkeypatch, tmp_path, source):
    """The server's trainer runs this first."""
    (program := tmp_path / "python").write_text(f"#!{sys.executable}\n{source}")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(program))


def test_a_hung_trainer_is_ended_with_its_children_and_one_that_reports_is_not(served, monkeypatch, tmp_path):
    source = f"""
import os, signal, time
for step in range(8):
    print({worker.MARK!r} + f'["progress", "step {{step}}"]', flush=True)
    time.sleep(0.4)
os.fork()
os.kill(os.getpid(), signal.SIGSTOP)
"""
    with_trainer(monkeypatch, tmp_path, source)
    monkeypatch.setattr(worker, "SILENT_SECONDS", 2)
    client = client_of(served)
    job = client.post("/train/vessel?run_sync=true", json={"minutes": 0.001}).json()
    assert job["status"] == "ERROR" and "Training hung" in job["error"] and "step 7" in job["details"]
    assert client.get("/info/").json()["train_stats"]["vessel"]["status"] == "ERROR"
    assert client.get("/train/?check_if_running=true").status_code == 404


def test_a_trainers_errors_and_warnings_reach_neither_client_nor_log(served, monkeypatch, tmp_path, caplog):
    source = f"""
import runpy, sys, warnings
from vessel_tumor.training import reading
def broken(*_, name={SECRET!r}):
    warnings.warn(name)
    raise ValueError(name)
reading.read_example = broken
sys.argv = sys.argv[-2:]
runpy.run_module({worker.MODULE!r}, run_name="__main__")
"""
    with_trainer(monkeypatch, tmp_path, source)
    client = client_of(served)
    job = client.post("/train/vessel?run_sync=true", json={"minutes": 1})
    for text in (job.text, client.get("/info/").text, caplog.text):
        assert "ValueError" in text and SECRET not in text
    assert "Reading case 1" in job.text and "in broken" in caplog.text


def test_sigterm_ends_either_server_despite_a_stalled_upload_and_plain_http_is_refused(tmp_path):
    servers, uploads = [], []
    for kind in (Server, PlainServer):
        (tmp_path / kind.__name__).mkdir()
        servers.append(kind(tmp_path / kind.__name__, tmp_path / f"{kind.__name__}-client"))
    with servers[0], servers[1]:
        for server in servers:
            token, login = server.add_account("admin1", "admin"), {"username": "admin1", "password": PASSWORD}
            for scheme, status in (("http", 403), ("https", 200)):
                proxied = {"X-Forwarded-For": "192.0.2.7", "X-Forwarded-Proto": scheme}
                assert server.request("POST", "/auth/token", data=login, headers=proxied).status_code == status
            uploads.append(upload := socket.create_connection(("127.0.0.1", server.port)))
            upload.sendall(
                f"PUT /datastore/image HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
                "Content-Type: multipart/form-data; boundary=x\r\nContent-Length: 9999\r\n\r\n--x\r\n".encode()
            )
            wait_for(lambda server=server, token=token: "begun" in server.request("GET", "/audit/", token).text)
            server.process.terminate()
        for server, upload in zip(servers, uploads, strict=True):
            server.process.wait(30)
            upload.close()
            assert "Traceback" not in server.log.read_text()
