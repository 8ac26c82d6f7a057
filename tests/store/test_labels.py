import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile

from harness import voxels_of
from label_writer import annotate
from support import AFFINE, ORIENTATIONS, SHAPE, classes, noise, save, save_patient, save_segmentation
from vessel_tumor.annotation.submit import add_scan, export_label, remove_scan, submit_label, withdraw_label
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.labels.record import VERDICT
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import read_example


@pytest.fixture
def case(workspace, studies):
    save_patient(studies)
    return workspace.studies.view("p1").case


@pytest.fixture
def submit(workspace, case, tmp_path):
    def send(label, names=None, tag="final", **placement):
        file = label if isinstance(label, Path) else save(tmp_path / "label.nii.gz", label, **placement)
        info = {"label_info": [{"name": name, "idx": 99} for name in names]} if names else {}
        submit_label(workspace, View(case), file, tag, info)
        return voxels_of(workspace.root / "labels" / tag / "p1.nii.gz")

    return send


@pytest.mark.parametrize("seed", range(40))
def test_any_segment_order_and_axis_order_store_the_same_label(submit, seed):
    random = np.random.default_rng(seed)
    truth = classes(seed) * np.isin(classes(seed), random.choice([1, 2, 3], random.integers(1, 4)))
    # Empty segments may be deleted, or belong to the other model, or be the annotator's own.
    optional = [name for name in (*TUMOR.labels, "vessel", "Segment_5") if random.random() < 0.6]
    names = list(random.permutation(sorted({*optional, *(n for n, v in TUMOR.labels.items() if v in truth)})))
    sent = np.zeros(SHAPE, np.int16)
    for position, name in enumerate(names, 1):
        sent[truth == TUMOR.labels.get(name, -1)] = position
    assert np.array_equal(submit(sent, names, orientation=ORIENTATIONS[random.integers(48)]), truth)


def test_edema_alone_stays_edema(submit, workspace, case):
    edema = (classes() > 0).astype(np.uint8)
    assert np.array_equal(submit(edema, ["Oedema"]), 2 * edema)
    assert np.array_equal(submit(workspace.root / "labels/final/p1.nii.gz"), 2 * edema)
    assert np.array_equal(workspace.labels.read(case).volume.voxels, 2 * edema)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_overlapping_regions_in_a_cropped_segmentation(submit, tmp_path, order):
    box = np.s_[2:9, 1:8, 3:7]
    truth = np.zeros(SHAPE, np.uint8)
    truth[box] = classes()[box]
    regions = [("Whole Tumour", truth > 0), ("tumor core", np.isin(truth, [1, 3])), ("ET", truth == 3)]
    segments = {regions[index][0]: regions[index][1][box] for index in order}
    assert np.array_equal(submit(save_segmentation(tmp_path / "s.seg.nrrd", segments, (2, 1, 3)), ["stale"]), truth)


@pytest.mark.parametrize("step", [1, -1])
def test_a_class_painted_inside_another_survives_in_any_order(submit, tmp_path, step):
    truth = classes()
    nested = [("edema", truth > 0), ("enhancing_tumor", np.isin(truth, [1, 3])), ("necrotic_core", truth == 1)]
    assert np.array_equal(submit(save_segmentation(tmp_path / "s.seg.nrrd", dict(nested[::step]))), truth)


def test_a_segmentation_that_reaches_outside_the_scan_is_refused(submit, tmp_path):
    with pytest.raises(Refusal, match="another scan"):
        submit(save_segmentation(tmp_path / "s.seg.nrrd", {"edema": classes() > 0}, (5, 0, 0)))


def test_rounding_is_accepted_and_another_scan_is_named(submit):
    assert np.array_equal(submit(classes(), affine=AFFINE + np.outer([1, 1, 1, 0], np.full(4, 0.002))), classes())
    elsewhere = AFFINE.copy()
    elsewhere[0, 3] = 31
    with pytest.raises(Refusal, match=r"another scan.*origin \(31\.00.*origin \(20\.00"):
        submit(classes(1), affine=elsewhere)
    with pytest.raises(Refusal, match=r"12x10x7.*12x10x8"):
        submit(classes(1)[..., :7])


@pytest.mark.parametrize(
    ("voxels", "names", "cause"),
    [
        (classes(), ["edema", "cyst", "enhancing_tumor"], "'cyst'"),
        (classes(), ["vessel", "edema", "enhancing_tumor"], "'vessel'"),
        (classes(), ["edema", "necrotic_core"], r"values \[3\]"),
        (classes().clip(0, 1), ["tumor_core", "edema"], "not its parts"),
        (classes().clip(0, 1), None, "only the value 1"),
        (classes() + 1, None, "no known tumor numbering"),
        (classes() / np.float32(3), None, "whole numbers"),
    ],
)
def test_an_unclear_label_is_refused_and_the_stored_one_stays(submit, workspace, case, voxels, names, cause):
    submit(classes(7))
    with pytest.raises(Refusal, match=cause):
        submit(voxels, names)
    assert np.array_equal(workspace.labels.read(case).volume.voxels, classes(7))


