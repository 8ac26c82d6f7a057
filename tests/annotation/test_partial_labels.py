"""Only what a person checked is stored as checked, learned from, or scored on."""

import nibabel as nib
import numpy as np
import pytest
import torch

from harness import voxels_of
from support import ORIENTATIONS, example_of, save, save_segmentation, save_tumor
from vessel_tumor.annotation.submit import export_label, submit_label
from vessel_tumor.annotation.suggested_slices import doubt_per_slice, suggest
from vessel_tumor.errors import Refusal
from vessel_tumor.evaluation.evaluate import evaluate
from vessel_tumor.imaging.checked import add_slice_frames
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.learning.augmentation.slices import Augmenter
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.prepare import Prepared, prepare
from vessel_tumor.tasks import TUMOR, VESSEL
from vessel_tumor.tasks.editing import new_task
from vessel_tumor.training.examples import read_example

NAMES = [*TUMOR.names, "to_check", "checked_slices"]
FRAME, DAB = 5, 6
CPU = torch.device("cpu")


@pytest.fixture
def truth(studies):
    return save_tumor(studies, "p1", 1, labelled=False)


@pytest.fixture
def submit(workspace, truth, tmp_path):
    def send(voxels, orientation=None, case="p1", **info):
        file = save(tmp_path / "label.nii.gz", voxels, truth.grid.affine, orientation)
        info |= {"label_info": [{"name": name} for name in NAMES]}
        return submit_label(workspace, workspace.studies.view(case), file, "final", info)[0]

    return send


def dabbed(voxels, slices, axis=2):
    marked = voxels.copy()
    for index in slices:
        corner = 3 + 4 * (index % 2)
        np.moveaxis(marked, axis, 0)[index, corner : corner + 2, 3:5] = DAB
    return marked


def example(workspace, case="p1"):
    return read_example(workspace, TUMOR, workspace.studies.view(case).case)


def slices_of(mask, axis=2):
    return np.flatnonzero(np.moveaxis(mask, axis, 0).any((1, 2))).tolist()


@pytest.mark.parametrize("seed", range(9))
def test_dabs_in_any_plane_and_axis_order_mark_just_their_slices(workspace, truth, submit, seed):
    random, axis = np.random.default_rng(seed), seed % 3
    slices = sorted(random.choice(range(12, 30), 4, replace=False).tolist())
    assert (
        submit(dabbed(add_slice_frames(truth.voxels, [20], FRAME), slices, axis), ORIENTATIONS[random.integers(48)])
        == "partial"
    )
    read = example(workspace)
    assert slices_of(read.checked, axis) == slices and np.moveaxis(read.checked, axis, 0)[slices].all()
    assert np.array_equal(read.label.voxels, truth.voxels * read.checked)
    assert not (workspace.root / "labels/final/p1.nii.gz").exists()
    assert np.array_equal(voxels_of(workspace.root / "labels/partial/p1.nii.gz"), truth.voxels)


def test_slices_may_be_listed_along_the_uploaded_file_or_dabbed_in_a_cropped_segmentation(
    workspace, truth, submit, tmp_path
):
    submit(truth.voxels, np.array([[0, 1], [1, 1], [2, -1]]), checked_slices=[19, 21])
    assert slices_of(example(workspace).checked) == [18, 20]
    crop = dabbed(truth.voxels, [25])[2:, 2:, 10:]
    segments = {"edema": crop == 2, "checked_slices": crop == DAB}
    file = save_segmentation(tmp_path / "a.seg.nrrd", segments, (2, 2, 10), truth.grid.affine)
    submit_label(workspace, workspace.studies.view("p1"), file, "final", {})
    assert np.flatnonzero(example(workspace).checked.all((0, 1))).tolist() == [18, 20, 25]


def test_what_leaves_the_checked_part_in_doubt_is_refused(workspace, truth, submit):
    sphere, touching = truth.voxels.copy(), truth.voxels.copy()
    sphere[3:6, 3:6, 19:22] = DAB
    x, y, z = np.argwhere(truth.voxels == 3)[0]
    touching[x : x + 2, y : y + 2, z] = DAB
    for voxels, info, cause in [
        (add_slice_frames(truth.voxels, [20], FRAME), {}, "does not say which were checked"),
        (sphere, {}, "sphere brush"),
        (touching, {}, "touches the label"),
        (truth.voxels, {"checked_slices": []}, "at least one slice"),
        (truth.voxels, {"checked_slices": "20"}, "at least one slice"),
        (truth.voxels, {"checked_slices": [-1]}, "no slice -1"),
        (truth.voxels, {"checked_slices": [40]}, "no slice 40"),
    ]:
        with pytest.raises(Refusal, match=cause):
            submit(voxels, **info)
    assert not list(workspace.root.glob("labels/*/*"))


