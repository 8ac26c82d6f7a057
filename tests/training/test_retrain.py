import json
import os
import shutil
import sqlite3
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from support import classes, noise, save, save_patient, save_tumor, save_vessels
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.errors import Busy, Conflict, NotFound, Refusal, SystemFault
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.inference.segment import segment
from vessel_tumor.learning.training import Trainer
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, VESSEL
from vessel_tumor.training import plan
from vessel_tumor.training.promotion import Verdict
from vessel_tumor.training.run import retrain
from vessel_tumor.training.serving import promote


def test_no_label_is_refused_and_no_model_predicts_at_random(workspace, studies, train):
    save_tumor(studies, "p1", 1, labelled=False)
    save_vessels(studies, "angio1", 1)
    with pytest.raises(Conflict, match="no labelled tumor case"):
        train(1)
    with pytest.raises(Conflict, match="No tumor model is served"):
        workspace.versions.get(TUMOR, "latest")


def test_only_a_better_version_is_served_and_an_admin_can_go_back(workspace, studies, train):
    save_tumor(studies, "p1", 1)
    save_vessels(studies, "angio1", 1)
    versions = workspace.versions
    untrained = train(1)
    assert (untrained.version, untrained.served, versions.served(TUMOR)) == ("v1", False, None)

    first = train(100)
    card = versions.served(TUMOR).card
    assert first.served
    assert set(card.scores) == {*TUMOR.regions, *TUMOR.labels}
    assert [use.case for use in card.trained_on] == ["p1"]
    low, high, scans = card.appearance["grain near flair"]
    assert (0.5 < low == high < 1, scans) == (True, 1)
    stored = versions.served(TUMOR).weights.read_bytes()

    for number in (2, 3, 4):
        save_tumor(studies, f"p{number}", number)
    assert "needed all its patients" in train(1, start_from="scratch").message
    for number in (5, 6):
        save_tumor(studies, f"p{number}", number)
    worse = train(8, start_from="scratch")
    assert not worse.served
    assert "on 2 unseen patients" in worse.message
    latest = versions.get(TUMOR, "latest").card
    assert latest.comparison.rival == "v2"
    assert {*latest.comparison.patients} == {"p2", "p3", "p4", "p5", "p6"} - {use.case for use in latest.trained_on}
    assert (versions.get(TUMOR).id, latest.id) == ("v2", "v4")

    versions.serve(TUMOR, "v1")
    assert train(100, start_from="scratch").served
    assert [versions.roll_back(TUMOR).id for _ in range(2)] == ["v1", "v2"]
    assert versions.served(TUMOR).weights.read_bytes() == stored
    with pytest.raises(Conflict, match="No earlier"):
        versions.roll_back(TUMOR)
    with pytest.raises(NotFound, match="v5"):
        versions.get(TUMOR, "../vessel/v1")


def test_a_label_too_thin_to_spare_a_slab_gives_a_first_model(workspace, studies, train):
    sequences, label = tumor_phantom(1, (40, 44, 40))
    for name, volume in (sequences | {"seg": label}).items():
        save(studies / f"p1_{name}.nii.gz", volume.voxels[..., ::4], volume.grid.affine @ np.diag([1, 1, 4, 1]))
    assert "too little learned" in train(1).message
    run = train(100)
    assert (run.served, run.scores) == (True, {})
    assert "nothing could be held out" in run.message


def test_a_run_does_not_undo_an_admins_choice(workspace, studies, train):
    save_tumor(studies, "p1", 1)
    train(1)
    run = train(100, report=lambda run: run.steps and workspace.versions.serve(TUMOR, "v1"))
    assert "changed meanwhile" in run.message
    assert workspace.versions.served_id(TUMOR) == "v1"


def test_nothing_scored_on_is_ever_trained_on_as_labels_arrive(workspace, studies, train):
    for number in range(1, 16):
        save_tumor(studies, f"p{number}", number)
        # A second name must not bring a held-out scan into training.
        save_tumor(studies, f"copy{number}", number)
        if number in (1, 3, 6, 15):
            train(1, seed=number)
    cards = [version.card for version in workspace.versions.all(TUMOR)]
    for scored in (use for card in cards for use in card.scored_on):
        for trained in (use for card in cards for use in card.trained_on if use.scan == scored.scan):
            assert scored.slab
            assert trained.slab == scored.slab
    assert [bool(use.slab) for use in cards[0].scored_on] == [True]
    assert [use.slab for use in cards[-1].scored_on] == [None, None]
    assert len(cards[-1].trained_on) == 13


@pytest.mark.parametrize("start_from", ["served", "scratch"])
def test_a_served_version_that_saw_everything_is_not_displaced(workspace, studies, train, start_from):
    save_tumor(studies, "p1", 1)
    train(1, hold_out=False)
    workspace.versions.serve(TUMOR, "v1")
    run = train(2, start_from=start_from)
    assert not run.served
    assert "Label 2 more patients" in run.message
    assert not run.scores


