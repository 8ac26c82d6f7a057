"""The whole loop in OHIF: a real browser, the real server and a real archive."""

from functools import partial
from urllib.parse import urlsplit

import nibabel as nib
import numpy as np
import pydicom
import pytest
from nibabel.affines import apply_affine
from playwright.sync_api import expect

import browser
from dicom_writer import SEQUENCES, write_series, write_study
from harness import PASSWORD, Server
from ohif_support import (
    BRUSH_MM,
    DISCARD,
    DRAFTED,
    MARKUP,
    REOPENED,
    SAVED,
    acquired,
    assert_no_work_is_lost,
    assert_overlay_shows,
    assert_painted,
    completed,
    deepest,
    draft_of,
    index_of,
    inferred,
    label_info,
    label_of,
    mask_in,
    on_grid_of,
    small_scans,
    stroke_beside,
    voxels,
)
from orthanc import Orthanc
from support import wait_for
from vessel_tumor.server.routes.viewer import BUNDLED, MENDS
from vessel_tumor.tasks import BUILT_IN

NAME = "reader one"


@pytest.fixture(scope="module")
def scans(real_scans):
    return small_scans(real_scans)


@pytest.fixture(scope="module")
def running(archive_programs, scans, tmp_path_factory):
    if not browser.PROGRAM:
        pytest.skip("Chromium is absent")
    folder = tmp_path_factory.mktemp("ohif")
    with (
        Orthanc(folder / "archive") as archive,
        Server(archive.url, folder / "client", workspace=str(folder / "state"), auto_train="false") as server,
        browser.chromium() as context,
    ):
        yield archive, server, browser.Viewer(context, server.url)


@pytest.fixture
def server(running):
    return running[1]


@pytest.fixture
def archive(running):
    for patient in running[0].request("GET", "/patients").json():
        running[0].request("DELETE", f"/patients/{patient}")
    return running[0]


@pytest.fixture
def viewer(running, server, request):
    tab = running[2]
    yield tab
    tab.keep_screenshot(request.node.name)
    tab.leave()
    assert {urlsplit(url).netloc for url in tab.requests} - {""} == {urlsplit(server.url).netloc}


@pytest.fixture
def add_study(archive, server, tmp_path):
    # The cases that earlier tests left are reserved, and so out of the way.
    while "id" in server.request("POST", "/activelearning/first").json():
        pass

    def add(images, alter=lambda folder: None, name="study", **tags):
        volumes = {key: (voxels(image), image.affine) for key, image in images.items() if key in SEQUENCES}
        uids = write_study(tmp_path / name, volumes, **tags)
        alter(tmp_path / name)
        archive.store(tmp_path / name)
        server.request("POST", "/reload").raise_for_status()
        return uids

    return add


def give_frames_private_uids(folder):
    """As Philips does."""
    (path,) = folder.glob("*/*")
    image = pydicom.dcmread(path)
    for frame in image.PerFrameFunctionalGroupsSequence:
        own = pydicom.Dataset()
        own.SOPInstanceUID = pydicom.uid.generate_uid()
        frame.private_block(0x2005, "Philips MR Imaging DD 005", create=True).add_new(0x0F, "SQ", [own])
    image.save_as(path)


def holders(server):
    return {held["case"]: held["annotator"] for held in server.request("GET", "/team/").json()["reservations"]}


def hold_next(viewer, pattern):
    """The list gets the request's route."""
    held = []
    viewer.page.route(pattern, lambda route: held.append(route), times=1)
    return held


def assert_trains_on(viewer, server, task, case):
    # The first answer is made up: a run that the server started itself must not be in the way.
    automatic = {"status": "RUNNING", "request": {"model": task, "automatic": True}, "details": ["Step 1"]}
    viewer.page.route("**/train/?", lambda route: route.fulfill(json=automatic))
    viewer.part("minutes").fill("0.05")
    viewer.press("Train")
    expect(viewer.part("training")).to_have_text(f"{task}, started automatically: Step 1")
    expect(viewer.part("train")).to_be_enabled()
    viewer.page.unroute("**/train/?")
    viewer.page.wait_for_selector(f"#vt-training.done:has-text('{task}:'), #vt-training.fault")
    status = server.finished_training()
    assert (status["status"], status["request"]["model"]) == ("DONE", task), viewer.part("training").inner_text()
    assert status["result"]["message"] in viewer.part("training").inner_text()
    card = server.request("GET", f"/model/info/{task}", params={"version": status["result"]["version"]}).json()
    assert case in [use["case"] for use in card["trained_on"]]


