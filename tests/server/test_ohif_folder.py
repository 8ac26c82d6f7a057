"""OHIF on a folder, with no archive: a real browser and the real server."""

import re

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from playwright.sync_api import expect

import browser
from dicom_writer import write_study
from harness import PlainServer
from ohif_support import (
    DISCARD,
    DRAFTED,
    REOPENED,
    SAVED,
    acquired,
    assert_a_stroke_lands_where_it_was_painted,
    assert_overlay_shows,
    assert_painted,
    deepest,
    draft_of,
    inferred,
    label_info,
    label_of,
    labelled_blobs,
    random_placement,
    small_scans,
    stroke_beside,
    voxels,
)
from support import ORIENTATIONS, save_vessels, wait_for

LPS = np.diag([-1, -1, 1, 1])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    if not browser.PROGRAM:
        pytest.skip("Chromium is absent")
    folder = tmp_path_factory.mktemp("ohif-folder")
    (folder / "studies").mkdir()
    with (
        PlainServer(folder / "studies", folder / "client", auto_train="false", draft_ahead="false") as server,
        browser.chromium() as context,
    ):
        yield server, browser.Viewer(context, server.url)


@pytest.fixture
def server(running):
    return running[0]


@pytest.fixture
def viewer(running, request):
    yield running[1]
    running[1].keep_screenshot(request.node.name)
    running[1].leave()


def test_the_loop_on_a_left_handed_oblique_case_whose_patient_moved(viewer, server, real_scans):
    images = acquired(small_scans(real_scans), ["t1c", "flair", "t2", "tumor"], "RAI", oblique=True)
    scan, case = images["t1c"], "p 1&é"
    files = images | {"t2": images["t2"].slicer[::2, ::2, :]}
    files["flair"] = nib.Nifti1Image(voxels(images["flair"]), from_matvec(np.eye(3), [9, -7, 0]) @ scan.affine)
    for name in ("t1c", "flair", "t2"):
        nib.save(files[name], server.studies / f"{case}_{name}.nii.gz")

    viewer.open()
    viewer.page.get_by_text("tumor, to label").first.click()
    expect(viewer.page.get_by_role("button", name="Label", exact=True)).to_be_visible()
    expect(viewer.page.get_by_role("button", name="Segmentation")).to_have_count(0)
    assert viewer.next_case("tumor") == DRAFTED
    assert viewer.part("reason").inner_text().startswith("Why this case: ")
    expect(viewer.part("choose")).to_be_hidden()
    draft = draft_of(server, "tumor", case, scan)
    assert_overlay_shows(viewer, scan, draft, images["tumor"])

    # A key leads through the sequences, each registered, at the same slice and zoom.
    viewer.page.keyboard.press("+")
    viewer.page.keyboard.press("ArrowDown")
    place = "[viewport.getCurrentImageIdIndex(), viewport.getZoom().toFixed(2), viewport.getActors().length]"
    (zoomed,) = wait_for(lambda: (shown := viewer.each_viewport(place))[0] and float(shown[0][1]) > 1 and shown)
    for key, name in (("Shift+s", "t2"), ("Shift+s", "flair"), ("s", "t2")):
        viewer.page.keyboard.press(key)
        wait_for(lambda name=name: viewer.shown_sequences() == [f"{name}, registered"])
        assert_overlay_shows(viewer, files["t2"] if name == "t2" else images[name], draft, images["tumor"], on=scan)
        assert viewer.each_viewport(place) == [zoomed]
    expect(viewer.part("caution")).to_be_empty()

    # Side by side, the others follow the one that is worked on.
    viewer.press("Side by side")
    wait_for(lambda: viewer.each_viewport(place) == [zoomed] * 3)
    assert viewer.shown_sequences() == ["t1c", "flair, registered", "t2, registered"]
    for key in ("+", "+", "+", "ArrowUp"):
        viewer.page.keyboard.press(key)
    wait_for(lambda: (shown := viewer.each_viewport(place)) == [shown[0]] * 3 and shown[0] and shown[0] != zoomed)
    viewer.segments.nth(1).click()
    viewer.choose_tool("Brush")
    distance = stroke_beside(viewer, scan, draft)
    viewer.keep_screenshot("side_by_side")
    viewer.press("Side by side")
    wait_for(lambda: viewer.shown_sequences() == ["t2, registered"])

    # OHIF counts these slices from the other end than the file does.
    painted = np.isfinite(distance)
    viewer.part("tick").check()
    number = viewer.shown_number()
    assert painted[..., scan.shape[2] - number].all()
    assert viewer.do("Save 1 ticked slice").startswith("Saved 1 ticked slice")
    with viewer.page.expect_response("**/infer/tumor_slices*"):
        assert viewer.do("Reopen") == "This case has 1 checked slice. The others are the model's draft."
    assert viewer.listed_slices("saved") == [number]
    suggested = inferred(server, "tumor_slices", case, "json", shown=False).json()["suggested_slices"]
    assert viewer.listed_slices("unchecked") == sorted(scan.shape[2] - index for index in suggested)

    false = deepest((draft > 0) & ~painted, scan)
    viewer.press("Remove")
    viewer.click(apply_affine(scan.affine, false))
    expect(viewer.part("message")).to_contain_text("Removed")
    assert viewer.do("Save whole volume", answer=True) == SAVED
    label = label_of(server, case, scan)
    assert label[false] == 0
    assert_painted(np.where(painted, label, draft), draft, distance, 2)
    assert label_info(server, case, "final")["sequence"] == "t1c"