def test_a_bad_case_is_named_and_the_rest_train(workspace, studies, train):
    save_tumor(studies, "good1", 1)
    save_tumor(studies, "cut1", 2)
    (studies / "cut1_t2.nii.gz").write_bytes((studies / "cut1_t2.nii.gz").read_bytes()[:5000])
    save_patient(studies, "part1_", ["t1"])
    save(studies / "part1_seg.nii.gz", classes())
    notes = " ".join(train(1).notes)
    assert "cut1_t2.nii.gz" in notes
    assert "part1" in notes
    assert [use.case for use in workspace.versions.get(TUMOR, "latest").card.trained_on] == ["good1"]


def test_a_version_refuses_voxel_sizes_it_was_not_trained_for(workspace, studies, train):
    for number in (1, 2):
        label = save_vessels(studies, f"angio{number}", number)
    for name, voxels in (("stack", 100 + 100 * label.voxels), ("stack_seg", label.voxels)):
        save(studies / f"{name}.nii.gz", voxels, np.diag([0.001, 0.001, 0.005, 1]))
    assert "Skipped stack" in " ".join(train(1, VESSEL).notes)
    with pytest.raises(Refusal, match=r"0\.001x0\.001x0\.005 mm"):
        segment(VESSEL, workspace.studies.view("stack"), workspace.versions.get(VESSEL, "latest"))


def test_one_microscopy_label_does_not_displace_the_angiogram_model(workspace, studies, train, monkeypatch):
    label = save_vessels(studies, "angio1", 1)
    train(1, VESSEL)
    workspace.versions.serve(VESSEL, "v1")
    for name, voxels in (("stack", 100 + 100 * label.voxels), ("stack_seg", label.voxels)):
        save(studies / f"{name}.nii.gz", voxels, np.diag([0.001, 0.001, 0.005, 1]))
    (studies / "angio1_seg.nii.gz").unlink()
    monkeypatch.setattr("vessel_tumor.training.run.first_verdict", lambda *_: Verdict(True, "It has learned."))
    assert "would refuse the voxel size of angio1" in train(1, VESSEL).message
    assert workspace.versions.served_id(VESSEL) == "v1"


def test_a_label_that_the_served_version_refuses_cannot_take_its_other_cases_over(
    workspace, studies, train, monkeypatch
):
    label = save_vessels(studies, "angio1", 1)
    train(1, VESSEL)
    workspace.versions.serve(VESSEL, "v1")
    for name, voxels in (("thick_tof", 100 + 100 * label.voxels), ("thick_seg", label.voxels)):
        save(studies / f"{name}.nii.gz", voxels, np.diag([*label.grid.spacing[:2], 2.3, 1]))
    (studies / "angio1_seg.nii.gz").unlink()
    monkeypatch.setattr("vessel_tumor.training.run.first_verdict", lambda *_: Verdict(True, "It has learned."))
    assert "could not be compared with the served version, and would take over angio1" in train(1, VESSEL).message
    assert workspace.versions.served_id(VESSEL) == "v1"


def test_running_out_of_memory_is_reported(workspace, studies, train, monkeypatch):
    save_tumor(studies, "p1", 1)
    monkeypatch.setattr(Trainer, "step", lambda *_: np.zeros(1 << 50))
    with pytest.raises(MemoryError):
        train(1)
    run = workspace.runs.latest()["tumor"]
    assert run.status == "ERROR"
    assert "out of memory" in run.message
    assert workspace.versions.all(TUMOR) == []


def test_one_trainer_at_a_time(workspace, studies, train):
    save_tumor(studies, "p1", 1)
    with Workspace(studies).runs.exclusive(), pytest.raises(Busy):
        train(1)


def test_a_slab_never_takes_most_of_a_label(workspace):
    voxels = np.zeros((8, 8, 30), np.uint8)
    voxels[2:5, 2:5, 10:13] = 1
    holdout = workspace.holdouts.settle(
        TUMOR, "thin", Volume(voxels, Grid(voxels.shape, np.eye(4))), already_learned=False
    )
    assert holdout.role == "train"


def test_a_workspace_from_a_newer_release_is_left_alone(workspace, studies):
    sqlite3.connect(workspace.folder / "index.sqlite").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(Refusal, match="newer"):
        Workspace(studies)


