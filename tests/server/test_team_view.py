"""The Team view and the account page say what is so now: their requests, and both in Chromium."""

import json
import os
import re
import threading
from urllib.parse import urlsplit

import pytest
from argon2 import PasswordHasher
from fastapi.testclient import TestClient
from playwright.sync_api import expect

import browser
from harness import PASSWORD, PlainServer
from support import save_tumor, save_vessels
from vessel_tumor.imaging.labels import Label
from vessel_tumor.options import ServerOptions
from vessel_tumor.reporting.dashboard import team_view
from vessel_tumor.server.api import create_api
from vessel_tumor.server.background.jobs import Job
from vessel_tumor.server.service import Service
from vessel_tumor.store.accounts import store
from vessel_tumor.store.accounts.roles import Role
from vessel_tumor.store.models.cards import Comparison, PatientScores
from vessel_tumor.store.models.runs import KILLED, HeldBack, Run
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, VESSEL

MARKUP = "<img src=x onerror=alert(1)>"
SMALL = (32, 32, 32)
WAITS = "Mean Dice 0.700 on 2 unseen patients. It has earned promotion, which waits for an admin."


@pytest.fixture(autouse=True)
def quick_hashes(monkeypatch):
    monkeypatch.setattr(store, "_hasher", PasswordHasher(1, 8, 1))


@pytest.fixture
def workspace(studies):
    return Workspace(studies)


@pytest.fixture
def service(workspace):
    return Service(workspace, ServerOptions())


@pytest.fixture
def client(service):
    return TestClient(create_api(service, dict), "http://localhost/app", client=("127.0.0.1", 1))


def add_version(workspace, task, rival=None, patients=None, **changes):
    """Store the starter's weights again. `patients` gives each one's Dice for the rival, and for this version."""

    def scores(dice):
        return dict.fromkeys((*task.regions, *task.labels), dice)

    starter = workspace.versions.starter(task)
    if rival:
        paired = {name: PatientScores(rival=scores(old), own=scores(new)) for name, (old, new) in patients.items()}
        changes |= {"comparison": Comparison(rival=rival, scores=scores(0.4), patients=paired), "scores": scores(0.5)}
    card = starter.card.model_copy(update=changes | {"int8_dice_lost": None})
    return workspace.versions.add(task, card, starter.weights.read_bytes())


def damage(path):
    path.chmod(0o644)
    path.write_bytes(path.read_bytes()[:100])


def submit(workspace, name, volume, tag="final"):
    case = workspace.studies.view(name).case
    workspace.labels.save(case, tag, Label(case.task, volume, case.reference), {"annotator": "annotator1"})


def judge(workspace, name, status, tag="final", **more):
    workspace.labels.update_info(
        workspace.studies.view(name).case, tag, {"segmentationMeta": {"status": status, **more}}
    )


def states(client):
    return [(row["model"], row["status"]) for row in client.get("/training").json()]


def test_damaged_weights_are_not_rolled_back_to_and_a_damaged_card_can_be_left(workspace, client):
    first, second, _ = (add_version(Workspace(workspace.root), VESSEL) for _ in range(3))
    for version in (first, second):
        Workspace(workspace.root).versions.serve(VESSEL, version.id)
    damage(first.weights)
    for action in ("roll-back", "promote"):
        reply = client.post(f"/models/vessel/{action}", params={"version": "v1", "served": "v2"})
        assert (reply.status_code, reply.json()["detail"]) == (503, "The weights of version v1 are missing or damaged.")
    assert workspace.versions.served_id(VESSEL) == "v2"
    damage(second.weights.with_name("card.json"))
    assert "card of version v2 is damaged" in str(team_view(Workspace(workspace.root))["models"])
    assert client.post("/models/vessel/promote", params={"version": "v3", "served": "v2"}).json() == {"served": "v3"}


