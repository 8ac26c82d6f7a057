"""The whole loop in OHIF: a real browser, the real server and a real archive."""

import gzip
from urllib.parse import urlsplit

import nibabel as nib
import numpy as np
import pydicom
import pytest
from nibabel.affines import apply_affine
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from playwright.sync_api import expect
from scipy.ndimage import distance_transform_edt, map_coordinates

import browser
from dicom_writer import SEQUENCES, write_series, write_study
from harness import Server, dice
from loop import angiogram, glioma
from orthanc import Orthanc
from support import tilted, wait_for

GLIOMA, ANGIOGRAM = "Brats18_2013_11_1", "MNI_0656"
BRUSH_MM = 3
DRAFTED = "This is the model's draft. Correct it, then save."
SAVED = "Saved, and counted as this case's label."
DISCARD = "The label has unsaved changes. Discard them?"
MARKUP = "<img src=x id=injected>"


@pytest.fixture(scope="module")
def scans(real_scans):
    """By sequence, with the outlines that people drew. Coarse or cropped, so that the lesion is off centre."""
    data = real_scans(f"glioma/pool/{GLIOMA}", f"mra/manual/{ANGIOGRAM}", f"mra/manual/labels/final/{ANGIOGRAM}")
    tumor, vessels = glioma(data, "pool", GLIOMA), angiogram(data, ANGIOGRAM)
    coarse, cropped = np.s_[44:196:2, 30:220:2, 60:156:4], np.s_[102:182, 104:144, 40:104]
    names = zip(("t1", "t1c", "t2", "flair", "tumor"), (*tumor.scans, tumor.label), strict=True)
    return {name: nib.load(path).slicer[coarse] for name, path in names} | {
        "tof": nib.load(vessels.scans[0]).slicer[cropped],
        "vessel": nib.load(vessels.label).slicer[cropped],
    }


@pytest.fixture(scope="module")
def running(archive_programs, scans, tmp_path_factory):
    if not browser.PROGRAM:
        pytest.skip("Chromium is absent")
    folder = tmp_path_factory.mktemp("ohif")
    with (
        Orthanc(folder / "archive") as archive,
        Server(archive.url, folder / "client", workspace=str(folder / "state")) as server,
        browser.chromium() as context,
    ):
        yield archive, server, context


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
    tab = browser.Viewer(running[2], server.url)
    yield tab
    tab.keep_screenshot(request.node.name)
    tab.page.close()
    assert {urlsplit(url).netloc for url in tab.requests} - {""} == {urlsplit(server.url).netloc}


@pytest.fixture
def add_study(archive, server, tmp_path):
    def add(images, alter=lambda folder: None, **tags):
        volumes = {name: (voxels(image), image.affine) for name, image in images.items() if name in SEQUENCES}
        uids = write_study(tmp_path / "study", volumes, **tags)
        alter(tmp_path / "study")
        archive.store(tmp_path / "study")
        server.request("POST", "/reload").raise_for_status()
        return uids

    return add


def voxels(image):
    return np.asanyarray(image.dataobj)


def acquired(scans, names, axes, *, oblique=False):
    """With its columns, rows and slices running towards these sides."""
    images = {}
    for name in names:
        image = scans[name].as_reoriented(ornt_transform(io_orientation(scans[name].affine), axcodes2ornt(axes)))
        images[name] = nib.Nifti1Image(voxels(image), tilted(image.affine) if oblique else image.affine)
    return images


def give_frames_private_uids(folder):
    """As Philips does."""
    (path,) = folder.glob("*/*")
    image = pydicom.dcmread(path)
    for frame in image.PerFrameFunctionalGroupsSequence:
        own = pydicom.Dataset()
        own.SOPInstanceUID = pydicom.uid.generate_uid()
        frame.private_block(0x2005, "Philips MR Imaging DD 005", create=True).add_new(0x0F, "SQ", [own])
    image.save_as(path)


def sampled(values, affine, points, order=0):
    return map_coordinates(values.astype(float), apply_affine(np.linalg.inv(affine), points).T, order=order)


def on_grid_of(scan, reply):
    reply.raise_for_status()
    mask = nib.Nifti1Image.from_bytes(gzip.decompress(reply.content))
    points = apply_affine(scan.affine, np.indices(scan.shape).reshape(3, -1).T)
    indices = np.rint(apply_affine(np.linalg.inv(mask.affine), points)).astype(int)
    return voxels(mask)[tuple(indices.T)].reshape(scan.shape)


def draft_of(server, task, series, scan):
    return on_grid_of(scan, server.request("POST", f"/infer/{task}", params={"image": series, "output": "image"}))


def label_of(server, series, scan):
    return on_grid_of(scan, server.request("GET", "/datastore/label", params={"label": series}))


