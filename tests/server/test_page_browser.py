"""The web page in Chromium."""

import io
import shutil
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import nibabel as nib
import numpy as np
import pydicom
import pytest
from PIL import Image
from playwright.sync_api import expect

import browser
from data_support import submit
from dicom_support import save_dicom_tumor
from harness import PASSWORD, PlainServer, dice
from orthanc import Orthanc
from page_support import PERSON, SMALL, add_version, box, save_visit
from support import ORIENTATIONS, save, save_vessels
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.pictures import PLANES
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR

pytestmark = pytest.mark.skipif(not browser.PROGRAM, reason="Chromium is absent")
HOSTILE = "<img src=x onerror=alert(1)>&#\"'1"
SHAPE, SPACING = (40, 44, 30), np.array([1.5, 1.5, 2])
# Off every middle, and with a step, so that each flip and each neighbouring slice looks different.
DRAWN = box(SHAPE, (22, 32), (10, 20), (16, 23), value=2) | box(SHAPE, (26, 32), (10, 30), (21, 23), value=2)
VISIT = (48, 52, 48)


@contextmanager
def tab_of(server):
    """Fails on a script's error, on a breach of the page's policy, and on a request to another host."""
    requests, faults = [], []
    with browser.chromium() as context:
        page = context.new_page()
        page.set_viewport_size({"width": 1100, "height": 720})
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(server.url)
        yield page
    assert not faults
    assert all(url.startswith((f"{server.url}/", f"blob:{server.url}/", "data:")) for url in requests)
    # A proxy would log them.
    assert not any(word in url.lower() for url in requests for word in ("qz4711", "ntom", "dropped7"))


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