def test_checked_slices_add_up_and_mend_a_whole_label(workspace, truth, submit):
    wrong = (truth.voxels > 0) * np.uint8(2)
    submit(truth.voxels, checked_slices=[18, 20])
    submit(wrong, checked_slices=[20, 22])
    label = example(workspace).label.voxels
    assert np.array_equal(label[..., 18], truth.voxels[..., 18]) and np.array_equal(label[..., 20], wrong[..., 20])
    history = workspace.labels.history(workspace.studies.view("p1").case, "partial")
    assert any(np.array_equal(voxels_of(entry["file"]), wrong) for entry in history)
    with pytest.raises(Refusal, match="outline"):
        submit(2 * wrong, checked_slices=[21])

    assert submit(wrong) == submit(truth.voxels, checked_slices=[20]) == "final"
    wrong[..., 20] = truth.voxels[..., 20]
    assert example(workspace).checked is None and np.array_equal(example(workspace).label.voxels, wrong)


def judge(workspace, tag, status):
    workspace.labels.update_info(workspace.studies.view("p1").case, tag, {"segmentationMeta": {"status": status}})


def test_a_partial_label_that_lost_its_header_does_not_count_as_whole(workspace, truth, submit):
    submit(truth.voxels, checked_slices=[20])
    save(workspace.root / "labels/partial/p1.nii.gz", truth.voxels, truth.grid.affine)
    with pytest.raises(Refusal, match="no longer says"):
        example(workspace)


def test_slices_of_another_grid_never_resample_the_label(workspace, studies, truth, submit, tmp_path):
    thick = nib.load(studies / "p1_flair.nii.gz").slicer[:, :, ::2]
    nib.save(thick, studies / "p1_flair.nii.gz")
    submit(truth.voxels)
    file = save(tmp_path / "thick.nii.gz", np.zeros(thick.shape, np.uint8), thick.affine)
    with pytest.raises(Refusal, match="on that sequence"):
        submit_label(workspace, workspace.studies.view("p1@flair"), file, "final", {"checked_slices": [2]})
    assert np.array_equal(example(workspace).label.voxels, truth.voxels)


def test_slices_add_up_beside_an_unusable_or_flagged_label_and_older_ones_stay_out(workspace, truth, submit):
    stray = save(workspace.root / "labels/final/p1.nii.gz", np.ones((5, 5, 5), np.uint8))
    for index in (18, 20):
        submit(truth.voxels, checked_slices=[index])
    assert slices_of(example(workspace).checked) == [18, 20]
    stray.unlink()
    submit(truth.voxels)
    judge(workspace, "final", "flagged")
    with pytest.raises(Refusal, match="flagged"):
        example(workspace)
    for index in (22, 24):
        submit(truth.voxels, checked_slices=[index])
    assert slices_of(example(workspace).checked) == [22, 24]


def test_an_approved_label_outlasts_newer_work_and_that_work_adds_up(workspace, studies, truth, submit):
    save(studies / "p1_seg.nii.gz", truth.voxels, truth.grid.affine)
    judge(workspace, "final", "approved")
    for index in (18, 20):
        submit(0 * truth.voxels, checked_slices=[index])
    assert np.array_equal(example(workspace).label.voxels, truth.voxels)
    assert workspace.labels.tags()[-1] == "final"
    judge(workspace, "final", "approved")
    assert slices_of(example(workspace).label.voxels != truth.voxels) == [18, 20]


def test_a_copy_of_a_partial_label_stays_partial(workspace, truth, submit, tmp_path):
    submit(truth.voxels, checked_slices=[12, 20])
    view, copy = workspace.studies.view("p1@flair"), tmp_path / "copy.nii.gz"
    export_label(workspace, view, "partial", copy)
    workspace.labels.remove(view.case, "partial")
    nib.save(nib.load(copy).as_reoriented(ORIENTATIONS[29]), copy)
    assert submit_label(workspace, view, copy, "final", {})[0] == "partial"
    workspace.labels.remove(view.case, "partial")
    (workspace.root / "labels/final").mkdir()
    copy.rename(workspace.root / "labels/final/p1.nii.gz")
    assert slices_of(example(workspace).checked) == [12, 20]
    assert not workspace.labels.finished({"p1": view.case})