def assert_a_click_spares_strokes_and_ticked_slices(viewer, server, series, scan):
    """On a saved tumour label. The click's answer is made up, so that it claims every voxel for edema."""
    before, ticked = label_of(server, series, scan), index_of(scan, viewer.centre())[2]
    real = inferred(server, "tumor", series, "all", result_extension=".nrrd", result_compress=False)
    start = real.content.index(b"\n\n", real.content.index(b"NRRD")) + 2
    flood = real.content[:start] + b"\2" * before.size + real.content[start + before.size :]
    viewer.tick(viewer.shown_number())
    held = hold_next(viewer, "**/infer/tumor_clicks*")
    viewer.press("Add")
    with viewer.page.expect_request("**/infer/**"):
        viewer.click(apply_affine(scan.affine, (5, 5, ticked + 2)))
    viewer.segments.nth(0).click()
    viewer.choose_tool("Brush")
    expect(viewer.part("add")).to_have_attribute("aria-pressed", "false")
    distance = stroke_beside(viewer, scan, before)
    held[0].fulfill(body=flood, content_type=real.headers["Content-Type"])
    assert viewer.message().startswith("Added")

    assert viewer.do("Save whole volume", answer=True) == SAVED
    flooded = np.full_like(before, 2)
    flooded[..., ticked] = before[..., ticked]
    label = label_of(server, series, scan)
    assert (label[distance == 0] == 1).all()
    assert np.array_equal(label[distance > BRUSH_MM + 1], flooded[distance > BRUSH_MM + 1])
    viewer.do("Undo")
    assert viewer.do("Save label") == SAVED
    assert_painted(label_of(server, series, scan), before, distance, 1)


