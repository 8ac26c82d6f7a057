"""Real studies in which a sequence shows only part of the brain, or whose slices lie far apart."""

import nibabel as nib
import numpy as np
import pytest

import vessel_tumor
from harness import dice
from loop import glioma
from vessel_tumor.errors import Refusal
from vessel_tumor.inference.segment import segment
from vessel_tumor.preprocessing import raw_study
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR

PATIENT = "Brats18_TCIA01_201_1"


@pytest.fixture
def patient(real_scans):
    return glioma(real_scans(f"glioma/pool/{PATIENT}"), "pool", PATIENT)


@pytest.fixture
def heights(patient):
    """The slices that hold tumour."""
    return np.flatnonzero(np.asarray(nib.load(patient.label).dataobj).any((0, 1)))


@pytest.fixture
def segmented(patient, studies):
    def run(on=None, version=None, **slices):
        for name, path in zip(("t1c", "flair"), patient.scans[1::2], strict=True):
            if not (target := studies / f"p1_{name}.nii").exists():
                nib.save(nib.load(path).slicer[:, :, slices.get(name, np.s_[:])], target)
        workspace = Workspace(studies)
        view, starter = View(workspace.studies.view("p1").case, on), workspace.versions.get(TUMOR)
        result = segment(TUMOR, view, version(starter) if version else starter, "cpu", workspace.alignments)
        return result, {notice["kind"]: notice["text"] for notice in result.notices}

    return run


def untrained_for_gaps(version):
    recipe = version.card.recipe.changed(preparation={"skip_gaps": False})
    return Version(version.card.model_copy(update={"recipe": recipe}), version.weights)


def test_a_flair_that_holds_the_tumour_but_not_the_whole_brain_is_served_with_a_notice(segmented, patient, heights):
    result, notices = segmented(flair=np.s_[heights[0] - 1 : heights[-1] + 2])
    assert dice(result.label.volume.voxels > 0, np.asarray(nib.load(patient.label).dataobj) > 0) > 0.85
    assert "The FLAIR misses" in notices["cut_off"]
    with pytest.raises(Refusal, match=r"FLAIR misses .* not trained for that"):
        segmented(version=untrained_for_gaps)


def test_a_contrast_t1_that_ends_within_the_tumour_gives_neither_the_grid_nor_the_classes(segmented, patient, heights):
    with pytest.raises(Refusal, match=r"may cut the lesion off.*the sequence flair"):
        segmented(t1c=np.s_[: int(np.median(heights))])
    result, notices = segmented("flair")
    assert list(result.summary()["volumes_ml"]) == ["whole_tumor"]
    assert "contrast T1 misses part of the lesion" in result.notes[0] and "cut_off" in notices
    assert dice(result.label.volume.voxels > 0, np.asarray(nib.load(patient.label).dataobj) > 0) > 0.85


@pytest.mark.parametrize(
    ("short", "blank", "cuts"), [("t1ce", np.s_[122:], True), ("flair", np.s_[122:], True), ("t1ce", np.s_[:30], False)]
)
def test_a_small_gap_matters_where_the_tumour_lies_in_it(real_scans, short, blank, cuts):
    """The tumour lies at the vertex. The gap takes 4.5% of the brain there, or some of the cerebellum."""
    name = "Brats18_CBICA_AQN_1"
    folder = real_scans(f"glioma/pool/{name}") / "glioma" / "pool" / name
    images = {one: nib.load(folder / f"{name}_{one}.nii.gz") for one in ("t1ce", "flair")}
    voxels = np.array(images[short].dataobj)
    voxels[..., blank] = 0
    images[short] = nib.Nifti1Image(voxels, images[short].affine)
    result = vessel_tumor.segment({"t1c": images["t1ce"], "flair": images["flair"]})
    assert any("misses" in note for note in result.summary["notes"])
    assert any("reaches the end of the" in notice["text"] for notice in result.notices) == cuts
    assert ("enhancing_tumor" not in result.volumes_ml) == (cuts and short == "t1ce")


def test_a_flair_that_shows_too_little_is_refused(segmented, heights, monkeypatch):
    # So few slices as the real limit allows rarely register.
    monkeypatch.setattr(raw_study, "LARGEST_GAP", 0.2)
    with pytest.raises(Refusal, match=r"FLAIR misses \d+% of the brain, which leaves too little"):
        segmented(flair=np.s_[heights[0] - 1 : heights[-1] + 2])


def test_slices_10_mm_apart_are_served_with_a_notice(segmented, patient):
    result, notices = segmented(t1c=np.s_[::10], flair=np.s_[::10])
    assert dice(result.label.volume.voxels > 0, np.asarray(nib.load(patient.label).dataobj)[..., ::10] > 0) > 0.8
    assert "up to 10 mm apart" in notices["thick_slices"]
