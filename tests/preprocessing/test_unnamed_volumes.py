"""A volume whose name gives no sequence is an angiogram only if it looks like one."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from data_support import submit
from loop import glioma
from support import save, save_vessels
from vessel_tumor.admin.check import check_case
from vessel_tumor.admin.demo import tumor_phantom, vessel_phantom
from vessel_tumor.annotation.slicer_import import names_in_import_order
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.inference.segment import segment
from vessel_tumor.preprocessing.angiograms import looks_like_angiogram
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, VESSEL
from vessel_tumor.training.examples import read_example

QUESTION = r"Which sequence is it\? End its name with _flair"


def volume_of(image):
    return Volume(np.asarray(image.dataobj), Grid(image.shape, image.affine))


@pytest.mark.parametrize("millimetres", [(0.6, 0.6, 0.6), (1, 1, 6)])
def test_an_unnamed_flair_is_neither_segmented_nor_trained_on_nor_passed(studies, millimetres):
    sequences, label = tumor_phantom(1)
    affine = np.diag([*millimetres, 1])
    save(studies / "scan7.nii.gz", sequences["flair"].voxels, affine)
    workspace = Workspace(studies)
    view = workspace.studies.view("scan7")
    with pytest.raises(Refusal, match=QUESTION):
        segment(VESSEL, view, workspace.versions.get(VESSEL), "cpu")
    assert "Which sequence" in check_case(workspace, view.case).fault
    save(studies / "labels/final/scan7.nii.gz", (label.voxels > 0).astype(np.uint8), affine)
    with pytest.raises(Refusal, match=QUESTION):
        read_example(Workspace(studies), VESSEL, view.case)


def test_a_flair_named_tof_gets_a_notice_and_an_unnamed_angiogram_does_not(studies):
    save(studies / "p1_tof.nii.gz", tumor_phantom(1)[0]["flair"].voxels, np.diag([0.6, 0.6, 0.6, 1]))
    save_vessels(studies, "scan8", 1, labelled=False, shape=(64, 64, 48))
    workspace = Workspace(studies)
    warned = {}
    for case in workspace.studies.refresh().cases.values():
        result = segment(VESSEL, workspace.studies.view(case.id), workspace.versions.get(VESSEL), "cpu")
        warned[case.reference] = any("named as a TOF" in notice["text"] for notice in result.notices)
    assert sorted(warned.values()) == [False, True] and warned["tof"]


def test_a_vessel_mask_that_slicer_imported_as_a_tumour_class_is_refused(studies):
    vessels = save_vessels(studies, "scan8", 1, labelled=False, shape=(64, 64, 64))
    workspace = Workspace(studies)
    segments = [{"name": name} for name in names_in_import_order([TUMOR, VESSEL])]
    with pytest.raises(Refusal, match="Rename each segment to one of vessel"):
        submit(workspace, "scan8", vessels, label_info=segments)
    assert not workspace.labels.files("final")


def test_the_tumour_label_of_an_unnamed_flair_is_kept(studies):
    sequences, label = tumor_phantom(1)
    save(studies / "scan7.nii.gz", sequences["flair"].voxels, label.grid.affine)
    workspace = Workspace(studies)
    submit(workspace, "scan7", label, label_info=[{"name": name} for name in TUMOR.labels])
    assert workspace.labels.read(workspace.studies.view("scan7").case).task is TUMOR


@pytest.mark.parametrize("seed", range(1, 4))
def test_the_phantoms_are_told_apart(seed):
    assert looks_like_angiogram(vessel_phantom(seed)[0])
    assert not any(map(looks_like_angiogram, tumor_phantom(seed)[0].values()))


def test_real_angiograms_and_microscopy_pass_and_real_structural_scans_do_not(real_scans):
    name = "Brats18_CBICA_ALU_1"
    folder = real_scans("mra/manual", "twophoton/burgess2014_tgMouse", f"glioma/pool/{name}")
    stored = nib.load(folder / "mra/manual/MNI_0656.nii.gz")
    head = nib.Nifti1Image(np.asarray(stored.dataobj), stored.affine)
    for box in (np.s_[:, :, :], np.s_[:, :, 100:112], np.s_[:, :, 40:70], np.s_[110:210, 110:210, 90:130]):
        assert looks_like_angiogram(volume_of(head.slicer[box]))
    stack = volume_of(nib.load(folder / "twophoton/burgess2014_tgMouse.nii.gz"))
    assert looks_like_angiogram(stack)
    assert looks_like_angiogram(replace(stack, grid=Grid(stack.grid.shape, np.eye(4), measured=False)))
    for path in glioma(folder, "pool", name).scans:
        assert not looks_like_angiogram(volume_of(nib.load(path)))