def completed(server):
    return server.client.info()["datastore"]["completed"]


def assert_overlay_shows(viewer, scan, mask, lesion):
    """The grey pixels prove that OHIF puts the scan where it says. The coloured ones must be the mask's."""

    def painted():
        pixels, points = viewer.picture()
        coloured = np.ptp(pixels, axis=1) > 25
        grey, expected = pixels[~coloured, 0], sampled(voxels(scan), scan.affine, points[~coloured], order=1)
        # Until the overlay comes, the only colour is that of OHIF's own marks.
        matches = dice(coloured, sampled(mask, scan.affine, points) > 0) > 0.9
        return coloured.any() and matches and np.corrcoef(grey, expected)[0, 1] > 0.9 and (coloured, points)

    coloured, points = wait_for(painted)
    flipped = [dice(coloured, sampled(np.flip(mask, axis), scan.affine, points) > 0) for axis in range(3)]
    on_lesion = coloured[sampled(voxels(lesion), lesion.affine, points) > 0].mean()
    assert max(flipped) < 0.8
    assert on_lesion > 0.7


def stroke_beside(viewer, scan, mask):
    """Drags over the slice on show, far from the mask. Gives each voxel's distance from the drag, on that slice."""
    index = np.rint(apply_affine(np.linalg.inv(scan.affine), viewer.centre())[2]).astype(int)
    spacing = scan.header.get_zooms()[:2]
    free = np.pad((mask[..., index] == 0) & (voxels(scan)[..., index] > 0), 1)
    room = distance_transform_edt(free, spacing)[1:-1, 1:-1]
    column, row = np.unravel_index(room.argmax(), room.shape)
    viewer.drag(*apply_affine(scan.affine, [(column - 2, row, index), (column + 2, row, index)]))
    off_path = np.ones(room.shape, bool)
    off_path[column - 2 : column + 3, row] = False
    distance = np.full(scan.shape, np.inf)
    distance[..., index] = distance_transform_edt(off_path, spacing)
    return distance


def assert_painted(label, before, distance, value, radius=BRUSH_MM):
    assert not before[distance == 0].any()
    assert (label[distance == 0] == value).all()
    assert (label[label != before] == value).all()
    assert distance[label != before].max() <= radius + 1


def assert_trains_on(viewer, server, task, case):
    viewer.part("minutes").fill("0.05")
    viewer.press("Train")
    viewer.page.wait_for_selector(f"#vt-training.done:has-text('{task}:'), #vt-training.fault")
    status = server.finished_training()
    assert (status["status"], status["request"]["model"]) == ("DONE", task), viewer.part("training").inner_text()
    assert status["result"]["message"] in viewer.part("training").inner_text()
    card = server.request("GET", f"/model/info/{task}", params={"version": status["result"]["version"]}).json()
    assert case in [use["case"] for use in card["trained_on"]]


def test_the_tumor_loop_on_an_oblique_descending_series(viewer, server, archive, scans, add_study):
    images = acquired(scans, ["t1c", "flair", "t2", "t1", "tumor"], "LPI", oblique=True)
    images["t2"] = images["t2"].slicer[::2, ::2, :]
    study, series = add_study(images)
    scan, before = images["t1c"], completed(server)

    viewer.open()
    assert viewer.next_case("tumor") == DRAFTED
    assert viewer.shown_series() == series["t1c"]
    assert "flair is series 2: t2_tirm_tra_dark-fluid" in viewer.part("facts").inner_text()
    assert viewer.segment_names() == ["necrotic_core", "edema", "enhancing_tumor"]
    draft = draft_of(server, "tumor", series["t1c"], scan)
    assert_overlay_shows(viewer, scan, draft, images["tumor"])
    assert not archive.segs()

    # A series with other voxels shows no label, and one with the same can be drawn on.
    place, number = viewer.centre(), viewer.slice_number.text_content()
    viewer.show("3: t2_tse_tra", series["t2"])
    expect(viewer.part("caution")).to_contain_text("hidden")
    expect(viewer.segments).to_have_count(0)
    viewer.show("2: t2_tirm_tra_dark-fluid", series["flair"])
    assert_overlay_shows(viewer, images["flair"], draft, images["tumor"])
    assert np.allclose(viewer.centre(), place, atol=0.1)
    expect(viewer.slice_number).to_have_text(number)
    viewer.segments.nth(1).click()
    viewer.choose_tool("Brush")
    distance = stroke_beside(viewer, scan, draft)
    expect(viewer.part("unsaved")).to_be_visible()
    viewer.keep_screenshot("tumor_corrected")

    viewer.do("New draft", answer=False)
    assert viewer.do("Next case", answer=False) == "Your changes are kept."
    viewer.choose_tool("return-to-work-list")
    expect(viewer.part("message")).to_have_text("Your unsaved changes are back.")
    assert viewer.questions == [DISCARD] * 3

    assert viewer.do("Save label") == SAVED
    label = label_of(server, series["t1c"], scan)
    assert_painted(label, draft, distance, 2)
    assert completed(server) == before + 1
    expect(viewer.part("progress")).to_contain_text(f"{before + 1} of")
    assert len(archive.segs()) == 1

    # Reopened as from the study list, it shows the label, and the newer correction wins.
    viewer.open("label", study)
    assert viewer.message() == "This is the case's saved label."
    assert_overlay_shows(viewer, scan, label, images["tumor"])
    viewer.choose_tool("Brush")
    distance = stroke_beside(viewer, scan, label)
    assert viewer.do("Save label") == SAVED
    assert_painted(label_of(server, series["t1c"], scan), label, distance, 1)
    assert_trains_on(viewer, server, "tumor", study)


