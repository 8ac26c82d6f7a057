"""OHIF at full size with slow frames, and a stroke in every voxel order. Run it with pytest, from the checkout."""

import itertools
import re
import subprocess
import sys
from contextlib import ExitStack

import nibabel as nib
import numpy as np
import pytest
from playwright.sync_api import expect

import browser
from dicom_writer import SEQUENCES, write_series, write_study
from harness import PlainServer, unpack
from loop import glioma
from ohif_support import (
    DRAFTED,
    GLIOMA,
    REOPENED,
    SAVED,
    acquired,
    assert_a_stroke_lands_where_it_was_painted,
    assert_no_work_is_lost,
    assert_overlay_shows,
    label_of,
    labelled_blobs,
    voxels,
)
from orthanc import Orthanc
from support import ORIENTATIONS, save_vessels, wait_for
from vessel_tumor.store.models.runs import KILLED


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    patient = glioma(unpack(tmp_path_factory.mktemp("scans"), f"glioma/pool/{GLIOMA}"), "pool", GLIOMA)
    paths = zip(("t1", "t1c", "t2", "flair", "tumor"), (*patient.scans, patient.label), strict=True)
    found = acquired({name: nib.load(path) for name, path in paths}, ["t1c", "flair", "t2", "t1", "tumor"], "LPS")
    # Off centre along every axis, the lesion shows any flip.
    shifted = {name: np.pad(voxels(image)[:, 15:, 25:], [(0, 0), (0, 15), (0, 25)]) for name, image in found.items()}
    return {name: nib.Nifti1Image(shifted[name], image.affine) for name, image in found.items()}


@pytest.fixture
def start(tmp_path):
    """Gives what starts a server on some studies, and a tab."""
    with ExitStack() as running:

        def started(studies):
            options = {"workspace": str(tmp_path / "state"), "auto_train": "false", "draft_ahead": "false"}
            server = running.enter_context(PlainServer(studies, tmp_path / "client", **options))
            return server, browser.Viewer(running.enter_context(browser.chromium()), server.url)

        yield started


def assert_the_saved_label_reopens(viewer, server, case, images):
    """In a new page and from the study list, and with the label ahead of the first frame or not."""
    scan = images["t1c"]
    saved = label_of(server, case, scan)
    for is_new_page, is_label_first in itertools.product((True, False), repeat=2):
        held = []
        if is_label_first:
            viewer.page.route("**/frames/*", lambda route, _, held=held: held.append(route))
        if is_new_page:
            viewer.page.goto(f"{server.url}/ohif/?case={case}")
        else:
            viewer.choose_tool("return-to-work-list")
            viewer.page.locator("[data-cy^=studyRow]").click()
            viewer.press("Label")
        assert viewer.message() == REOPENED
        # This makes OHIF fit its camera anew.
        viewer.page.set_viewport_size({"width": 1000 + 40 * is_label_first, "height": 640})
        viewer.page.wait_for_timeout(1000)
        for route in held:
            route.continue_()
        viewer.page.unroute_all()
        assert_overlay_shows(viewer, scan, saved, nib.Nifti1Image(saved, scan.affine))
        assert viewer.each_viewport("viewport.getZoom()") == [pytest.approx(1, abs=0.2)]


def assert_all_holds(viewer, server, case, images, titles, folder):
    assert images["t1c"].shape == (240, 240, 155)
    viewer.open()
    viewer.delay_frames(500)
    assert viewer.open_case(case) == DRAFTED
    assert_no_work_is_lost(viewer, server, case, images, titles, folder)
    assert_the_saved_label_reopens(viewer, server, case, images)


def test_a_folder(start, images, tmp_path):
    (studies := tmp_path / "studies").mkdir()
    for name in images.keys() - {"tumor"}:
        nib.save(images[name], studies / f"p1_{name}.nii.gz")
    server, viewer = start(studies)
    assert_all_holds(viewer, server, "p1", images, {"t1c": "t1c", "flair": "flair"}, tmp_path)