def test_the_tumor_loop_by_slices_and_clicks_on_an_oblique_descending_series(viewer, server, archive, scans, add_study):
    images = acquired(scans, ["t1c", "flair", "t2", "t1", "tumor"], "LPI", oblique=True)
    images["t2"] = images["t2"].slicer[::2, ::2, :]
    study, series = add_study(images)
    scan, before = images["t1c"], completed(server)

    # Skip frees a case that is not open. It is the only one, so it is picked anew.
    server.request("POST", "/activelearning/first", json={"client_id": NAME}).raise_for_status()
    viewer.open()
    viewer.give_name(NAME)
    assert viewer.next_case("tumor", "Skip") == DRAFTED
    assert any(url.endswith("/activelearning/auto?") for url in viewer.requests)
    assert viewer.part("reason").inner_text().startswith("Why this case: ")
    assert "reserved" not in viewer.part("reason").inner_text()
    assert holders(server)[study] == NAME
    expect(viewer.part("reserved")).to_be_empty()
    assert viewer.do("Next case") == "This case is still yours. Finish it, or press Skip."
    assert viewer.shown_series() == series["t1c"]
    assert "flair is series 2: t2_tirm_tra_dark-fluid" in viewer.part("facts").inner_text()
    assert viewer.segment_names() == ["necrotic_core", "edema", "enhancing_tumor"]
    draft = draft_of(server, "tumor", series["t1c"], scan)
    assert_overlay_shows(viewer, scan, draft, images["tumor"])

    # A series with other voxels is shown registered, and any can be drawn on.
    place, number = viewer.centre(), viewer.shown_number()
    viewer.press("3: t2_tse_tra")
    wait_for(lambda: viewer.shown_sequences() == ["t2, registered"])
    assert_overlay_shows(viewer, images["t2"], draft, images["tumor"], on=scan)
    assert viewer.shown_number() == number
    viewer.show("2: t2_tirm_tra_dark-fluid", series["flair"])
    assert_overlay_shows(viewer, images["flair"], draft, images["tumor"])
    assert np.allclose(viewer.centre(), place, atol=0.1)
    assert viewer.shown_number() == number
    viewer.segments.nth(1).click()
    viewer.choose_tool("Brush")
    distance = stroke_beside(viewer, scan, draft)
    expect(viewer.part("unsaved")).to_be_visible()

    # Suggestions leave the stroke alone, and from then on only ticked slices are saved.
    viewer.do("Suggest slices")
    suggested = viewer.listed_slices("unchecked")
    assert len(suggested) == 5
    expect(viewer.part("unticked")).to_have_text(f"Edited but not ticked: {number}")
    assert viewer.do("Save 0 ticked slices").startswith("Not saved. No slice is ticked.")
    viewer.tick(number)
    other = min(set(suggested) - {number}, key=lambda one: abs(one - number))
    viewer.press(f"Slice {other}, unchecked")
    wait_for(lambda: viewer.shown_number() == other)
    stroke_beside(viewer, scan, draft)
    expect(viewer.part("unticked")).to_have_text(f"Edited but not ticked: {other}")
    viewer.keep_screenshot("tumor_corrected")

    viewer.press("New draft", answer=False)
    assert viewer.do("Next case", answer=False) == "Your changes are kept."
    viewer.choose_tool("return-to-work-list")
    assert viewer.questions == [DISCARD] * 3
    viewer.do("Save whole volume", answer=False)
    assert viewer.questions[-1] == "You have checked 1 of 24 slices. Save all of them as checked and right?"
    assert completed(server) == before

    saved = viewer.do("Save 1 ticked slice", answer=True)
    assert saved == "Saved 1 ticked slice, and no others. The case is partly labelled."
    assert viewer.questions[-1] == f"Edited but not ticked: {other}. Save without these slices?"
    expect(viewer.part("unsaved")).to_be_visible()
    expect(viewer.part("progress")).to_contain_text("1 partly")
    stored = label_info(server, series["t1c"], "partial")
    assert (stored["annotator"], stored["checked_slices"], stored["change"]["slices"]) == (NAME, 1, 1)
    assert not archive.segs()

    # Reopened from the study list, it shows its checked slice, with or without a draft.
    viewer.page.route("**/infer/**", lambda route: route.abort(), times=1)
    viewer.answers = [True]
    viewer.choose_tool("return-to-work-list")
    viewer.page.get_by_text("Phantom").first.click()
    viewer.press("Label")
    assert viewer.message() == "This is the saved label, with 1 checked slice. The others are unchecked."
    assert viewer.listed_slices("saved") == [number]
    viewer.part("tick").check()
    assert viewer.do("New draft", answer=True) == "This case has 1 checked slice. The others are the model's draft."
    assert viewer.questions[-1] == DISCARD
    assert (viewer.listed_slices("saved"), viewer.listed_slices("ticked")) == ([number], [])

    checked = np.isfinite(distance)
    missed, false = deepest((draft == 0) & (voxels(scan) > 0) & ~checked, scan), deepest((draft > 0) & ~checked, scan)
    viewer.segments.nth(2).click()
    for tool, voxel, outcome in (("Add", missed, "Added"), ("Remove", false, "Removed")):
        viewer.press(tool)
        expect(viewer.part(tool.lower())).to_have_attribute("aria-pressed", "true")
        viewer.click(apply_affine(scan.affine, voxel))
        expect(viewer.part("message")).to_contain_text(outcome)
    viewer.keep_screenshot("tumor_clicked")
    viewer.do("Undo")
    assert viewer.do("Save whole volume", answer=True) == SAVED
    label = label_of(server, series["t1c"], scan)
    assert_painted(np.where(checked, label, draft), draft, distance, 2)
    assert label[missed] == 3
    assert set(label[(label != draft) & ~checked]) == {3}
    assert label[false] == draft[false]
    assert completed(server) == before + 1
    assert len(archive.segs()) == 1
    assert_a_click_spares_strokes_and_ticked_slices(viewer, server, series["t1c"], scan)


