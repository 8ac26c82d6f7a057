"""What the values of a tumour label mean, where other collections number them otherwise."""

import json

import numpy as np
import pytest

from support import save, save_tumor
from vessel_tumor.annotation.submit import submit_label
from vessel_tumor.errors import Refusal
from vessel_tumor.store.workspace import Workspace

BRATS_2024 = {"background": 0, "NETC": 1, "SNFH": 2, "ET": 3, "RC": 4}


@pytest.fixture
def add(studies):
    def patient(name, values, folder=""):
        """`values` stand for necrosis, edema and enhancing tumour. Returns the true label."""
        truth = save_tumor(studies / folder / name, name, len(name), labelled=False, shape=(60, 60, 60))
        save(
            studies / folder / name / f"{name}_seg.nii.gz", np.array([0, *values])[truth.voxels] / 1, truth.grid.affine
        )
        return truth.voxels

    return patient


def read(workspace, name):
    return workspace.labels.read(workspace.studies.view(name).case).volume.voxels


def describe(studies, labels, **more):
    (studies / "dataset.json").write_text(json.dumps({"labels": labels} | more))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        pytest.param((0, 1, 2), "edema enhances", id="HD-GLIO"),
        pytest.param((2, 4, 1), "enhancing tumour is darker", id="paediatric BraTS"),
        pytest.param((2, 1, 3), "necrosis lies round", id="the Decathlon"),
        pytest.param((4, 2, 2), "enhancing tumour is darker", id="a cavity"),
    ],
)
def test_a_numbering_that_the_scan_contradicts_is_not_used(workspace, studies, add, values, cause):
    add("p1", values)
    with pytest.raises(Refusal, match=rf"{cause}.*dataset\.json"):
        read(workspace, "p1")
    with pytest.raises(Refusal, match=cause):
        submit_label(workspace, workspace.studies.view("p1"), studies / "p1/p1_seg.nii.gz", "final", {})


def test_a_cavity_as_bright_as_the_edema_is_not_enhancing_tumour(workspace, studies, add):
    truth = add("p1", (4, 2, 0))
    scan = workspace.studies.view("p1").case.read(["t1c"])["t1c"]
    voxels = np.where(truth == 1, np.median(scan.voxels[truth == 2]), scan.voxels)
    save(workspace.studies.view("p1").case.sequences["t1c"].path, voxels, scan.grid.affine)
    with pytest.raises(Refusal, match="does not enhance"):
        read(Workspace(studies), "p1")


def test_two_classes_without_a_contrast_t1_need_a_neighbour_with_three(workspace, studies, add):
    truth = add("p1", (1, 2, 2))
    workspace.studies.view("p1").case.sequences["t1c"].path.unlink()
    with pytest.raises(Refusal, match=r"only 1 and 2.*dataset\.json"):
        read(Workspace(studies), "p1")
    add("p22", (1, 2, 4))
    assert np.array_equal(read(Workspace(studies), "p1"), truth.clip(0, 2))


def test_stating_the_numbering_settles_it(workspace, studies, add):
    truth = add("p1", (0, 1, 2))
    describe(studies, {"edema": 1, "enhancing_tumor": 2})
    assert np.array_equal(read(workspace, "p1"), truth * (truth > 1))


def test_a_folder_has_one_numbering_and_another_folder_its_own(workspace, studies, add):
    truths = {name: add(name, (1, 2, 3), "new") for name in ("a1", "a22")}
    truths |= {name: add(name, (1, 2, 4), "old") for name in ("b1", "b22")}
    assert all(np.array_equal(read(workspace, name), truth) for name, truth in truths.items())
    add("a333", (0, 2, 4), "new")
    for later in (workspace, Workspace(studies)):
        with pytest.raises(Refusal, match=r"a1 holds the value 3 and a333 the value 4"):
            read(later, "a333")
        assert np.array_equal(read(later, "b1"), truths["b1"])


def test_a_label_that_says_little_is_judged_with_its_neighbours(workspace, add):
    add("p1", (2, 1, 3))
    add("p22", (2, 1, 3))
    add("p333", (0, 2, 3))
    with pytest.raises(Refusal, match="in p1 and others"):
        read(workspace, "p333")


@pytest.mark.parametrize("channels", [{}, {"channel_names": {"0": "T1", "1": "T1c", "2": "T2", "3": "FLAIR"}}])
def test_a_named_cavity_is_never_enhancing_tumour(workspace, studies, add, channels):
    truth = add("p1", (0, 2, 4))
    describe(studies, BRATS_2024, **channels)
    with pytest.raises(Refusal, match=r"'RC' is not part of a tumor label.*task add-label"):
        read(workspace, "p1")
    describe(studies, {"background": [0, 4], "NETC": 1, "SNFH": 2, "ET": 3})
    assert np.array_equal(read(workspace, "p1"), 2 * (truth == 2))


@pytest.mark.parametrize("name", ["tumor", "Tumour", "glioma", "GBM", "brain_tumor"])
def test_an_only_class_named_for_the_tumour_is_its_outline(workspace, studies, add, name):
    truth = add("p1", (1, 1, 1))
    describe(studies, {"background": 0, name: 1})
    assert np.array_equal(read(workspace, "p1"), 4 * (truth > 0))
    describe(studies, {"background": 0, name: 1, "edema": 2})
    with pytest.raises(Refusal, match="not part of a tumor label"):
        read(workspace, "p1")


def test_values_that_were_scaled_to_8_bits(workspace, add):
    truth = add("p1", (0.988, 1.976, 4))
    assert np.array_equal(read(workspace, "p1"), truth)