def pixels_of(page, selector, canvas="#slices"):
    expect(page.locator(canvas)).to_have_attribute("aria-busy", "false")
    return np.asarray(Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB"), int)


def marked(pixels):
    """The classes' colours all have more red or green than blue, and the cross has not."""
    return pixels[..., :2].max(axis=2) - pixels[..., 2] > 8


def slice_as_expected(page, name):
    """The Dice of the overlay on the screen with the label's slice, in its true shape and a radiologist's way up."""
    plane, shown = PLANES[name], marked(pixels_of(page, f"#{name} .frame"))
    index = int(page.get_by_label(f"{name.title()} slice").input_value()) - 1
    section = np.take(DRAWN, index, plane.axis).T[::-1, ::-1] > 0
    extent = np.delete(SHAPE * SPACING, plane.axis)
    width, height = np.rint(extent / extent.max() * len(shown)).astype(int)
    expected = Image.new("1", shown.shape[::-1])
    stretched = Image.fromarray(section).resize((width, height), Image.Resampling.NEAREST)
    expected.paste(stretched, ((shown.shape[1] - width) // 2, (len(shown) - height) // 2))
    assert section.any()
    return dice(shown, np.asarray(expected))


def downloaded(page, title, folder):
    tab_to(page, page.get_by_role("button", name=title))
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    return shutil.copy(download.value.path(), folder / download.value.suggested_filename)


def read_a_stored_case(page, folder):
    expect(page.locator("#found")).to_have_text("6 cases")
    tab_to(page, page.get_by_label("Search"))
    page.keyboard.type("ONERROR\n")
    expect(page.locator("#case")).to_have_text(HOSTILE)
    expect(page.locator("#made")).to_have_text("The label drawn by annotator1")
    assert f"{np.count_nonzero(DRAWN) * SPACING.prod() / 1000:.1f} ml" in page.locator("#tables").inner_text()
    assert np.array_equal(nib.as_closest_canonical(nib.load(downloaded(page, "NIfTI", folder))).dataobj, DRAWN)
    assert min(slice_as_expected(page, name) for name in PLANES) > 0.93
    assert page.locator("#axial .left").inner_text() == "R"
    tab_to(page, page.get_by_label("Axial slice"))
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#axial")).to_contain_text("21 / 30")
    assert slice_as_expected(page, "axial") > 0.93
    expect(page.locator("#downloads")).to_contain_text("did not come as DICOM")


def zoom_window_and_turn(page):
    before = pixels_of(page, "#axial .frame")
    page.get_by_label("Zoom").fill("1.5")
    assert marked(pixels_of(page, "#axial .frame")).sum() / marked(before).sum() == pytest.approx(2.25, rel=0.1)
    page.get_by_label("Zoom").fill("1")
    page.locator("#slices").hover(position={"x": 150, "y": 150})
    page.mouse.down(button="right")
    page.locator("#slices").hover(position={"x": 130, "y": 150})
    page.mouse.up(button="right")
    expect(page.get_by_label("Window")).to_have_value("175")
    page.get_by_label("Level").fill("220")
    page.keyboard.press("o")
    after = pixels_of(page, "#axial .frame")
    assert after.mean() < 0.7 * before.mean() and not marked(after).any()
    # Seen from the front, the patient's right is on the left; from behind, on the right.
    for azimuth, side in (("180", -1), ("0", 1)):
        page.get_by_label("Turn").fill(azimuth)
        # The lower part has the cube of directions.
        lesion = marked(pixels_of(page, "#surfaces", "#surfaces"))[:-80]
        assert np.sign(np.nonzero(lesion)[1].mean() - lesion.shape[1] / 2) == side


def lose_a_picture(page):
    page.route("**/scan-t2*", lambda route: route.abort())
    page.get_by_label("T2", exact=True).check()
    expect(page.locator("#fault")).to_contain_text("does not answer")
    expect(page.locator("#slices")).to_be_hidden()
    page.unroute_all()


def compare_and_go_back(page):
    current = page.locator(".cases [aria-current=true]")
    page.get_by_label("Search").fill("QZ4711")
    expect(page.locator("#cases h3")).to_have_text([PERSON])
    page.get_by_role("button", name="2026-01-15 FLAIR").click()
    page.get_by_role("button", name="Show with the vessels").click()
    expect(page.get_by_role("table", name="Distance to the nearest artery")).to_contain_text("6.0 mm")
    red, green, blue = pixels_of(page, "#surfaces", "#surfaces")[:-80].transpose(2, 0, 1)
    assert ((red > blue + 10) & (blue > green + 10)).sum() > 100
    for date in ("2026-03-31", "2026-01-15"):
        page.get_by_label(f"Compare {PERSON} · {date}").check()
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_role("row", name="lesion 1")).to_contain_text("grown")
    expect(page.get_by_role("row", name="lesion 1")).to_contain_text("+50.0%")
    expect(page.locator("#linked img")).not_to_have_js_property("naturalWidth", 0)
    assert (page.locator("#plots circle").count(), current.count()) == (4, 2)
    page.go_back()
    expect(page.locator("#case")).to_have_text(f"{PERSON} · study of 2026-01-15")
    expect(current).to_have_count(1)
    page.evaluate("history.go(-2)")
    expect(page.locator("#case")).to_have_text(HOSTILE)
    expect(current).to_have_count(0)
    page.get_by_role("button", name="Show the model's mask").click()
    expect(page.locator("#notices")).to_contain_text("A person's label exists")
    page.get_by_role("button", name="Show the person's label").click()
    expect(page.locator("#made")).to_contain_text("annotator1")


def bring_two_patients(page, folder):
    save_dicom_tumor(folder / "export" / "a", 1, ["flair"], shape=SMALL, PatientName="Phantom^One")
    study, *_ = save_dicom_tumor(folder / "export" / "b", 2, shape=(32, 32, 52), PatientName="Phantom^Two")
    page.locator("#folder").set_input_files(folder / "export")
    page.locator("#uploaded .patient", has_text="Phantom, Two").get_by_role("button").click()
    expect(page.locator("#case")).to_contain_text("Phantom, Two")
    assert page.locator("#shown input").count() == 4
    file = downloaded(page, "DICOM SEG", folder)
    assert pydicom.dcmread(file).StudyInstanceUID == study and file.name.startswith("Phantom_Two_")
    # Read in another way, as after Back, the same number may be another patient's.
    expect(current := page.locator("#uploaded [aria-current=true]")).to_have_count(1)
    page.evaluate("location.hash += '&model=tumor'")
    expect(current).to_have_count(0)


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
    expect(page.locator("#coronal img")).not_to_have_js_property("naturalWidth", 0)
    assert marked(pixels_of(page, "#coronal img", "#surfaces")).any()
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
    workspace.reservations.take(["angio2"], "annotator2", 600)
    with workspace.runs.exclusive():
        workspace.runs.record(TUMOR, Run(message="Training", progress=0.4))
        page.get_by_role("link", name="Team").click()
        expect(page.locator("#runs")).to_contain_text("tumor, 40%: Training")
    expect(page.locator("#evidence-tumor-v2")).to_contain_text("0.750")
    assert page.locator("#models circle").count() == 6
    assert page.locator("#counts tr").last.inner_text().split() == ["All", *"0105006"]
    page.get_by_label("Annotator").select_option("annotator1")
    assert page.locator("#filtered tbody tr").inner_text().split("\t") == [HOSTILE, "tumor", "labelled", "annotator1"]
    for version in ("v1", "v2"):
        page.get_by_role("button", name=f"Promote {version}").press("Enter")
        expect(page.get_by_role("row", name=version)).to_contain_text("Served")
    page.get_by_role("button", name="Roll back to v1").press("Enter")
    expect(page.get_by_role("row", name="v1")).to_contain_text("Served")
    assert workspace.versions.served_id(TUMOR) == "v1"


def fill(studies, workspace):
    sequences, label = tumor_phantom(1, SHAPE)
    affine = np.diag([*SPACING, 1])
    for name, volume in sequences.items():
        save(studies / f"{HOSTILE}_{name}.nii.gz", volume.voxels, affine, ORIENTATIONS[29])
    submit(workspace, HOSTILE, Volume(DRAWN, Grid(SHAPE, affine)), client_id="annotator1")
    for number in (1, 2):
        save_vessels(studies, f"angio{number}", number, labelled=number == 1, shape=(64, 64, 48))
    for date, start, sequences in (("20260331", 11, ["flair"]), ("20260115", 14, ["flair", "tof"])):
        study, label = save_visit(studies / date, date, sequences, VISIT)
        submit(workspace, study, label, voxels=box(VISIT, (start, 20), (20, 30), (20, 30), value=2))
    submit(workspace, f"{study}_tof", label, voxels=box(VISIT, (24, 26), (24, 26), (6, 42)))


def test_the_page_in_a_browser(studies, tmp_path):
    fill(studies, workspace := Workspace(studies))
    with PlainServer(studies, tmp_path / "server", draft_ahead="off", auto_train="off") as server:
        for role in ("clinician", "admin"):
            server.add_account(f"{role}1", role)
        with tab_of(server) as page:
            log_in(page, "clinician1")
            read_a_stored_case(page, tmp_path)
            zoom_window_and_turn(page)
            lose_a_picture(page)
            compare_and_go_back(page)
            expect(page.get_by_role("link")).to_have_text(["Cases", "Account: clinician1"])
            expect(page.locator("canvas[aria-busy=false]")).to_have_count(2)
            page.context.clear_cookies()
            page.get_by_label("Search").fill("x")
            log_in(page, "clinician1")
            expect(page.locator("#case")).to_have_text(HOSTILE)
            assert not page.locator("img").count()
            bring_two_patients(page, tmp_path)
            drop_an_angiogram(page, studies / "angio2.nii.gz")
            use_the_account_page(page, server)
            log_in(page, "admin1")
            page.get_by_role("button", name="onerror").click()
            link = page.get_by_role("link", name="Label this case").get_attribute("href")
            assert parse_qs(urlsplit(link).query) == {"case": [HOSTILE]}
            lead_the_team(page, workspace)
    assert "QZ4711" not in server.log.read_text()


def test_an_archives_patients_are_named_unfetched_and_a_mask_is_sent(archive_programs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    save_visit(tmp_path / "in", "20260115")
    with Orthanc(tmp_path / "orthanc") as pacs:
        pacs.store(tmp_path / "in")
        Workspace(pacs.url).catch_up()
        with PlainServer(pacs.url, tmp_path / "server", draft_ahead="off") as server, tab_of(server) as page:
            expect(page.locator("#cases h3")).to_have_text([PERSON])
            assert not [*server.workspace.rglob("*.zip")]
            page.get_by_label("Search").fill("zwolf")
            page.keyboard.press("Enter")
            page.get_by_role("button", name="Send to the archive").click()
            expect(page.locator("#status")).to_contain_text("The archive now holds")
            assert len(pacs.segs()) == 1
