"""A team's own task in the web page and in OHIF, before it has a model."""

import numpy as np
import pytest
from playwright.sync_api import expect

import browser
from dicom_support import save_dicom_tumor
from harness import PlainServer
from orthanc import Orthanc
from support import itk_voxels, save, wait_for

CLASSES = [f"part{number}" for number in range(1, 33)]


@pytest.mark.skipif(not browser.PROGRAM, reason="Chromium is absent")
def test_32_classes_are_drawn_from_nothing_in_their_colours(archive_programs, tmp_path, run):
    state = tmp_path / "state"
    save_dicom_tumor(tmp_path / "study", 1, ["t1c"])
    with Orthanc(tmp_path / "archive") as archive, browser.chromium() as context:
        archive.store(tmp_path / "study")
        definition = ["--sequences", "t1c", "--labels", ",".join(CLASSES), "--cases", "*", "--workspace", state]
        run("task", "new", archive.url, "parts", *definition)
        with PlainServer(archive.url, tmp_path / "server", workspace=str(state), auto_train="off") as server:
            colours = server.request("GET", "/ohif/tasks.json").json()["parts"]["colours"]
            case = server.request("POST", "/activelearning/first").json()
            viewer = browser.Viewer(context, server.url)
            viewer.open("label", case["StudyInstanceUID"])
            assert viewer.message() == "The label is empty. Draw it, then save."
            assert viewer.segment_names() == CLASSES
            assert wait_for(viewer.segment_colours) == {name: colours[name] for name in CLASSES}

            wait_for(viewer.shown_series)
            viewer.segments.nth(29).click()
            viewer.choose_tool("Brush")
            viewer.drag(viewer.centre(), viewer.centre() + np.array([8, 0, 0]))
            assert viewer.do("Save label") == "Saved, and counted as this case's label."
            viewer.keep_screenshot("own-task-ohif")
            (tmp_path / "label.nii.gz").write_bytes(
                server.request("GET", f"/datastore/label?label={case['id']}").content
            )
            assert set(np.unique(itk_voxels(tmp_path / "label.nii.gz"))) == {0, 30}

            page = viewer.page
            page.goto(f"{server.url}/app/")
            page.get_by_label("Model").select_option("parts")
            page.locator("#files").set_input_files(save(tmp_path / "scan_flair.nii.gz"))
            expect(page.locator("#fault")).to_contain_text("The parts model takes")
            viewer.keep_screenshot("own-task-page")
