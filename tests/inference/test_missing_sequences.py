"""Studies that lack a sequence, and labels that give only the whole tumour."""

import json

import numpy as np
import pytest
import torch

from harness import dice, voxels_of
from support import bank_of, classes, example_of, save, save_patient, save_tumor
from vessel_tumor.annotation.submit import export_label, submit_label
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.inference.segment import segment
from vessel_tumor.learning.augmentation.slices import Augmenter
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import Batch
from vessel_tumor.learning.training import Trainer
from vessel_tumor.recipes import Augmentation
from vessel_tumor.store.models import holdouts
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training import data
from vessel_tumor.training.examples import Example

POOL_PATIENT = "glioma/pool/Brats18_2013_11_1"
CPU = torch.device("cpu")
SLICER_SEGMENTS = ["vessel", "necrotic_core", "edema", "enhancing_tumor", "whole_tumor"]


def augmented(image, **settings):
    recipe = TUMOR.recipes["default"].changed(optimisation={"patch": 32})
    augment = Augmenter(TUMOR, recipe.model_copy(update={"augmentation": Augmentation(**settings)}), CPU, seed=0)
    return augment(Batch(image, torch.ones(len(image), 3, 32, 32), torch.ones(len(image), 1, 32, 32)))


def outline(workspace, folder, name, label):
    """As Slicer submits a corrected whole_tumor draft."""
    file = save(folder / "label.nii.gz", 5 * (label.voxels > 0).astype(np.int16), label.grid.affine)
    info = {"label_info": [{"name": name} for name in SLICER_SEGMENTS]}
    submit_label(workspace, workspace.studies.view(name), file, "final", info)


def test_training_drops_every_usable_subset_and_learns_no_parts_without_contrast():
    batch = augmented(torch.ones(400, 4, 32, 32), dropped_share=0.8)
    kept = batch.image.flatten(2).any(2)
    assert len({tuple(row) for row in kept.tolist()}) == 12
    assert (kept[:, 1] | kept[:, 2]).all()
    assert batch.known[:, 0].all()
    assert torch.equal(batch.known[:, 1:].flatten(1).any(1), kept[:, 0])

    only_flair = torch.ones(50, 4, 32, 32) * torch.tensor([0, 1, 0, 0])[:, None, None]
    assert augmented(only_flair, dropped_share=1.0).image[:, 1].all()


def test_thick_slices_blur_one_axis_and_move_nothing():
    image = torch.ones(40, 4, 32, 32)
    image[..., 14:18, 14:18] = 2
    lesion = augmented(image, thick_share=1.0).image - 1
    assert torch.allclose(lesion.sum((2, 3)), torch.tensor(16.0), rtol=0.1)
    heights, widths = ((lesion.amax(axis) > 0.01).sum(2) for axis in (3, 2))
    assert (heights.minimum(widths) == 4).all() and (heights.maximum(widths) > 4).all()
    assert ((lesion.sum(3) * torch.arange(32)).sum(2) / lesion.sum((2, 3)) - 15.5).mean().abs() < 0.1


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_an_outline_trains_only_its_region(tmp_path, recipe):
    full = example_of(TUMOR, 1)
    example = Example(full.scan, Volume(4 * (full.label.voxels > 0).astype(np.uint8), full.label.grid))
    small = TUMOR.recipes[recipe].changed(optimisation={"patch": 64, "batch": 4}, network={"widths": (4, 8)})
    model = Model(TUMOR, small, CPU, None)
    Trainer(model, bank_of(tmp_path, TUMOR, small, example), seed=0).step(0.5)
    *_, bias = model.network.parameters()
    assert (bias.grad != 0).tolist() == [True, False, False]


def test_an_outline_is_stored_and_handed_back_by_its_name(workspace, studies, tmp_path):
    label = save_tumor(studies, "p1", 1, labelled=False)
    outline(workspace, tmp_path, "p1", label)
    view = workspace.studies.view("p1@flair")
    stored = workspace.labels.read(view.case)
    assert stored.notes["labels"] == {"whole_tumor": 4}
    assert np.array_equal(stored.volume.voxels, 4 * (label.voxels > 0))
    # Slicer names a reopened label's values by position.
    assert workspace.labels.info(view.case, "final")["label_info"][3]["name"] == "whole_tumor"

    export_label(workspace, view, "final", tmp_path / "copy.nii.gz")
    submit_label(workspace, view, tmp_path / "copy.nii.gz", "final", {})
    assert workspace.labels.read(view.case).names == {"whole_tumor": 4}
    # A program that drops the header's names must not turn it into BraTS's enhancing tumour.
    bare = save(tmp_path / "bare.nii.gz", stored.volume.voxels, label.grid.affine)
    with pytest.raises(Refusal, match="only the value 4"):
        submit_label(workspace, view, bare, "final", {})


def test_an_outline_mixed_with_edema_is_refused(workspace, studies, tmp_path):
    save_patient(studies)
    info = {"label_info": [{"name": name} for name in ("edema", "whole_tumor")]}
    with pytest.raises(Refusal, match="use whole_tumor alone"):
        submit_label(workspace, workspace.studies.view("p1"), save(tmp_path / "l.nii", classes() % 3), "final", info)


