"""A department on one real server with TLS and its access log on, asking as Slicer and its Reviewer do."""

import json
import subprocess
from urllib.parse import quote_plus

import pytest
from monailabel.client import MONAILabelClient
from monailabel.client.client import MONAILabelClientException

from harness import PASSWORD, Server
from support import save_vessels
from vessel_tumor.store.workspace import Workspace

NAMES = {"clinician1": "clinician", "annotator1": "annotator", "annotator2": "annotator", "reviewer1": "reviewer"}
VESSEL_ONLY = {"label_info": [{"name": "vessel", "idx": 1}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("department")
    for number in (1, 2, 3):
        save_vessels(folder / "studies", f"angio{number}", number, labelled=False)
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *subject,
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    subprocess.run(command, check=True, capture_output=True)
    running = Server(folder / "studies", folder / "client", auto_train="off")
    running.command += ["--access_log", "--ssl_certfile", str(certificate), "--ssl_keyfile", str(key)]
    running.url, plain_request = running.url.replace("http:", "https:"), running.request
    running.request = lambda *words, **options: plain_request(*words, verify=str(certificate), **options)
    with running:
        running.tokens = {name: running.add_account(name, role) for name, role in (NAMES | {"admin1": "admin"}).items()}
        yield running


class SlicerLogic:
    """Makes a client for each request, and signs in when the server asks for it, as the plugin does."""

    def __init__(self, server, name, password=PASSWORD, prefix=""):
        self._server, self._login, self._prefix, self.token = server, (name, password), prefix, None

    def client(self):
        client = MONAILabelClient(self._server.url + self._prefix, str(self._server.scratch), "typed-in-settings")
        if client.auth_enabled():
            client.update_auth(self.token)
            if not self.token or not client.auth_valid_token():
                self.token = client.auth_token(*self._login)
                client.update_auth(self.token)
        return client

    def next_sample(self):
        config = self.client().info()["strategies"]["first"]["config"]
        options = {key: value[0] if isinstance(value, list) else value for key, value in config.items()}
        return self.client().next_sample("first", options)["id"]

    def download(self, image):
        return self._server.request("GET", f"{self._prefix}/datastore/image?image={quote_plus(image)}")

    def label(self, image):
        path, _ = self.client().infer("vessel", image, {"result_extension": ".nrrd"})
        self.client().save_label(image, path, params=dict(VESSEL_ONLY))
        return path


def label_info(server, case, tag="final"):
    query = {"label": case, "tag": tag}
    return server.request("GET", "/datastore/label/info", server.tokens["admin1"], params=query).json()


def trail(server, **query):
    entries = server.request("GET", "/audit/", server.tokens["admin1"], params=query).json()
    return [(entry["who"], entry["action"], entry["outcome"]) for entry in entries]


def test_slicer_works_through_its_login_dialog_alone(server):
    with pytest.raises(MONAILabelClientException, match="password is wrong"):
        SlicerLogic(server, "annotator1", "wrong").client()
    slicer = SlicerLogic(server, "annotator1")
    image = slicer.next_sample()
    plain, _, ticket = image.rpartition("@t-")
    assert slicer.download(image).ok
    assert image in slicer.client().datastore()["objects"]
    assert ticket not in server.request("GET", "/datastore/?output=all", server.tokens["annotator2"]).text

    for other in (plain, f"angio2@t-{ticket}", f"{image}&image=angio2"):
        assert server.request("GET", f"/datastore/image?image={other}").status_code == 401
    for method, path in (("GET", "/datastore/image/info"), ("POST", "/infer/vessel"), ("PUT", "/datastore/label")):
        assert server.request(method, path, params={"image": image}).status_code == 401

    slicer.label(image)
    info = label_info(server, "angio1")
    assert (info["annotator"], info["client_id"], info["change"]["voxels"]) == ("annotator1", "annotator1", 0)
    actions = ["took case", "saw scan", "segmented", "saved label"]
    assert trail(server, subject="angio1", user="annotator1") == [("annotator1", one, "done") for one in actions]

    accounts = Workspace(server.studies).accounts
    accounts.revoke([token for token in accounts.tokens() if token.kind == "login"])
    assert slicer.download(image).status_code == 401
    assert slicer.client().info()["name"] == "vessel-tumor"
    assert ticket not in server.log.read_text()


def test_slicer_and_its_reviewer_work_through_personal_addresses(server):
    annotator, reviewer = (f"/u/{server.tokens[name]}" for name in ("annotator2", "reviewer1"))
    slicer = SlicerLogic(server, None, prefix=annotator)
    image = slicer.next_sample()
    case = image.partition("@")[0]
    assert slicer.download(image).ok
    path = slicer.label(image)
    verdict = {"segmentationMeta": {"status": "approved", "approvedBy": "someone else"}}

    def review(prefix):
        query, form = {"label": case, "tag": "final"}, {"params": json.dumps(verdict)}
        return server.request("PUT", f"{prefix}/datastore/updatelabelinfo", params=query, data=form).status_code

    assert review(annotator) == 403
    for tag, params in (("final", VESSEL_ONLY | verdict), ("version_1", VESSEL_ONLY)):
        with pytest.raises(MONAILabelClientException, match="needs the role reviewer"):
            slicer.client().save_label(image, path, tag, dict(params))
    for address in ("", "/datastore/?output=all", f"/datastore/image?image={case}", f"/datastore/label?label={case}"):
        assert server.request("GET", reviewer + address).status_code == 200
    slicer.client().save_label(image, path, params=dict(VESSEL_ONLY))
    assert review(reviewer) == 409
    server.request("GET", f"{reviewer}/datastore/label?label={case}")
    assert review(reviewer) == review(f"/u/{server.tokens['admin1']}") == 200
    info = label_info(server, case)
    assert (info["annotator"], info["segmentationMeta"]["approvedBy"]) == ("annotator2", "reviewer1")
    assert {("annotator2", "reviewed label", "refused"), ("reviewer1", "reviewed label", "done")} <= set(
        trail(server, subject=case)
    )
    log = server.log.read_text() + server.request("GET", "/logs/", server.tokens["admin1"]).text
    assert "GET /datastore/?output=all" in log
    assert not any(secret in log for secret in (*server.tokens.values(), PASSWORD))


def test_a_clinician_gets_a_mask_and_changes_nothing(server):
    client = SlicerLogic(server, "clinician1").client
    assert client().infer("vessel", "angio3", {})[1]["volumes_ml"]["vessel"] > 0
    for params in ({"save_label": True}, {"series": "tof=1"}):
        with pytest.raises(MONAILabelClientException, match="needs the role annotator"):
            client().infer("vessel", "angio3", params)
    with pytest.raises(MONAILabelClientException, match="needs the role annotator"):
        client().infer("vessel_slices", "angio1", {})
    client().infer("vessel", "Surname_Given", {}, file=str(server.studies / "angio3.nii.gz"))
    assert "Surname" not in server.request("GET", "/audit/", server.tokens["admin1"]).text


def test_a_refused_upload_hears_why_and_one_client_serves_for_many_requests(server):
    large = server.scratch / "large.nii"
    large.write_bytes(bytes(20 << 20))
    client = SlicerLogic(server, "clinician1").client()
    with pytest.raises(MONAILabelClientException, match="needs the role annotator"):
        client.save_label("large", str(large))
    assert client.info()["name"] == "vessel-tumor"


def test_only_a_reviewer_frees_anothers_case(server):
    def holders(token):
        server.request("DELETE", "/team/reservation", token, params={"image": case, "client_id": "annotator1"})
        return [held["annotator"] for held in server.request("GET", "/team/", reviewer).json()["reservations"]]

    case, reviewer = SlicerLogic(server, "annotator1").next_sample(), server.tokens["reviewer1"]
    assert [holders(server.tokens["annotator2"]), holders(reviewer)] == [["annotator1"], []]