def test_a_run_counts_from_its_request_and_one_without_a_trainer_has_failed(workspace, service, client):
    workspace.runs.record(VESSEL, Run(status="DONE"))
    workspace.runs.record(TUMOR, Run(message="Training"))
    assert states(client) == [("tumor", "ERROR"), ("vessel", "DONE")]
    for alive in (workspace.runs.exclusive(), workspace.runs.supervising(VESSEL)):
        workspace.runs.record(TUMOR, Run(message="Training"))
        with alive:
            workspace.runs.begin(VESSEL)
            assert states(client) == [("vessel", "RUNNING"), ("tumor", "ERROR")]
            assert [trainer.stats()["status"] for trainer in service.trainers.values()].count("RUNNING") == 1
        assert service.trainers["vessel"].stats()["message"] == KILLED
    workspace.runs.record(VESSEL, Run(status="DONE"))
    release = threading.Event()
    first, last = (Job({"model": name}, lambda _: {"waited": release.wait(60)}) for name in ("vessel", "tumor"))
    for job in (first, last):
        service.training.submit(job, enqueue=True)
    assert states(client) == [("vessel", "RUNNING"), ("tumor", "ERROR"), ("tumor", "QUEUED")]
    first.say("Done")
    assert states(client)[0] == ("vessel", "DONE")
    release.set()
    assert last.finished.wait(60)


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ("v1 is now served. Better.", "v1 is now served. Better."),
        ("v2 is kept, but not served. No better.", "v2 is kept, but not served. No better."),
        ("v1 is kept, but not served. No better.", "v1 has been promoted since. The verdict then: No better."),
        ("Stopped. v2 is now served.", "Stopped. v2 was served then, but v1 is now."),
    ],
)
def test_a_runs_message_follows_what_is_served(workspace, client, message, line):
    workspace.versions.serve(VESSEL, add_version(workspace, VESSEL).id)
    workspace.runs.record(VESSEL, Run(status="DONE", message=message))
    assert [row["line"] for row in client.get("/training").json()] == [line]


def held(workspace, reason, *names):
    labels = workspace.reviews.counted([workspace.studies.view(name).case for name in names])
    return {name: HeldBack(reason=reason, label=label.state) for name, label in labels.items()}


def test_a_held_back_label_is_listed_until_someone_has_seen_to_it(studies, workspace, run):
    def held_back():
        rows = json.loads(run("team", studies, "--json"))["to_settle"]
        return [row["case"] for row in rows if "holds it back" in row["reason"]]

    names = ["approved1", "flagged1", "own1", "own2", "redone1"]
    volumes = {
        name: save_vessels(studies, name, seed, labelled="own" in name, shape=SMALL) for seed, name in enumerate(names)
    }
    for name in ("approved1", "flagged1", "redone1"):
        submit(workspace, name, volumes[name])
    slips = held(workspace, "it marks another place", *names)
    workspace.runs.record(VESSEL, Run(held_back=slips | {"gone1": slips["own1"]}))
    assert held_back() == names
    assert "Training holds it back: it marks another place." in run("team", studies)
    judge(workspace, "approved1", "approved")
    judge(workspace, "flagged1", "flagged")
    submit(workspace, "redone1", volumes["redone1"])
    os.utime(workspace.reviews.counted([workspace.studies.view("own2").case])["own2"].paths[0])
    workspace.runs.begin(VESSEL)
    assert held_back() == ["own1"]


def test_a_new_password_from_an_admin_lifts_a_lockout(workspace, client):
    def sign_in(password):
        form = {"username": "annotator1", "password": password}
        return client.post("http://localhost/auth/token", data=form).status_code

    account = workspace.accounts.add("annotator1", Role.ANNOTATOR, PASSWORD)
    assert [sign_in(one) for one in (*["wrong"] * 5, PASSWORD)] == [*[401] * 5, 429]
    Workspace(workspace.root).accounts.set_password(account, PASSWORD[::-1])
    assert sign_in(PASSWORD[::-1]) == 200


def log_in(page, password=PASSWORD):
    page.get_by_label("Name", exact=True).fill("admin1")
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Sign in").click()


def version_row(page, name):
    return page.get_by_role("row", name=re.compile(f"^{name} "))


def read_the_evidence(page):
    expect(version_row(page, "v2")).to_contain_text("Served")
    expect(page.locator("#runs")).to_contain_text("The last tumor run finished. v2 is now served.")
    expect(page.locator("#runs li")).to_have_text([MARKUP])
    # Alone, v2's 0.650 would look worse than v1's 0.900.
    cells = version_row(page, "v2").locator("td").all_inner_texts()
    assert cells[2:4] == ["v1\nbetter on 1 of 2", "+0.050\n0.600 → 0.650"]
    patients = page.locator("#evidence-tumor-v2 tbody tr")
    expect(patients).to_contain_text(["p2-0.1000.700 → 0.600", "p1+0.2000.500 → 0.700"])
    assert "deleted1" not in page.content()
    expect(page.locator("#unsettled tbody tr")).to_contain_text([f"holds it back: {MARKUP}", "once it is approved"])