@pytest.mark.parametrize(("task", "spacing"), [(TUMOR, (1.2,) * 3), (TUMOR, (3.1,) * 3), (VESSEL, (0.4,) * 3)])
def test_unchecked_voxels_never_reach_the_loss_and_single_slices_do(tmp_path_factory, task, spacing):
    recipe = task.recipes["default"].changed(preparation={"spacing": spacing}, optimisation={"patch": 32})
    one = example_of(task, 1)
    checked = np.zeros(one.label.voxels.shape, bool)
    checked[..., [14, 21]] = True

    def batches(elsewhere):
        bank = PatchBank(tmp_path_factory.mktemp("bank"), recipe, seed=0)
        regions = [np.where(checked, region, elsewhere) for region in one.regions(task)]
        bank.add(prepare(one.scan, recipe.preparation), regions, checked=checked)
        augment = Augmenter(task, recipe, CPU, seed=0)
        return [augment(bank.draw(augment.source_size, CPU)) for _ in range(6)]

    drawn = batches(False)
    for first, second in zip(drawn, batches(True), strict=True):
        assert all(torch.equal(getattr(first, part), getattr(second, part)) for part in ("image", "target", "known"))
    assert all((batch.target * batch.known).sum() > 20 for batch in drawn)
    assert any(batch.known.min() == 0 for batch in drawn)


def test_a_model_learns_from_a_few_slices_of_a_wrong_draft(workspace, studies, truth, submit, train):
    slices = [8, 16, 20, 24]
    draft = np.full_like(truth.voxels, 3)
    draft[..., slices] = truth.voxels[..., slices]
    submit(draft, checked_slices=slices)
    train(80, hold_out=False)
    version = workspace.versions.get(TUMOR, "latest")
    assert version.card.trained_on[0].checked == pytest.approx(0.1)
    save_tumor(studies, "p2", 2)
    own, other = evaluate(workspace, TUMOR, list(workspace.studies.catalog.cases.values()), version, "cpu")
    assert "some of its slices" in own.skipped
    assert other.dice["whole_tumor"] > 0.6


def test_a_version_is_judged_on_checked_slices_alone(workspace, truth, submit, train, monkeypatch):
    from vessel_tumor.learning.model import Model, Prediction

    submit(truth.voxels, checked_slices=list(range(0, 40, 2)))
    misled = truth.voxels.copy()
    misled[..., 1::2] = 3
    monkeypatch.setattr(Model, "segment", lambda *_: Prediction(type(truth)(misled, truth.grid), {}, None, False, []))
    workspace.database.write("INSERT INTO holdouts VALUES ('tumor', ?, 'slab', 19, 24)", example(workspace).digests[0])
    assert train(1).scores["whole_tumor"] == 1


@pytest.mark.parametrize("seed", range(6))
def test_suggestions_go_where_each_class_is_in_doubt_and_pass_over_what_is_checked(seed):
    beliefs, axis = np.zeros((3, 30, 30, 30), np.uint8), seed % 3
    along = np.moveaxis(beliefs, 3 - axis, 1)
    along[0, 2:8, 5:25, 5:25], along[0, 12:28, 5:25, 5:25] = 130, 255
    along[1:, 22:25, 9:11, 9:11] = 130
    prepared = Prepared(torch.zeros(4, 30, 30, 30), (slice(10, 70),) * 3, np.ones(3))
    doubt = doubt_per_slice(TUMOR, Evidence(prepared, beliefs, Grid((80, 80, 80), np.eye(4))), axis)
    large, small = range(13, 27), range(53, 61)
    chosen = suggest(doubt, 2, [], 20, np.random.default_rng(seed))
    assert chosen[0] in large and chosen[1] in small
    assert not {*suggest(doubt, 6, chosen, 20, np.random.default_rng(seed))} & {*chosen}
    assert suggest(0 * doubt, 100, chosen, 0, np.random.default_rng(seed)) == sorted({*range(80)} - {*chosen})


def test_classes_that_lie_side_by_side_each_have_their_doubts():
    task, beliefs = new_task("tree", ["tof"], ["artery", "vein"], ["*"]), np.zeros((2, 10, 8, 8), np.uint8)
    beliefs[0, 2], beliefs[1, 7] = 128, 128
    prepared = Prepared(torch.zeros(1, 10, 8, 8), (slice(0, 10), slice(0, 8), slice(0, 8)), np.ones(3))
    doubt = doubt_per_slice(task, Evidence(prepared, beliefs, Grid((8, 8, 10), np.eye(4))), 2)
    assert np.argwhere(doubt).tolist() == [[0, 2], [1, 7]]