def test_an_archive(start, images, tmp_path):
    volumes = {name: (voxels(image), image.affine) for name, image in images.items() if name in SEQUENCES}
    study, _ = write_study(tmp_path / "study", volumes)
    with Orthanc(tmp_path / "archive") as archive:
        archive.store(tmp_path / "study")
        server, viewer = start(archive.url)
        assert_all_holds(viewer, server, study, images, {name: SEQUENCES[name][0] for name in volumes}, tmp_path)


def test_a_stroke_in_each_voxel_order(start, tmp_path):
    (studies := tmp_path / "studies").mkdir()
    server, viewer = start(studies)
    for seed, orientation in enumerate(ORIENTATIONS):
        scan, label = labelled_blobs(np.random.default_rng(seed), orientation)
        nib.save(scan, studies / f"blobs{seed}_tof.nii.gz")
        nib.save(label, studies / f"blobs{seed}_tof_seg.nii.gz")
        assert_a_stroke_lands_where_it_was_painted(viewer, server, f"blobs{seed}_tof", scan, label)


def test_a_scan_that_was_uploaded_beside_an_archive(start, tmp_path):
    scan, label = labelled_blobs(np.random.default_rng(0), ORIENTATIONS[1])
    nib.save(scan, path := tmp_path / "p1_tof.nii.gz")
    with Orthanc(tmp_path / "archive") as archive:
        server, viewer = start(archive.url)
        server.client.upload_image(str(path), "p1_tof")
        server.submit_like_slicer("p1_tof", {"vessel": voxels(label) > 0}, label.affine)
        assert_a_stroke_lands_where_it_was_painted(viewer, server, "p1_tof", scan, label)


def test_choosing_series_in_a_dicom_folder(start, images, tmp_path):
    small = {name: images[name].slicer[::2, ::2, ::3] for name in ("flair", "t2", "tumor")}
    study, _ = write_study(tmp_path / "studies", {"flair": (voxels(small["flair"]), small["flair"].affine)})
    for number in (7, 8):
        t2, folder = small["t2"].slicer[::2], tmp_path / "studies" / str(number)
        write_series(folder, voxels(t2), t2.affine, "t2_tse", study_uid=study, number=number, **SEQUENCES["t2"][1])
    server, viewer = start(tmp_path / "studies")
    assert "fit equally" in viewer.open_case(study)
    viewer.page.get_by_label("t2", exact=True).select_option(label="8: t2_tse")
    assert viewer.do("New draft") == DRAFTED
    assert "t2 is series 8: t2_tse" in viewer.part("facts").inner_text()
    viewer.press("8: t2_tse")
    wait_for(lambda: viewer.shown_sequences() == ["t2, registered"])
    assert viewer.do("Save label", answer=True) == SAVED
    saved = label_of(server, study, small["flair"])
    assert_overlay_shows(viewer, t2, saved, small["tumor"], on=small["flair"])
    assert viewer.do("Label this series") == REOPENED
    assert_overlay_shows(viewer, t2, saved[::2], small["tumor"])


def test_a_run_from_the_panel_and_then_one_from_the_command_line_that_is_killed(start, tmp_path):
    for seed in range(3):
        save_vessels(tmp_path / "studies", f"angio{seed}_tof", seed)
    server, viewer = start(tmp_path / "studies")
    viewer.open()
    viewer.part("model").select_option("vessel")
    viewer.part("minutes").fill("0.05")
    viewer.press("Train")
    expect(viewer.part("training")).to_have_class("done")
    expect(viewer.part("training")).to_contain_text(server.finished_training()["result"]["message"])
    command = [sys.executable, "-m", "vessel_tumor.cli", "train", server.studies, "--workspace", server.workspace]
    with subprocess.Popen([*command, "--model", "vessel", "--minutes", "5"]) as trainer:
        try:
            expect(viewer.part("training")).to_have_text(re.compile(r"^vessel, [1-9]\d?%: "))
        finally:
            trainer.kill()
    expect(viewer.part("training")).to_have_text(f"vessel: {KILLED}")