@pytest.mark.parametrize("enhancing", [3, 4])
@pytest.mark.parametrize("place", ["p1_seg.nii.gz", "labels/final/p1.nii.gz"])
def test_either_brats_numbering(workspace, studies, case, enhancing, place):
    save(studies / place, np.array([0, 1, 2, enhancing], np.float32)[classes()])
    assert np.array_equal(workspace.labels.read(workspace.studies.view("p1").case).volume.voxels, classes())


def test_a_binary_seg_does_not_pass_as_necrosis(workspace, studies, case):
    save(studies / "p1_seg.nii.gz", classes().clip(0, 1))
    with pytest.raises(Refusal, match="only the value 1"):
        workspace.labels.read(workspace.studies.view("p1").case)


@pytest.mark.parametrize("folder", ["", "site"])
def test_a_stock_servers_label_is_read_by_its_recorded_names(workspace, studies, folder):
    studies /= folder
    save_patient(studies)
    save(studies / "labels/final/p1.nii.gz", np.array([0, 3, 1, 2], np.int16)[classes()])
    info = {"label_info": [{"name": name} for name in ("edema", "enhancing_tumor", "necrotic_core")]}
    (studies / "datastore_v2.json").write_text(json.dumps({"objects": {"p1": {"labels": {"final": {"info": info}}}}}))
    assert np.array_equal(workspace.labels.read(workspace.studies.view("p1").case).volume.voxels, classes())


def test_a_tiff_label_fits_a_tiff_stack(workspace, studies):
    calibration = {"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYX", "spacing": 5, "unit": "um"}}
    tifffile.imwrite(studies / "stack.tif", noise().T, **calibration)
    tifffile.imwrite(studies / "stack_label.tif", classes().T.clip(0, 1) * 255)
    assert np.array_equal(workspace.labels.read(workspace.studies.view("stack").case).volume.voxels, classes() > 0)


def test_every_earlier_version_is_kept_and_a_seg_is_untouched(submit, workspace, studies, case):
    own = save(studies / "p1_seg.nii.gz", classes(0)).read_bytes()
    found = save(studies / "labels/final/p1.nrrd", classes(1)).read_bytes()
    submit(classes(2))
    submit(classes(3))
    assert [path.name for path in (studies / "labels/final").iterdir()] == ["p1.nii.gz"]
    withdraw_label(workspace, case, "final")
    first, *later = (Path(entry["file"]) for entry in workspace.labels.history(case, "final"))
    assert first.read_bytes() == found
    assert np.array_equal([voxels_of(path) for path in later], [classes(2), classes(3)])
    assert (studies / "p1_seg.nii.gz").read_bytes() == own


