"""The web page: its requests, and the page itself in Chromium."""

import io
import os
import shutil
from urllib.parse import urlsplit

import nibabel as nib
import numpy as np
import pydicom
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import expect

import browser
from dicom_support import save_dicom_tumor
from harness import PASSWORD, PlainServer, voxels_of
from support import ORIENTATIONS, save, save_tumor, save_vessels
from vessel_tumor.admin import deletion
from vessel_tumor.admin.demo import tumor_phantom, vessel_phantom
from vessel_tumor.admin.patients import patient_of
from vessel_tumor.imaging.labels import Label
from vessel_tumor.options import ServerOptions
from vessel_tumor.reporting.dashboard import team_view
from vessel_tumor.server.api import create_api
from vessel_tumor.server.routes import page as page_routes
from vessel_tumor.server.service import Service
from vessel_tumor.store.accounts.roles import Role
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.workspace import FILES, Workspace
from vessel_tumor.tasks import TUMOR, VESSEL

HOSTILE = "<img src=x onerror=alert(1)>&#\"'1"
SMALL = (32, 32, 32)


@pytest.fixture
def workspace(studies):
    return Workspace(studies)


@pytest.fixture
def sign_in(workspace):
    api = create_api(Service(workspace, ServerOptions()), dict)

    def client(name, role=Role.CLINICIAN):
        token = workspace.accounts.new_token(workspace.accounts.add(name, role, PASSWORD), "personal")
        return TestClient(api, "http://localhost/app", headers={"Authorization": f"Bearer {token}"})

    return client


def add_version(workspace, task, labels=1, dice=0.5):
    """With the starter's weights."""
    starter = workspace.versions.starter(task)
    changes = {"scores": dict.fromkeys(task.regions, dice), "trained_on": starter.card.trained_on[:1] * labels}
    card = starter.card.model_copy(update=changes | {"int8_dice_lost": None})
    return workspace.versions.add(task, card, starter.weights.read_bytes())


def test_a_result_is_one_mask_its_askers_own_and_audited(studies, workspace, sign_in, tmp_path):
    scan, _ = vessel_phantom(1, (40, 32, 24))
    save(studies / "angio1.nii.gz", scan.voxels, scan.grid.affine, ORIENTATIONS[29])
    own, other = sign_in("clinician1"), sign_in("admin1", Role.ADMIN)
    result = own.post("/results", params={"case": "angio1"}).json()
    address = f"/results/{result['id']}"
    workspace.versions.serve(VESSEL, add_version(workspace, VESSEL).id)
    save(studies / "angio1.nii.gz")
    (tmp_path / "mask.nii.gz").write_bytes(own.get(f"{address}/files/result.nii.gz").content)
    mask = np.asanyarray(nib.as_closest_canonical(nib.load(tmp_path / "mask.nii.gz")).dataobj)
    assert result["volumes_ml"]["vessel"] == pytest.approx(mask.sum() * 0.6**3 / 1000, rel=1e-4) != 0
    assert own.get(address).json()["model_version"].startswith("starter")
    query = {"sequence": "unknown", "plane": "axial", "index": (index := result["planes"]["axial"]["first_shown"])}
    picture = np.array(Image.open(io.BytesIO(own.get(f"{address}/picture", params=query).content)))
    assert np.array_equal(picture[..., 0] != picture[..., 2], mask[::-1, ::-1, index].T)
    assert own.get(f"{address}/picture", params=query | {"index": -1}).status_code == 404
    assert "did not come as DICOM" in own.get(f"{address}/files/result.dcm").json()["detail"]
    assert own.get(f"{address}/files/facts.json").status_code == other.get(address).status_code == 404
    entries = workspace.audit.latest(20, "clinician1", "angio1", "")
    assert {entry.action for entry in entries} == {"segmented", "saw result", "downloaded result"}
    assert not (workspace.labels.all_info() or workspace.reservations.current() or [*studies.glob("labels/*/*")])
    assert "angio1_mask.seg.nrrd" in own.get(f"{address}/files/result.seg.nrrd").headers["content-disposition"]
    deletion.delete(workspace, patient_of(workspace, ["angio1"]), "admin1", own_files=False)
    assert own.get(address).status_code == 404


