"""Runs that go on from a served version: which labels they learn, which test them, and when they are served."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from harness import dice
from support import save, save_tumor
from vessel_tumor.inference.segment import segment
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.training import Trainer
from vessel_tumor.options import TrainOptions
from vessel_tumor.reporting.model_history import version_rows
from vessel_tumor.store.labels.record import APPROVED
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training import run as retraining
from vessel_tumor.training.candidate import Validation
from vessel_tumor.training.examples import label_state
from vessel_tumor.training.plan import plan_training
from vessel_tumor.training.promotion import Verdict
from vessel_tumor.training.run import retrain

SLIPS = {
    "no edema": lambda label: label * (label != 2),
    "changed places": lambda label: np.array([0, 2, 1, 3], np.uint8)[label],
    "moved by": lambda label: np.roll(label, 5, axis=0),
    "another place": lambda label: np.roll(label * (label != 2), 20, axis=0),
    "is empty": np.zeros_like,
}


@pytest.fixture(scope="module")
def good_starter(tmp_path_factory):
    """A folder of starters with one that has learned the phantoms."""
    folder = tmp_path_factory.mktemp("good")
    for number in (101, 102, 103):
        save_tumor(folder / "studies", f"s{number}", number)
    workspace, options = Workspace(folder / "studies", starters=None), TrainOptions()
    plan = plan_training(workspace, TUMOR, options)
    recipe = plan.recipe.changed(optimisation={"patch": 48, "batch": 8})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "run", lambda self, *_: (self.step(step / 150) for step in range(150)))
        retrain(workspace, TUMOR, options, lambda _: None, hold_out=False, plan=replace(plan, recipe=recipe))
    starter = shutil.copytree(workspace.folder / "models/tumor/v1", folder / "starters/tumor")
    (starter / "card.json").chmod(0o644)
    (starter / "card.json").write_text((starter / "card.json").read_text().replace('"v1"', '"starter-test"'))
    return starter.parent


@pytest.fixture
def workspace(studies, good_starter):
    return Workspace(studies, starters=good_starter)


def save_relabelled(studies, number, change):
    label = save_tumor(studies, f"p{number}", number)
    save(studies / f"p{number}_seg.nii.gz", change(label.voxels), label.grid.affine)


def latest(workspace):
    return workspace.versions.get(TUMOR, "latest").card


def test_one_correct_label_is_learned_but_not_served(workspace, studies, train):
    save_tumor(studies, "p1", 1)
    run = train(2)
    assert (run.served, run.held_back) == (False, {})
    assert "Label 1 more patient" in run.message
    assert [(use.case, use.slab) for use in latest(workspace).trained_on] == [("p1", None)]


def test_slips_are_held_back_until_a_reviewer_approves_them(workspace, studies, train):
    save_tumor(studies, "p9", 9)
    (studies / "dataset.json").write_text(json.dumps({"labels": TUMOR.labels}))
    for number, change in enumerate(SLIPS.values()):
        save_relabelled(studies, number, change)
    held_back = train(1).held_back
    assert sorted(held_back) == ["p0", "p1", "p2", "p3", "p4"]
    for number, words in enumerate(SLIPS):
        assert words in held_back[f"p{number}"].reason
    assert [use.case for use in latest(workspace).trained_on] == ["p9"]

    before = label_state(workspace, TUMOR)
    workspace.labels.update_info(workspace.studies.view("p0").case, "final", {"segmentationMeta": {"status": APPROVED}})
    assert label_state(workspace, TUMOR) != before
    assert sorted(train(1).held_back) == ["p1", "p2", "p3", "p4"]
    assert not train(1, trust_labels=True).held_back


def test_each_patient_is_scored_by_the_fold_that_did_not_learn_from_them(workspace, studies, train, monkeypatch):
    for number in range(4):
        save_tumor(studies, f"p{number}", number)
    folds, folds_of = [], retraining.folds_of
    drawn, leave_out = [], PatchBank.leave_out
    monkeypatch.setattr(
        retraining, "folds_of", lambda data, plan: folds.extend([data, *folds_of(data, plan)]) or folds[1:]
    )
    monkeypatch.setattr(PatchBank, "leave_out", lambda bank, places: (drawn.append(places), leave_out(bank, places)))
    run = train(2)
    data, *folds = folds
    places = {case.use.case: list(case.places) for case in data.cases}
    left_out = [[place for case in fold.scored for place in places[case.use.case]] for fold in folds]
    assert [sorted(places) for places in drawn if places] == [sorted(places) for places in left_out]
    assert [len(places) for places in left_out] == [2, 2]
    assert (run.steps, run.served) == (4, False)
    assert sorted(latest(workspace).comparison.patients) == sorted(use.case for use in latest(workspace).trained_on)


def test_a_patient_is_no_evidence_once_any_visit_was_learned_even_one_that_this_run_does_not_read(
    workspace, studies, train
):
    save_tumor(studies, "sub-1_ses-1", 1)
    train(1)
    save_tumor(studies, "sub-2_ses-1", 2)
    workspace.versions.serve(TUMOR, "v1")
    (studies / "sub-1_ses-1_seg.nii.gz").unlink()
    train(1)
    workspace.versions.serve(TUMOR, "v2")
    for number, name in enumerate(("sub-1_ses-2", "sub-3_ses-1", "sub-4_ses-1"), 3):
        save_tumor(studies, name, number)
    train(1)
    assert sorted(use.case for use in latest(workspace).scored_on) == ["sub-3_ses-1", "sub-4_ses-1"]


def test_a_run_with_no_time_still_reads_new_patients_and_the_cases_to_compare_on(
    workspace, studies, train, monkeypatch
):
    for number in range(8):
        save_tumor(studies, f"old{number}", number)
    train(1, hold_out=False)
    workspace.versions.serve(TUMOR, "v1")
    for number, name in enumerate(("new1", "new2", "new3", "unlabelled1"), 8):
        save_tumor(studies, name, number, labelled="new" in name)
    compared, final_verdict = [], retraining.final_verdict

    def spy(evidence, model, unlabelled, *more, **named):
        compared.extend(case.use.case for case in unlabelled)
        return final_verdict(evidence, model, unlabelled, *more, **named)

    monkeypatch.setattr(retraining, "final_verdict", spy)
    monkeypatch.setattr(retraining, "READING_SHARE_GOING_ON", 0)
    assert "read only 6 of 11" in " ".join(train(1).notes)
    assert sorted(use.case for use in latest(workspace).scored_on) == ["new1", "new2", "new3"]
    assert compared == ["unlabelled1"]


def test_an_interrupted_second_fold_resumes_with_the_first(workspace, studies, train, train_until):
    for number in range(2):
        save_tumor(studies, f"p{number}", number)
    train_until(6, 4)
    run = train(1)
    assert run.steps == 7
    assert "Resumed an interrupted run at 62%." in run.notes


def test_the_leads_page_gives_the_verdicts_means_where_a_label_lacks_a_region(workspace, studies, train):
    (studies / "dataset.json").write_text(json.dumps({"labels": TUMOR.labels}))
    save_tumor(studies, "p0", 0)
    save_relabelled(studies, 1, lambda label: np.where(label == 3, 1, label).astype(np.uint8))
    save_relabelled(studies, 2, np.zeros_like)
    message = train(1, trust_labels=True).message
    *_, row = version_rows(workspace.versions, TUMOR, ["p0", "p1", "p2"])
    rival, own = row["comparison"]["mean"]
    assert f"Mean Dice {own:.3f} on 2 unseen patients, against {rival:.3f}" in message
    assert [one["case"] for one in row["comparison"]["patients"] if one["mean"] is None] == ["p2"]


def test_a_run_whose_folds_have_changed_does_not_resume(workspace, studies, train, train_until, monkeypatch):
    """A patient who is held out meanwhile moves the others to the fold that has learned them."""
    for number in range(2):
        save_tumor(studies, f"p{number}", number)
    train_until(4, 2)
    folds_of = retraining.folds_of
    monkeypatch.setattr(retraining, "folds_of", lambda *given: folds_of(*given)[::-1])
    assert "so it was not resumed" in " ".join(train(1).notes)


def test_a_team_that_draws_only_outlines_keeps_the_classes(workspace, studies, train):
    (studies / "dataset.json").write_text('{"labels": {"background": 0, "whole_tumor": 1}}')
    for number in range(2):
        save_relabelled(studies, number, lambda label: (label > 0).astype(np.uint8))
    truth = save_tumor(studies, "new", 7, labelled=False).voxels
    train(15)
    mask = segment(TUMOR, workspace.studies.view("new"), workspace.versions.get(TUMOR, "v1")).label.volume.voxels
    assert not latest(workspace).outline_only
    assert min(dice(mask == value, truth == value) for value in TUMOR.labels.values()) > 0.7


def test_a_run_that_adds_a_class_keeps_all_that_it_learned(workspace, studies, train, run, monkeypatch):
    save_tumor(studies, "p1", 1)
    shares, blend = [], retraining.blend
    monkeypatch.setattr(retraining, "blend", lambda *given: shares.append(given[-1]) or blend(*given))
    train(1)
    run("task", "add-label", studies, "tumor", "cavity")
    train(1, workspace.tasks.named("tumor"))
    assert shares == [0.5, 1.0]


def test_a_teams_own_convention_is_learned_and_can_wait_for_an_admin(workspace, studies, train, run):
    """This team counts necrosis as enhancing tumour."""
    for number in range(3):
        save_relabelled(studies, number, lambda label: np.where(label == 1, 3, label).astype(np.uint8))
    run("task", "promotion", studies, "tumor", "--approval", "on")
    waiting = train(40, workspace.tasks.named("tumor"), trust_labels=True)
    assert not waiting.served
    assert "waits for an admin" in waiting.message
    assert waiting.scores["enhancing_tumor"] > latest(workspace).comparison.scores["enhancing_tumor"] + 0.05


def test_a_better_candidate_that_marks_unlabelled_cases_very_differently_is_not_served(studies, train, monkeypatch):
    """This team leaves the edema out. Whether its core holds within the margin is chance, so the evidence is given."""
    monkeypatch.setattr(Validation, "verdict", lambda _: Verdict(True, "It is better."))
    (studies / "dataset.json").write_text(json.dumps({"labels": TUMOR.labels}))
    for number in range(3):
        save_relabelled(studies, number, SLIPS["no edema"])
    save_tumor(studies, "unlabelled", 7, labelled=False)
    run = train(40, trust_labels=True)
    assert not run.served
    assert "But on unlabelled cases it marks" in run.message


def test_a_fixed_validation_set_is_all_that_is_scored_and_never_trains(workspace, studies, train, run):
    for number, name in enumerate(("val1", "val2", "p1", "p2")):
        save_tumor(studies, name, number)
    run("task", "promotion", studies, "tumor", "--validation", "val*")
    assert train(1, workspace.tasks.named("tumor")).steps == 1
    card = latest(workspace)
    assert sorted(use.case for use in card.scored_on) == ["val1", "val2"]
    assert sorted(use.case for use in card.trained_on) == ["p1", "p2"]


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_of_a_validation_scan_never_trains(workspace, studies, train, run, seed):
    for number, name in ((0, "val1"), (0, "copy"), (1, "p1")):
        save_tumor(studies, name, number)
    run("task", "promotion", studies, "tumor", "--validation", "val*")
    done = train(1, workspace.tasks.named("tumor"), seed=seed)
    assert [use.case for use in latest(workspace).trained_on] == ["p1"]
    assert "Skipped copy: It is the same scan as val1." in done.notes
    assert "Label 1 more patient for the validation set" in done.message


def test_a_class_that_was_not_learned_is_named_and_one_that_was_removed_does_not_block_training(
    workspace, studies, train, run
):
    run("task", "add-label", studies, "tumor", "cavity")
    before, task = TUMOR, workspace.tasks.named("tumor")
    (studies / "dataset.json").write_text(json.dumps({"labels": dict(task.labels)}))
    for number in range(2):
        save_relabelled(
            studies, number, lambda label: np.where(np.roll(label, 8, 0) > label * 9, 4, label).astype(np.uint8)
        )
    assert "It has not learned cavity" in " ".join(train(1, task, trust_labels=True).notes)
    workspace.versions.serve(task, "v1")
    notes = segment(task, workspace.studies.view("p0"), workspace.versions.get(task)).notes
    assert any("failed to find cavity" in note for note in notes)
    assert workspace.versions.get(task).card.classes_lost_by(before) == {"cavity"}
    workspace.tasks.path_of("tumor").unlink()
    assert plan_training(workspace, workspace.tasks.named("tumor"), TrainOptions()).rival is None