def test_a_version_gives_only_what_its_labels_taught_it(workspace, studies, train, tmp_path):
    label = save_tumor(studies, "p1", 1, labelled=False)
    for name in ("t1", "t2"):
        (studies / f"p1_{name}.nii.gz").unlink()
    outline(workspace, tmp_path, "p1", label)
    run = train(60)
    assert run.served and set(run.scores) == {"whole_tumor"}

    truth, version = save_tumor(studies, "p2", 2), workspace.versions.get(TUMOR)
    result = segment(TUMOR, workspace.studies.view("p2"), version)
    summary = result.summary()
    assert dice(result.label.volume.voxels == 4, truth.voxels > 0) > 0.7
    assert list(summary["volumes_ml"]) == ["whole_tumor"] and summary["sequences"] == ["t1c", "flair"]
    assert "only outlines" in summary["notes"][0] and "not trained on T2, T1" in summary["notes"][1]

    save_patient(studies, "p3_", ["t2"])
    with pytest.raises(Refusal, match="not trained to do without contrast T1, FLAIR"):
        segment(TUMOR, workspace.studies.view("p3"), version)


def test_outlines_alone_do_not_replace_a_version_that_gives_the_classes(
    workspace, studies, train, tmp_path, monkeypatch
):
    # The served version is untrained, so the shift on p1 would be the reason that is given.
    monkeypatch.setattr(data, "COMPARED_CASES", 0)
    save_tumor(studies, "p1", 1)
    train(2)
    workspace.versions.serve(TUMOR, "v1")
    (studies / "p1_seg.nii.gz").unlink()
    for seed in range(2, 8):
        outline(workspace, tmp_path, f"p{seed}", save_tumor(studies, f"p{seed}", seed, labelled=False))
    run = train(100, start_from="scratch")
    assert not run.served and "would give no classes for p1" in run.message


def test_a_version_trained_without_dropping_needs_every_sequence(workspace, studies, train):
    save_tumor(studies, "p1", 1)
    train(1)
    card = workspace.folder / "models/tumor/v1/card.json"
    stored = json.loads(card.read_bytes())
    del stored["outline_only"], stored["recipe"]["augmentation"]["dropped_share"]
    card.write_text(json.dumps(stored))
    version = Workspace(studies, starters=None).versions.get(TUMOR, "v1")
    assert "edema" in segment(TUMOR, workspace.studies.view("p1"), version).summary()["volumes_ml"]
    (studies / "p1_t1.nii.gz").unlink()
    with pytest.raises(Refusal, match="not trained to do without T1"):
        segment(TUMOR, workspace.studies.view("p1"), version)


def test_a_held_out_patient_stays_out_when_its_contrast_scan_arrives(workspace, studies, train, tmp_path, monkeypatch):
    monkeypatch.setattr(holdouts, "FIRST_HELD_OUT", 5)
    for seed in range(5):
        save_tumor(studies, f"p{seed}", seed)
        (studies / f"p{seed}_t1c.nii.gz").rename(tmp_path / f"p{seed}_t1c.nii.gz")
    train(1)
    for path in tmp_path.glob("*_t1c.nii.gz"):
        path.rename(studies / path.name)
    train(1)
    first, second = ({use.case for use in version.card.trained_on} for version in workspace.versions.all(TUMOR))
    assert first == second and len(first) == 4


@pytest.mark.parametrize(
    ("sequences", "least"), [("flair t2 t1c", 0.85), ("flair t2", 0.85), ("flair", 0.7), ("t2", 0.7)]
)
def test_the_starter_serves_a_real_study_with_sequences_missing(real_scans, run, tmp_path, sequences, least):
    patient = real_scans(POOL_PATIENT) / POOL_PATIENT
    for name in [*sequences.split(), "seg"]:
        (path,) = patient.glob(f"*_{name.replace('t1c', 't1ce')}.nii*")
        (tmp_path / "p").mkdir(exist_ok=True)
        (tmp_path / "p" / path.name).symlink_to(path)
    result = json.loads(run("segment", tmp_path / "p", "--model", "tumor", "--output", tmp_path / "mask.nii.gz"))
    mask = voxels_of(tmp_path / "mask.nii.gz")
    names = {list(result["label_names"])[value - 1] for value in np.unique(mask[mask > 0])}
    assert dice(mask > 0, voxels_of(path) > 0) > least
    assert result["sequences"] == [name for name in TUMOR.sequences if name in sequences.split()]
    assert names == ({*TUMOR.labels} if "t1c" in sequences else {"whole_tumor"})
    assert ("enhancing_tumor" in result["volumes_ml"]) == ("t1c" in sequences)
    assert any("enhancement was not assessed" in note for note in result["notes"]) == ("t1c" not in sequences)


def test_evaluation_scores_an_outline_only_as_one(studies, run, tmp_path):
    save_tumor(studies, "p1", 1)
    outline(Workspace(studies), tmp_path, "p2", save_tumor(studies, "p2", 2, labelled=False))
    report = json.loads(run("evaluate", studies, "--model", "tumor", "--json"))
    full, partial = (case["dice"] for case in report["cases"])
    assert list(partial) == ["whole_tumor"]
    assert report["mean"]["tumor_core"] == full["tumor_core"]
    assert report["mean"]["whole_tumor"] == pytest.approx((full["whole_tumor"] + partial["whole_tumor"]) / 2)
    assert "outline only" in run("evaluate", studies, "--model", "tumor", "--error-maps", tmp_path / "errors")