PEAK_MEMORY = """
import json, sys
from pathlib import Path
from vessel_tumor.learning.training import Trainer
from vessel_tumor.tasks import TUMOR
from vessel_tumor.options import TrainOptions
from vessel_tumor.training.run import retrain
from vessel_tumor.store.workspace import Workspace
Trainer.run = lambda self, *_: (self.step(0.5) for _ in range(15))
small = TUMOR.recipes["default"].changed(network={"widths": (8, 8), "planes": (0,)}, int8=False)
TUMOR.recipes.update(default=small, few_labels=small)
workspace = Workspace(Path(sys.argv[1]), starters=None)
retrain(workspace, TUMOR, TrainOptions(), lambda run: None)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([int(peak.split()[1]) / 1024, len(workspace.versions.get(TUMOR, "latest").card.trained_on)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_number_of_cases(tmp_path):
    blob, affine = np.zeros((110, 110, 110), np.uint8), np.diag([1.5, 1.5, 1.5, 1])
    blob[30:70, 30:70, 30:70] = 1
    head = (noise(shape=blob.shape) * (np.linalg.norm(np.indices(blob.shape) - 55, axis=0) < 44)).astype(np.uint8)

    def peak_megabytes(count):
        studies = tmp_path / str(count)
        for number in range(count):
            save(studies / f"p{number}_flair.nii", head + blob * np.uint8(number + 1), affine)
            save(studies / f"p{number}_seg.nii", 2 * blob, affine)
        output = subprocess.run([sys.executable, "-c", PEAK_MEMORY, studies], check=True, capture_output=True).stdout
        return json.loads(output)

    (few, _), (many, trained_on) = peak_megabytes(5), peak_megabytes(50)
    assert trained_on == 41
    # Holding the prepared cases would take some 700 MB more.
    assert many - few < 150


@pytest.mark.parametrize("change", [None, "label", "seed", "damage"])
def test_only_the_same_request_resumes_an_interrupted_run(workspace, studies, train, train_until, change):
    label = save_vessels(studies, "angio1", 1, shape=(32, 32, 32))
    train_until(3, 4, VESSEL)
    (checkpoint,) = (workspace.folder / "checkpoints").iterdir()
    if change == "label":
        save(studies / "angio1_seg.nii.gz", np.roll(label.voxels, 1, axis=0), label.grid.affine)
    elif change == "damage":
        checkpoint.write_bytes(checkpoint.read_bytes()[:9000])
    run = train(1, VESSEL, seed=int(change == "seed"))
    assert (run.steps, "at 50%" in " ".join(run.notes)) == ((1, False) if change else (4, True))
    assert not checkpoint.exists()


def test_a_gpus_recipe_grows_with_the_budget_and_can_be_fine_tuned_anywhere(workspace, studies, monkeypatch):
    def planned(device, **options):
        monkeypatch.setattr(plan, "device_named", lambda _: torch.device(device))
        return plan.plan_training(workspace, TUMOR, TrainOptions(**options))

    save_tumor(studies, "p1", 1)
    small, short, long = planned("cpu", minutes=60), planned("cuda", minutes=5), planned("cuda", minutes=60)
    assert short.recipe.optimisation.batch > small.recipe.optimisation.batch
    assert long.recipe.network.widths > short.recipe.network.widths == small.recipe.network.widths
    monkeypatch.undo()
    monkeypatch.setattr(Trainer, "run", lambda self, *_: [self.step(0.5)])
    retrain(
        workspace,
        TUMOR,
        TrainOptions(),
        lambda run: None,
        plan=replace(small, recipe=long.recipe.changed(optimisation={"batch": 2})),
    )
    workspace.versions.serve(TUMOR, "v1")
    later = planned("cpu")
    assert (later.parent.id, later.recipe.network) == ("v1", long.recipe.network)


def test_a_version_outlives_its_8_bit_copy_and_is_not_mistaken_for_a_namesake(workspace, studies, train):
    save_tumor(studies, "p1", 1)
    train(60, hold_out=False)

    def tumour_ml():
        version = Workspace(studies).versions.get(TUMOR, "v1")
        return segment(TUMOR, workspace.studies.view("p1"), version).summary()["volumes_ml"]["whole_tumor"]

    before, folder = tumour_ml(), workspace.folder / "models/tumor/v1"
    (folder / "int8.onnx").unlink(missing_ok=True)
    os.utime(folder / "weights.safetensors")
    assert tumour_ml() == pytest.approx(before, rel=0.03)
    shutil.rmtree(folder)
    train(1, on=Workspace(studies, starters=None), start_from="scratch")
    assert tumour_ml() != pytest.approx(before, rel=0.3)


def test_a_version_keeps_its_starters_terms_and_notices_damage_that_would_load(studies, train):
    save_tumor(studies, "p1", 1)
    workspace = Workspace(studies)
    train(1, on=workspace)
    version = workspace.versions.get(TUMOR, "v1")
    assert "non-commercial" in version.card.terms
    version.weights.chmod(0o644)
    version.weights.write_bytes(version.weights.read_bytes()[:-5000] + bytes(5000))
    with pytest.raises(SystemFault, match="v1 are missing or damaged"):
        promote(workspace.versions, TUMOR, "v1", workspace.versions.served_id(TUMOR))