def test_the_vessel_loop_in_a_team_on_a_coronal_multi_frame_series(viewer, server, scans, add_study):
    images = acquired(scans, ["tof", "vessel"], "LIA")
    study, series = add_study(images, give_frames_private_uids, enhanced=True)
    scan, before = images["tof"], completed(server)
    server.request("POST", "/activelearning/auto", json={"model": "vessel", "client_id": MARKUP}).raise_for_status()

    viewer.open("label", study)
    assert viewer.message() == DRAFTED
    assert viewer.part("reserved").inner_text().startswith(f"This case is reserved for {MARKUP} until")
    assert viewer.next_case("vessel").endswith("unlabelled cases are reserved.")
    assert viewer.segment_names() == ["vessel"]
    draft = draft_of(server, "vessel", series["tof"], scan)
    assert_overlay_shows(viewer, scan, draft, images["vessel"])
    viewer.choose_tool("Brush")

    # The work survives a draft and a skip that were under way, a reload and a refusal.
    held = hold_next(viewer, "**/infer/**")
    with viewer.page.expect_request("**/infer/**"):
        viewer.press("New draft", answer=False)
    distance = stroke_beside(viewer, scan, draft)
    held[0].continue_()
    assert viewer.message() == "Your changes are kept."
    with viewer.page.expect_event("dialog"):
        viewer.page.evaluate("setTimeout(() => location.reload())")
    assert viewer.questions == [DISCARD, "beforeunload"]
    viewer.give_name(MARKUP)
    expect(viewer.part("reserved")).to_be_empty()
    other, _ = add_study({"tof": scan.slicer[:, :, :8]}, name="other")
    held = hold_next(viewer, "**/activelearning/**")
    with viewer.page.expect_request("**/activelearning/**"):
        viewer.press("Skip", answer=True)
    viewer.rename_segment("aneurysm")
    held[0].continue_()
    assert viewer.message() == "Your changes are kept."
    assert [case for case, holder in holders(server).items() if holder == MARKUP] == [f"{other}_tof"]
    assert viewer.do("Save label").startswith("Not saved. The segment 'aneurysm' is not part of a vessel label.")
    assert completed(server) == before
    viewer.rename_segment("vessel")

    # A click goes on from the brush's work.
    false = deepest((draft > 0) & np.isinf(distance), scan)
    viewer.press("Remove")
    viewer.click(apply_affine(scan.affine, false))
    expect(viewer.part("message")).to_contain_text("Removed")
    assert viewer.do("Save label") == SAVED
    label = label_of(server, series["tof"], scan)
    assert label[false] == 0
    assert_painted(np.maximum(label, draft), draft, distance, 1)
    assert completed(server) == before + 1
    assert_trains_on(viewer, server, "vessel", f"{study}_tof")


def test_a_study_without_contrast_whose_series_must_be_chosen(viewer, server, scans, add_study, tmp_path):
    images = acquired(scans, ["flair", "t2", "tumor"], "LPS")
    scan, t2, study = images["flair"], images["t2"], "1.2.3.4"
    for number, name in ((7, f"t2_tse {MARKUP}"), (8, "t2_tse_gap")):
        folder = tmp_path / "study" / str(number)
        write_series(folder, voxels(t2), t2.affine, name, study_uid=study, number=number, **SEQUENCES["t2"][1])
    next(path for path in folder.iterdir() if pydicom.dcmread(path).InstanceNumber == 10).unlink()
    _, series = add_study(images, study_uid=study)
    before = completed(server)

    viewer.open("label", study)
    refusal = viewer.message()
    assert "fit equally" in refusal
    assert MARKUP in refusal
    viewer.page.get_by_label("t2", exact=True).select_option(label=f"7: t2_tse {MARKUP}")
    assert viewer.do("New draft") == DRAFTED
    facts = viewer.part("facts").inner_text()
    assert "enhancement was not assessed" in facts
    assert f"t2 is series 7: t2_tse {MARKUP}" in facts
    assert "enhancing_tumor" not in facts
    assert not viewer.page.locator("#injected").count()
    assert viewer.segment_names() == ["whole_tumor"]
    draft = draft_of(server, "tumor", series["flair"], scan)
    assert_overlay_shows(viewer, scan, draft, images["tumor"])
    viewer.keep_screenshot("whole_tumor")

    viewer.part("wanted").select_option("tumor")
    assert viewer.do("Skip") == "No other case is free."
    expect(viewer.part("reserved")).to_be_empty()

    # An unchanged draft counts only on the person's word.
    viewer.do("Save label", answer=False)
    assert completed(server) == before
    assert viewer.do("Save label", answer=True) == SAVED
    label = label_of(server, series["flair"], scan)
    assert set(np.unique(label)) == {0, 4}
    assert np.array_equal(label, draft)
    assert completed(server) == before + 1

    viewer.press(f"7: t2_tse {MARKUP}")
    assert viewer.do("Label this series") == REOPENED
    assert_overlay_shows(viewer, t2, label, images["tumor"])
    viewer.press("8: t2_tse_gap")
    expect(viewer.part("caution")).to_contain_text("hidden")
    assert "no label can be drawn on it" in viewer.do("Label this series")
    expect(viewer.segments).to_have_count(0)