# The slices of 17 are tilted by a degree, where OHIF's own brush leaves gaps.
@pytest.mark.parametrize(("seed", "source"), [(17, "file"), (34, "upload"), (43, "dicom")])
def test_a_stroke_lands_where_it_was_painted(viewer, server, tmp_path, seed, source):
    random = np.random.default_rng(seed)
    scan, label = labelled_blobs(random, ORIENTATIONS[seed])
    case = f"blobs{seed}_tof"
    if source == "dicom":
        case = write_study(server.studies / case, {"tof": (voxels(scan), scan.affine)})[0] + "_tof"
    else:
        nib.save(scan, path := (server.studies if source == "file" else tmp_path) / f"{case}.nii.gz")
    if source == "upload":
        server.client.upload_image(str(path), case)
    server.submit_like_slicer(case, {"vessel": voxels(label) > 0}, label.affine)
    assert_a_stroke_lands_where_it_was_painted(viewer, server, case, scan, label)


def as_grid(image):
    *steps, origin = (LPS @ image.affine)[:3].T.tolist()
    return {"shape": image.shape, "origin": origin, "steps": steps}


def test_the_panel_puts_a_mask_in_any_voxel_order_on_its_own_or_refuses_it(viewer):
    random = np.random.default_rng(0)
    viewer.open()

    def rearranged(mask, target):
        return viewer.page.evaluate(
            """async ([voxels, own, grid]) => { const { rearranged } = await import("/ohif/grid.js");
            return rearranged({ voxels: Uint8Array.from(voxels), grid: own }, grid)?.voxels.join(" "); }""",
            [voxels(mask).ravel("F").tolist(), as_grid(mask), as_grid(target)],
        )

    for orientation in ORIENTATIONS:
        target = random_placement(random, ORIENTATIONS[0])(random.integers(0, 255, (5, 4, 3), np.uint8))
        mask = target.as_reoriented(orientation)
        keeps_slices = orientation[2, 0] == 2
        expected = " ".join(map(str, voxels(target).ravel("F"))) if keeps_slices else None
        assert rearranged(mask, target) == expected
        for shift in (0.4, 1):
            moved = mask.affine @ from_matvec(np.eye(3), shift * np.eye(3)[random.integers(3)])
            assert rearranged(nib.Nifti1Image(voxels(mask), moved), target) is None


def test_work_and_a_colleagues_run_while_the_server_goes_down(viewer, server):
    for seed in range(3):
        save_vessels(server.studies, f"angio{seed}_tof", seed)
    scan, label = labelled_blobs(np.random.default_rng(9), ORIENTATIONS[3])
    nib.save(scan, server.studies / "kept_tof.nii.gz")
    nib.save(label, server.studies / "kept_tof_seg.nii.gz")
    viewer.open()
    viewer.delay_frames(500)
    assert viewer.open_case("kept_tof") == REOPENED
    assert_overlay_shows(viewer, scan, voxels(label), label)
    viewer.choose_tool("Brush")
    distance = stroke_beside(viewer, scan, voxels(label))
    painted = viewer.voxel_counts()

    server.client.train_start("vessel", {"minutes": 5})
    expect(viewer.part("training")).to_have_text(re.compile(r"^vessel, \d+%: "))
    expect(viewer.part("train")).to_be_disabled()
    server.__exit__()
    expect(viewer.part("training")).to_have_text("The server does not answer.")

    assert viewer.do("Save label") == "Not saved. The server does not answer."
    viewer.choose_tool("return-to-work-list")
    with viewer.page.expect_event("dialog"):
        viewer.page.evaluate("history.back()")
    assert viewer.questions == [DISCARD] * 2
    assert viewer.voxel_counts() == painted
    assert_overlay_shows(viewer, scan, voxels(label) | (distance < 2), label)

    server.__enter__()
    expect(viewer.part("training")).to_have_text("vessel: Training was cut off when the server stopped.")
    viewer.answers = [True]
    viewer.page.reload()
    assert viewer.message() == "Your unsaved changes are back."
    assert viewer.do("Save label") == SAVED
    assert_painted(label_of(server, "kept_tof", scan), voxels(label), distance, 1)