def test_uploads_stay_in_their_folder_within_limits_and_expire(workspace, sign_in, tmp_path, monkeypatch):
    def send(*names, by=None, content=b"x"):
        return (by or own).post(f"/uploads/{upload}", files=[("files", (name, content)) for name in names])

    own = sign_in("clinician1")
    upload = own.post("/uploads").json()["id"]
    sequences, label = tumor_phantom(1, SMALL)
    stacked = save(tmp_path / "4d.nii", np.stack([one.voxels for one in sequences.values()], -1), label.grid.affine)
    assert send("p1/4d.nii", "p1/.DS_Store", content=stacked.read_bytes()).status_code == 200
    for name in ("../x.nii", "/x.nii", "p1/4d.nii", "p1/4d.nii/x", "p1", "a/" * 20 + "x"):
        assert send(name).status_code == 422, name
    assert send("x.nii", by=sign_in("clinician2")).status_code == 404
    monkeypatch.setattr(page_routes, "PAGE", page_routes.PAGE._replace(files=2))
    assert send("a", "b").status_code == 413
    assert [path.name for path in (workspace.folder / "page").rglob("*") if path.is_file()] == ["4d.nii"]
    assert "4 channels" in own.post("/results", params={"upload": upload}).json()["detail"]
    result = own.post("/results", params={"upload": upload, "sequences": ",".join(sequences)}).json()
    assert result["volumes_ml"]["whole_tumor"] > 0
    purged = [files.pattern for files in FILES if files.purge == "once"]
    assert len([path for pattern in purged for path in workspace.folder.glob(pattern)]) == 2
    for store, name in ((workspace.dropped, upload), (workspace.results, result["id"])):
        store.expire()
        os.utime(store.open("clinician1", name), (0, 0))
        store.expire()
    assert not list(workspace.folder.glob("page/*/*"))


def test_a_stale_request_changes_no_version(workspace, sign_in):
    def change(action, version, served):
        return admin.post(f"/models/vessel/{action}", params={"version": version, "served": served}).status_code

    admin, starter = sign_in("admin1", Role.ADMIN), workspace.versions.served_id(VESSEL)
    for _ in range(3):
        broken = add_version(workspace, VESSEL)
    broken.weights.unlink()
    assert [change("promote", "v1", starter) for _ in range(2)] == [200, 409]
    assert [change("promote", *pair) for pair in (("v2", starter), ("v3", "v1"), ("v2", "v1"))] == [409, 503, 200]
    assert [change("roll-back", "v1", "v2") for _ in range(2)] == [200, 409]
    (model,) = (one for one in admin.get("/team").json()["models"] if one["name"] == "vessel")
    assert (model["served"], model["previous"]) == ("v1", starter)
    done = [entry for entry in workspace.audit.latest(20, "admin1", "vessel", "") if entry.outcome == "done"]
    assert sorted((entry.action, entry.detail) for entry in done) == [
        ("promoted", "v1"),
        ("promoted", "v2"),
        ("rolled back", "v1"),
    ]


def test_each_case_has_the_state_and_annotator_of_the_label_that_counts(studies, workspace):
    verdicts = {"a1": None, "b2": "approved", "c3": "flagged"}
    for seed, (name, verdict) in enumerate(verdicts.items()):
        volume = save_vessels(studies, name, seed, labelled=False, shape=SMALL)
        case = workspace.studies.view(name).case
        workspace.labels.save(case, "final", Label(VESSEL, volume, case.reference), {"annotator": f"annotator{seed}"})
        workspace.labels.update_info(case, "final", {"segmentationMeta": {"status": verdict}})
    assert [(row["state"], row["annotator"]) for row in team_view(workspace)["cases"]] == [
        ("labelled", "annotator0"),
        ("approved", "annotator1"),
        ("flagged", "annotator2"),
    ]


def log_in(page, name):
    expect(page.get_by_label("Name", exact=True)).to_be_focused()
    for text, key in ((name, "Tab"), (PASSWORD, "Enter")):
        page.keyboard.insert_text(text)
        page.keyboard.press(key)
    page.wait_for_url(lambda url: urlsplit(url).path == "/app/")