def test_no_work_is_lost_to_a_slip_a_reload_or_a_colleague(viewer, server, scans, add_study, tmp_path):
    images = acquired(scans, ["t1c", "flair", "tumor"], "LPS")
    study, series = add_study(images)
    viewer.open("label", study)
    assert viewer.message() == DRAFTED
    titles = {name: SEQUENCES[name][0] for name in ("t1c", "flair")}
    assert_no_work_is_lost(viewer, server, series["t1c"], images, titles, tmp_path)


def test_a_seg_exported_from_the_stock_segmentation_mode_counts_where_it_was_drawn(viewer, server, scans, add_study):
    # OHIF as it comes would mirror this mask, because the slices ascend.
    scan = acquired(scans, ["flair"], "LPS")["flair"]
    study, series = add_study({"flair": scan})
    nothing, before = np.zeros(scan.shape), completed(server)

    viewer.open("segmentation", study)
    wait_for(lambda: viewer.shown_series() == series["flair"])
    viewer.page.get_by_text("Add Segmentation").click()
    expect(viewer.segments).to_have_count(1)
    viewer.choose_tool("Brush")
    distance = stroke_beside(viewer, scan, nothing)
    viewer.export_seg()
    expect(viewer.page.get_by_text("The segment 'Segment 1' is not part of a tumor label")).to_be_visible()
    assert completed(server) == before

    viewer.rename_segment("whole_tumor")
    viewer.export_seg()
    expect(viewer.page.get_by_text("It counts as the case's label.")).to_be_visible()
    assert_painted(label_of(server, series["flair"], scan), nothing, distance, 4, radius=25)
    assert completed(server) == before + 1


def assert_point_prompts_correct_the_draft(viewer, panel, server, task, scan, name):
    """Gives what the panel shows, which must be the server's answer to clicks at the same places in the patient."""
    values, drafted = BUILT_IN[task].names, mask_in(inferred(server, task, panel.series, client_id=NAME))
    draft = on_grid_of(scan, drafted)
    panel.choose("Auto-Segmentation", task)
    assert np.array_equal(on_grid_of(scan, panel.mask_after("Auto-Segmentation", values)), draft)
    panel.choose("Point Prompts", f"{task}_clicks")
    panel.run("Point Prompts")
    expect(viewer.page.get_by_text("Pick a label, then click.").first).to_be_visible()
    false, missed, clicks = deepest(draft > 0, scan), deepest((draft == 0) & (voxels(scan) > 0), scan), {}
    for label, voxel in (("background", false), (name, missed)):
        panel.mark(label, point := apply_affine(scan.affine, voxel))
        shown = on_grid_of(scan, panel.mask_after("Point Prompts", values))
        clicks[label] = [index_of(drafted, point).tolist()]
        answer = inferred(server, f"{task}_clicks", panel.series, client_id=NAME, **clicks)
        assert np.array_equal(shown, on_grid_of(scan, mask_in(answer)))
        assert shown[voxel] == values.get(label, 0)
    assert shown[false] == 0
    assert set(shown[shown != draft]) == {0, values[name]}
    return shown


def test_the_stock_panel_drafts_and_clicks_on_a_descending_tumor_series(viewer, server, scans, add_study):
    images = acquired(scans, ["t1c", "flair", "tumor"], "LPI")
    study, series = add_study(images)
    panel = browser.StockPanel(viewer, study)
    scan = next(images[name] for name in series if series[name] == panel.series)
    shown = assert_point_prompts_correct_the_draft(viewer, panel, server, "tumor", scan, "edema")
    viewer.go_to(apply_affine(scan.affine, np.argwhere(voxels(images["tumor"])).mean(axis=0).round()))
    assert_overlay_shows(viewer, scan, shown, nib.Nifti1Image(voxels(images["tumor"]) * (shown > 0), scan.affine))
    viewer.keep_screenshot("stock_clicked")

    # It would pour another series' mask into the first one's voxels.
    other = next(name for name in series if series[name] != panel.series)
    viewer.page.locator("[data-cy=study-browser-thumbnail]", has_text=SEQUENCES[other][0]).first.dblclick()
    wait_for(lambda: viewer.shown_series() not in (None, panel.series))
    panel.run("Point Prompts")
    expect(viewer.page.get_by_text("Reload the page")).to_be_visible()