def test_a_failed_write_leaves_the_earlier_label(submit, workspace, case, monkeypatch):
    submit(classes(1))

    def fill_the_disk(source, target):
        if "final" not in target.parts:
            return target.write_bytes(source.read_bytes())
        target.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("shutil.copyfile", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        submit(classes(2))
    assert np.array_equal(workspace.labels.read(case).volume.voxels, classes(1))
    assert len(list((workspace.root / "labels/final").iterdir())) == 1


@pytest.mark.parametrize("tag", ["final", "original", "version_1"])
def test_a_prediction_never_replaces_a_persons_label(submit, workspace, case, tag):
    submit(classes(1), tag=tag)
    with pytest.raises(Conflict, match="prediction"):
        workspace.labels.save(case, tag, workspace.labels.read(case, tag), {}, model_version="v1")


def test_a_label_does_not_pass_to_a_replaced_scan(submit, workspace, studies):
    submit(classes())
    save_patient(studies, seed=5)
    with pytest.raises(Conflict, match="another scan"):
        workspace.labels.read(workspace.studies.view("p1").case)


def test_writers_in_several_processes_lose_nothing(workspace, studies, case):
    # The imports take longer than the test, so they are made once for all four.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vessel_tumor.learning.patches", "vessel_tumor.annotation.submit", "SimpleITK"])
    with ProcessPoolExecutor(4, context) as pool:
        list(pool.map(annotate, [studies] * 4, range(4)))
    history = workspace.labels.history(case, "final")
    assert sorted(entry["seed"] for entry in history) == list(range(40))
    assert all(np.array_equal(voxels_of(entry["file"]), classes(entry["seed"])) for entry in history)
    assert np.array_equal(workspace.labels.read(case).volume.voxels, classes(history[-1]["seed"]))
    assert workspace.labels.info(case, "final")["seed"] == history[-1]["seed"]
    assert len(workspace.studies.info(case)) == 40


def test_only_uploads_can_be_removed_and_their_labels_stay_in_the_history(workspace, case, tmp_path):
    with pytest.raises(Conflict, match="never deletes"):
        remove_scan(workspace, case)
    uploaded = add_scan(workspace, "angio", save(tmp_path / "up.nii.gz"), {}).case
    submit_label(workspace, View(uploaded), save(tmp_path / "label.nii.gz", classes().clip(0, 1)), "final", {})
    remove_scan(workspace, uploaded)
    assert list(workspace.studies.catalog.cases) == ["p1"]
    assert np.array_equal(voxels_of(workspace.labels.history(uploaded, "final")[0]["file"]), classes() > 0)


def test_an_approved_correction_makes_a_case_labelled_without_a_final_label(submit, workspace):
    submit(classes(), tag="version_1")
    cases = workspace.studies.catalog.cases
    assert not workspace.labels.finished(cases)
    workspace.labels.update_info(cases["p1"], "version_1", {VERDICT: {"status": "approved"}, "annotator": "forged"})
    assert workspace.labels.finished(cases) == {"p1"}
    assert workspace.labels.records.get("p1", "version_1").author == ""


def test_a_case_whose_scan_was_replaced_is_unlabelled_again(submit, workspace, studies):
    def finished():
        return Workspace(studies).labels.finished(workspace.studies.refresh().cases)

    submit(classes())
    submit(classes(1), tag="version_1")
    workspace.labels.update_info(workspace.studies.view("p1").case, "version_1", {VERDICT: {"status": "approved"}})
    save_patient(studies)
    assert finished() == {"p1"}
    save_patient(studies, seed=5)
    assert finished() == set()
    view = workspace.studies.view("p1")
    submit_label(workspace, view, save(studies.parent / "new.nii.gz", classes(2)), "final", {})
    assert finished() == {"p1"}
    assert np.array_equal(read_example(workspace, TUMOR, view.case).label.voxels[::-1], classes(2))


@pytest.mark.parametrize("corner", [(0.2, 0.1, 0.3), (-2, 0, 0)])
def test_a_segmentation_off_the_scans_voxels_is_refused(submit, tmp_path, corner):
    inner = np.pad(np.ones((2, 2, 2), bool), 2)
    with pytest.raises(Refusal, match="another scan"):
        submit(save_segmentation(tmp_path / "s.seg.nrrd", {"edema": inner}, corner))


def test_regions_and_classes_may_be_mixed(submit, tmp_path):
    truth = classes()
    segments = {"edema": truth > 0, "tumor_core": np.isin(truth, [1, 3]), "enhancing_tumor": truth == 3}
    assert np.array_equal(submit(save_segmentation(tmp_path / "s.seg.nrrd", segments)), truth)


def test_a_label_that_was_scaled_on_saving(submit):
    assert np.array_equal(submit(classes() * np.float32(1.000015)), classes())


def test_one_patients_label_is_refused_for_another_on_the_same_grid(submit, workspace, studies, tmp_path):
    submit(classes())
    export_label(workspace, workspace.studies.view("p1"), "final", tmp_path / "downloaded.nii.gz")
    save_patient(studies, "p2_", seed=2)
    with pytest.raises(Refusal, match="not made for p2"):
        submit_label(workspace, workspace.studies.view("p2"), tmp_path / "downloaded.nii.gz", "final", {})


def test_a_stored_label_edited_elsewhere_keeps_its_numbering(submit, workspace, studies, tmp_path):
    submit(classes(1))
    (studies / "dataset.json").write_text(json.dumps({"labels": {"edema": 1, "necrosis": 2, "enhancing": 3}}))
    case = workspace.studies.view("p1").case
    edited = save(studies / "labels/final/p1.nii.gz", classes(2))
    assert np.array_equal(workspace.labels.read(case).volume.voxels, classes(2))
    with pytest.raises(Refusal, match=r"one thing in dataset\.json"):
        submit_label(workspace, View(case), edited, "final", {})


def test_a_second_file_beside_a_stored_label_is_not_ignored(submit, workspace, studies, case):
    submit(classes(1))
    save(studies / "labels/final/p1.nrrd", classes(2))
    with pytest.raises(Refusal, match="several labels"):
        workspace.labels.read(case)


@pytest.mark.parametrize(
    "spoil", [Path.touch, lambda path: path.symlink_to("gone"), lambda path: save(path, classes()[1:])]
)
def test_an_unusable_label_does_not_count_and_can_be_replaced(submit, workspace, studies, case, spoil):
    (studies / "labels/final").mkdir(parents=True)
    spoil(studies / "labels/final/p1.nii.gz")
    assert workspace.labels.finished({"p1": case}) == set()
    submit(classes())
    assert workspace.labels.finished({"p1": case}) == {"p1"}


def test_a_map_of_tissue_classes_is_no_tumor_label(workspace, studies, case):
    save(studies / "p1_t1_seg.nii.gz", classes().clip(1))
    with pytest.raises(Refusal, match="whole brain"):
        read_example(workspace, TUMOR, workspace.studies.view("p1").case)