def tab_to(page, locator):
    for _ in range(40):
        if locator.evaluate("(element) => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("The keyboard does not reach it.")


def coloured_pixels(page, plane):
    expect(page.locator(f"#{plane}")).to_have_attribute("aria-busy", "false")
    return page.locator(f"#{plane} canvas").evaluate(
        """(canvas) => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
            .filter((red, at, all) => at % 4 === 0 && red !== all[at + 2]).length"""
    )


def downloaded(page, title, folder):
    tab_to(page, page.get_by_role("button", name=title))
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    return shutil.copy(download.value.path(), folder / download.value.suggested_filename)


def read_a_stored_case(page, folder):
    expect(page.locator("#found")).to_have_text("3 cases")
    tab_to(page, page.get_by_label("Search"))
    page.keyboard.type("ONERROR\n")
    expect(page.locator("#case")).to_have_text(HOSTILE)
    mask, slider = voxels_of(downloaded(page, "NIfTI", folder)), page.get_by_label("Axial slice")
    assert f"{np.count_nonzero(mask) * 1.5**3 / 1000:.1f} ml" in page.locator("#tables").inner_text()
    tab_to(page, slider)
    index = int(slider.input_value()) - 1
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    assert coloured_pixels(page, "axial") == np.count_nonzero(mask[..., index + 3]) > 0
    page.keyboard.press("o")
    assert coloured_pixels(page, "axial") == 0
    box = page.locator("#axial canvas").bounding_box()
    assert box["width"] / box["height"] == pytest.approx(40 / 44, abs=0.01)
    assert page.locator("#axial .left").inner_text() == "R"
    expect(page.locator("#downloads")).to_contain_text("did not come as DICOM")


def bring_a_dicom_folder(page, folder):
    study, *_ = save_dicom_tumor(folder / "export", 2, shape=(32, 32, 52))
    page.locator("#folder").set_input_files(folder / "export")
    expect(page.locator("#case")).to_have_text(study)
    assert page.locator("#shown input").count() == 4
    assert pydicom.dcmread(downloaded(page, "DICOM SEG", folder)).StudyInstanceUID == study


def drop_an_angiogram(page, path):
    transfer = page.evaluate_handle(
        """(bytes) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "dropped7_tof.nii.gz"));
            return transfer;
        }""",
        list(path.read_bytes()),
    )
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})
    expect(page.locator("#case")).to_have_text("dropped7_tof")
    assert coloured_pixels(page, "coronal") > 0
    expect(page.locator("#coronal")).to_contain_text("projection")
    expect(page.locator("#tables")).to_contain_text("Centre lines")


def use_the_account_page(page, server):
    page.get_by_role("link", name="Account: clinician1").click()
    page.get_by_label("Your password").fill(PASSWORD)
    page.get_by_role("button", name="Make an address").click()
    personal = page.get_by_label("Personal address").input_value().removeprefix(server.url)
    assert server.request("GET", f"{personal}/app/setting").json()["name"] == "clinician1"
    with page.expect_navigation():
        page.get_by_role("button", name="Revoke").last.click()
    assert server.request("GET", f"{personal}/app/setting").status_code == 401
    page.get_by_role("button", name="Sign out").click()


def lead_the_team(page, workspace):
    add_version(workspace, TUMOR, 2, 0.625)
    add_version(workspace, TUMOR, 5, 0.75)
    workspace.reservations.take([HOSTILE], "annotator1", 600)
    with workspace.runs.exclusive():
        workspace.runs.record(TUMOR, Run(message="Training", progress=0.4))
        page.get_by_role("link", name="Team").click()
        expect(page.locator("#runs")).to_contain_text("tumor, 40%: Training")
    expect(page.locator("#evidence-tumor-v2")).to_contain_text("0.750")
    assert page.locator("#models circle").count() == 6
    assert page.locator("#counts tr").last.inner_text().split() == ["All", *"1101003"]
    page.get_by_label("Annotator").select_option("annotator1")
    assert page.locator("#filtered tbody tr").inner_text().split("\t") == [HOSTILE, "tumor", "reserved", "annotator1"]
    for version in ("v1", "v2"):
        page.get_by_role("button", name=f"Promote {version}").press("Enter")
        expect(page.get_by_role("row", name=version)).to_contain_text("Served")
    page.get_by_role("button", name="Roll back to v1").press("Enter")
    expect(page.get_by_role("row", name="v1")).to_contain_text("Served")
    assert workspace.versions.served_id(TUMOR) == "v1"


@pytest.mark.skipif(not browser.PROGRAM, reason="Chromium is absent")
def test_the_page_in_a_browser(studies, workspace, tmp_path):
    save_tumor(studies, HOSTILE, 1, labelled=False)
    for number in (1, 2):
        save_vessels(studies, f"angio{number}", number, labelled=number == 1, shape=(64, 64, 48))
    requests, faults = [], []
    with PlainServer(studies, tmp_path / "server", draft_ahead="off") as server, browser.chromium() as context:
        for role in ("clinician", "admin"):
            server.add_account(f"{role}1", role)
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(server.url)
        log_in(page, "clinician1")
        read_a_stored_case(page, tmp_path)
        expect(page.locator("nav a:visible")).to_have_text(["Cases", "Account: clinician1"])
        context.clear_cookies()
        page.keyboard.press("ArrowLeft")
        log_in(page, "clinician1")
        expect(page.locator("#case")).to_have_text(HOSTILE)
        assert not page.locator("img").count()
        bring_a_dicom_folder(page, tmp_path)
        drop_an_angiogram(page, studies / "angio2.nii.gz")
        use_the_account_page(page, server)
        log_in(page, "admin1")
        lead_the_team(page, workspace)
    assert not faults
    assert all(url.startswith((f"{server.url}/", f"blob:{server.url}/")) for url in requests)