def test_the_stock_panel_clicks_on_an_ascending_vessel_series_and_picks_by_strategy(viewer, server, scans, add_study):
    scan = acquired(scans, ["tof"], "LPS")["tof"].slicer[:, :, 16:40]
    study, _ = add_study({"tof": scan})
    panel = browser.StockPanel(viewer, study)
    assert_point_prompts_correct_the_draft(viewer, panel, server, "vessel", scan, "vessel")
    panel.choose("Auto-Segmentation", "tumor")
    panel.run("Auto-Segmentation")
    expect(viewer.page.get_by_text(inferred(server, "tumor", panel.series).json()["detail"])).to_be_visible()

    def next_sample():
        with viewer.page.expect_response("**/activelearning/*") as answer:
            viewer.press("Next Sample")
        return answer.value.json()

    panel.tab("Active Learning").locator(".tab-label").click()
    first = next_sample()
    assert (first["strategy"], first["StudyInstanceUID"]) == ("auto", study)
    expect(viewer.page.locator("table").get_by_text(study, exact=True)).to_be_visible()
    viewer.page.keyboard.press("Escape")
    panel.tab("Active Learning").locator("select").select_option("random")
    assert next_sample()["strategy"] == "random"
    expect(viewer.page.get_by_text("unlabelled cases are reserved.")).to_be_visible()
    assert sum(".js?mended=" in url for url in set(viewer.requests)) == len(MENDS)


@pytest.mark.parametrize("script", MENDS)
def test_each_mend_matches_one_place_in_the_bundled_script(script):
    text = (BUNDLED / script).read_text(encoding="utf-8")
    assert {stock: text.count(stock) for stock in MENDS[script]} == dict.fromkeys(MENDS[script], 1)


@pytest.mark.parametrize("address", ["..%2F..%2Fohif.py", "%2Fetc%2Fos-release.", "absent.js"])
def test_only_the_viewers_files_are_served(server, address):
    assert server.request("GET", f"/ohif/{address}").status_code == 404


def test_an_annotator_signs_in_and_loses_no_work_when_the_login_ends(running, scans, add_study):
    """It comes last, since the server stays shut from here on."""
    _, server, viewer = running
    scan = acquired(scans, ["tof"], "LPS")["tof"].slicer[:, :, 16:40]
    study, series = add_study({"tof": scan})
    server.add_account("annotator1", "annotator")
    server.request = partial(server.request, token=server.add_account("admin1", "admin"))

    def sign_in(page, address):
        page.goto(server.url + address)
        page.get_by_label("Name").fill("annotator1")
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.wait_for_url(server.url + address)

    sign_in(viewer.page, f"/ohif/label?StudyInstanceUIDs={study}")
    assert viewer.message() == DRAFTED
    expect(viewer.part("name")).to_have_value("annotator1")
    expect(viewer.part("name")).not_to_be_editable()
    draft = draft_of(server, "vessel", series["tof"], scan)
    viewer.choose_tool("Brush")
    distance = stroke_beside(viewer, scan, draft)

    viewer.page.context.clear_cookies()
    assert "not signed in" in viewer.do("Save label")
    with viewer.page.context.new_page() as other:
        sign_in(other, "/auth/account")
    assert viewer.do("Save label") == SAVED
    assert_painted(label_of(server, series["tof"], scan), draft, distance, 1)
    assert label_info(server, series["tof"], "final")["annotator"] == "annotator1"
    trail = server.request("GET", "/audit/", params={"user": "annotator1", "subject": f"{study}_tof"}).json()
    assert {"saw archive", "segmented", "saved label"} <= {entry["action"] for entry in trail}

    # Signing out leaves no work in the browser, although this tab stays open.
    viewer.delete_segment(0)
    wait_for(viewer.kept_work)
    with viewer.page.context.new_page() as other:
        other.goto(f"{server.url}/auth/account")
        other.get_by_role("button", name="Sign out").click()
        other.wait_for_url("**/auth/login")
        viewer.part("tick").check()
        expect(viewer.part("unkept")).to_be_visible()
        assert not viewer.kept_work()
        sign_in(other, "/auth/account")