def follow_changes_made_elsewhere(viewer, workspace):
    page = viewer.page
    page.locator("#about-tumor-v1").press("Enter")
    workspace.versions.roll_back(TUMOR)
    judge(workspace, "p1", "approved")
    judge(workspace, "p2", "flagged", comment=f"Too wide {MARKUP}")
    add_version(workspace, TUMOR, "v1", {"p1": (0.5, 0.7), "p2": (0.7, 0.7)}, notes=[WAITS])
    workspace.runs.record(VESSEL, Run(message="Training", progress=0.4))
    expect(page.locator("#runs .fault")).to_contain_text("The last vessel run failed.")
    expect(version_row(page, "v1")).to_contain_text("Served")
    expect(version_row(page, "v3")).to_contain_text("Earned promotion")
    expect(page.locator("#runs")).to_contain_text("v2 was served then, but v1 is now.")
    expect(page.locator("#unsettled tbody tr")).to_have_count(2)
    expect(page.locator("#unsettled")).to_contain_text(f"Too wide {MARKUP}")
    assert page.locator("#counts tr").last.inner_text().split() == ["All", *"0000112"]
    expect(page.locator("#about-tumor-v1")).to_be_focused()
    assert page.locator("#evidence-tumor-v1").evaluate("(details) => details.open")
    assert not page.locator("img").count()
    viewer.keep_screenshot("team")


def outlast_an_outage(viewer, workspace):
    page = viewer.page
    page.context.set_offline(True)
    expect(page.locator("#fault")).to_contain_text("may be out of date")
    page.context.set_offline(False)
    expect(page.locator("#fault")).to_be_empty()
    damage(workspace.versions.get(TUMOR, "v2").weights)
    viewer.press("Promote v2", answer=True)
    # By then the view has been refreshed, which must not wipe a refusal.
    expect(page.locator("#model-tumor")).to_be_focused()
    expect(page.locator("#fault")).to_contain_text("missing or damaged")
    expect(page.get_by_role("button", name="Promote v2")).to_be_enabled()


def reload_the_account_page(viewer, workspace):
    def send(button, **fields):
        for label, text in fields.items():
            page.get_by_label(label).fill(text)
        with page.expect_navigation():
            viewer.press(button)
        return page.get_by_role("alert").inner_text()

    page, new = viewer.page, PASSWORD[::-1]
    page.get_by_role("link", name="Account: admin1").click()
    assert "is wrong" in send("Make an address", **{"Your password": new})
    page.reload()
    assert "shown once" in send("Make an address", **{"Your password": PASSWORD})
    assert "/u/" in page.get_by_label("Personal address").input_value()
    viewer.keep_screenshot("account")
    page.reload()
    assert not page.get_by_label("Personal address").count()
    assert "is changed" in send("Change the password", **{"Current password": PASSWORD, "New password": new})
    page.reload()
    entries = [(one.action, one.outcome) for one in workspace.audit.latest(-1, "admin1", "admin1")]
    assert sorted(entries) == [("changed password", "done"), ("made token", "done"), ("made token", "refused")]
    workspace.accounts.revoke(workspace.accounts.tokens())
    assert "login had ended" in send("Make an address", **{"Your password": new})
    viewer.keep_screenshot("login-ended")
    log_in(page, new)
    page.wait_for_url(lambda url: urlsplit(url).path == "/auth/account")
    page.context.clear_cookies()
    viewer.press("Sign out")
    expect(page.get_by_role("heading")).to_have_text("Sign in")


@pytest.mark.skipif(not browser.PROGRAM, reason="Chromium is absent")
def test_both_pages_in_a_browser(studies, workspace, tmp_path):
    volumes = {name: save_tumor(studies, name, seed, labelled=False) for seed, name in enumerate(("p1", "p2"))}
    for name, tag in (("p1", "final"), ("p2", "final"), ("p2", "version_1")):
        submit(workspace, name, volumes[name], tag)
    add_version(workspace, TUMOR, workspace.versions.served_id(TUMOR), {"deleted1": (0.88, 0.9)})
    add_version(workspace, TUMOR, "v1", {"p1": (0.5, 0.7), "p2": (0.7, 0.6)}, notes=["Mean Dice 0.650."])
    for name in ("v1", "v2"):
        workspace.versions.serve(TUMOR, name)
    ended = Run(
        status="DONE",
        message="v2 is now served. Mean Dice 0.650.",
        notes=[MARKUP],
        held_back=held(workspace, MARKUP, "p1"),
    )
    workspace.runs.record(TUMOR, ended)
    faults = []
    server = PlainServer(studies, tmp_path / "server", draft_ahead="off", auto_train="off")
    with server, browser.chromium() as context:
        server.add_account("admin1", "admin")
        viewer = browser.Viewer(context, server.url)
        viewer.page.set_viewport_size({"width": 1280, "height": 1500})
        viewer.page.on("pageerror", faults.append)
        viewer.page.goto(server.url)
        log_in(viewer.page)
        viewer.page.get_by_role("link", name="Team").click()
        read_the_evidence(viewer.page)
        follow_changes_made_elsewhere(viewer, workspace)
        outlast_an_outage(viewer, workspace)
        reload_the_account_page(viewer, workspace)
    assert not faults