def test_the_vessel_loop_on_a_coronal_multi_frame_series(viewer, server, scans, add_study):
    images = acquired(scans, ["tof", "vessel"], "LIA")
    study, series = add_study(images, give_frames_private_uids, enhanced=True)
    scan, before = images["tof"], completed(server)

    viewer.open()
    assert viewer.next_case("vessel") == DRAFTED
    assert viewer.segment_names() == ["vessel"]
    draft = draft_of(server, "vessel", series["tof"], scan)
    assert_overlay_shows(viewer, scan, draft, images["vessel"])
    viewer.choose_tool("Brush")

    # The work survives a draft that was under way, a reload and a refusal.
    held = []
    viewer.page.route("**/infer/**", lambda route: held.append(route), times=1)
    with viewer.page.expect_request("**/infer/**"):
        viewer.press("New draft", answer=False)
    distance = stroke_beside(viewer, scan, draft)
    held[0].continue_()
    assert viewer.message() == "Your changes are kept."
    with viewer.page.expect_event("dialog"):
        viewer.page.evaluate("setTimeout(() => location.reload())")
    assert viewer.questions == [DISCARD, "beforeunload"]
    viewer.rename_segment("aneurysm")
    assert viewer.do("Save label").startswith("Not saved. The segment 'aneurysm' is not part of a vessel label.")
    assert completed(server) == before
    viewer.rename_segment("vessel")

    assert viewer.do("Save label") == SAVED
    assert_painted(label_of(server, series["tof"], scan), draft, distance, 1)
    assert completed(server) == before + 1
    assert_trains_on(viewer, server, "vessel", f"{study}_tof")
    assert viewer.do("Next case") == "No case is left to label."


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

    # An unchanged draft counts only on the person's word.
    viewer.do("Save label", answer=False)
    assert completed(server) == before
    assert viewer.do("Save label", answer=True) == SAVED
    label = label_of(server, series["flair"], scan)
    assert set(np.unique(label)) == {0, 4}
    assert np.array_equal(label, draft)
    assert completed(server) == before + 1

    viewer.press("8: t2_tse_gap")
    assert "no label can be drawn on it" in viewer.do("Label this series")
    expect(viewer.segments).to_have_count(0)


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


def test_the_stock_monai_label_mode_finds_its_server_and_drafts(viewer, server, scans, add_study):
    images = acquired(scans, ["t1", "t1c", "t2", "flair", "tumor"], "LPI")
    study, series = add_study(images)
    viewer.page.set_viewport_size({"width": 1300, "height": 400})
    viewer.open("monai-label", study)
    shown = wait_for(viewer.shown_series)
    scan = next(images[name] for name in series if series[name] == shown)
    viewer.page.locator(".settingsTable button").click()
    tab = viewer.page.locator(".tab", has_text="Auto-Segmentation")
    tab.locator("select").select_option("tumor")
    tab.get_by_role("button", name="Run").click()
    viewer.go_to(apply_affine(scan.affine, np.argwhere(voxels(images["tumor"])).mean(axis=0).round()))
    assert_overlay_shows(viewer, scan, draft_of(server, "tumor", shown, scan), images["tumor"])

    # It would pour another series' mask into the first one's voxels.
    other = next(name for name in series if series[name] != shown)
    viewer.page.locator("[data-cy=study-browser-thumbnail]", has_text=SEQUENCES[other][0]).first.dblclick()
    wait_for(lambda: viewer.shown_series() not in (None, shown))
    tab.get_by_role("button", name="Run").click()
    expect(viewer.page.get_by_text("Reload the page")).to_be_visible()


@pytest.mark.parametrize("address", ["..%2F..%2Fohif.py", "%2Fetc%2Fos-release.", "absent.js"])
def test_only_the_viewers_files_are_served(server, address):
    assert server.request("GET", f"/ohif/{address}").status_code == 404
