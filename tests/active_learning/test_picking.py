import threading
import time

import numpy as np
import pytest
import torch

from support import noise, save, save_tumor
from vessel_tumor.active_learning.next_case import Picker
from vessel_tumor.active_learning.ranking import coverage_gain
from vessel_tumor.active_learning.scoring import CaseScorer
from vessel_tumor.annotation.submit import submit_label
from vessel_tumor.errors import Refusal
from vessel_tumor.inference import segment
from vessel_tumor.inference.drafts import Drafter
from vessel_tumor.learning.model import Model
from vessel_tumor.options import PickOptions, ServerOptions
from vessel_tumor.server.monailabel.selection import UncertaintyScoring
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR


def pick(picker, strategy="first", **options):
    chosen = picker.pick(strategy, PickOptions(**options))
    assert chosen.reason
    return chosen.view and chosen.view.case.id


def assess(workspace):
    steps = CaseScorer(workspace, Picker(workspace), Drafter(workspace)).all_due()
    for step in steps:
        step()
    return len(steps)


@pytest.fixture
def picker(workspace, studies):
    for name in "abcd":
        save(studies / f"{name}.nii.gz", noise(ord(name)))
    return Picker(workspace)


@pytest.fixture
def served(studies):
    for number in (1, 2, 3):
        save_tumor(studies, f"p{number}", number, labelled=False)
    return Workspace(studies)


def test_a_case_stays_its_annotators_until_it_is_submitted_skipped_or_expired(workspace, picker, tmp_path, monkeypatch):
    assert [pick(picker, client_id=name) for name in ("one", "two", "one", " one ")] == ["a", "b", "a", "a"]
    assert pick(Picker(Workspace(workspace.root)), client_id="two") == "b"
    assert pick(picker, client_id="one", skip=True) == "c"
    file = save(tmp_path / "label.nii.gz", (noise() > 150).astype(np.uint8))
    submit_label(workspace, workspace.studies.view("c"), file, "final", {"client_id": "one"})
    assert [pick(picker, client_id=name) for name in ("one", "three", "four")] == ["d", "a", None]
    assert "reserved for two" in picker.pick("first", PickOptions(case="b", client_id="four")).reason
    assert workspace.reservations.current()["b"].annotator == "two"
    later = time.time() + 60 * ServerOptions().reserve_minutes + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert [pick(picker, client_id=name) for name in ("four", "five")] == ["a", "b"]


def test_slicers_default_id_gets_a_fresh_case_each_time_and_never_a_reserved_one(picker):
    assert pick(picker, client_id="one") == "a"
    assert [pick(picker, client_id=name) for name in ("user-xyz", "user-xyz", "")] == ["b", "c", "d"]
    assert picker.pick("random", PickOptions()).reason == "All 4 unlabelled cases are reserved."


def test_a_lineup_made_ahead_gives_no_case_that_has_been_labelled_since(workspace, picker, tmp_path, monkeypatch):
    monkeypatch.setattr("vessel_tumor.active_learning.next_case.MANY_CASES", 0)
    assert pick(picker) == "a"
    picker.rank_ahead()
    file = save(tmp_path / "label.nii.gz", (noise() > 150).astype(np.uint8))
    submit_label(workspace, workspace.studies.view("b"), file, "final", {})
    submit_label(workspace, workspace.studies.view("a"), file, "final", {"checked_slices": [3]})
    assert [pick(picker) for _ in range(4)] == ["c", "d", "a", None]


def test_a_partly_labelled_case_opens_on_the_sequence_that_it_was_begun_on(workspace, studies, tmp_path):
    label = save_tumor(studies, "p1", 1, labelled=False)
    file = save(tmp_path / "label.nii.gz", label.voxels, label.grid.affine)
    submit_label(workspace, workspace.studies.view("p1@flair"), file, "final", {"checked_slices": [3]})
    assert Picker(workspace).pick("auto", PickOptions()).view.id == "p1@flair"
    assert Picker(workspace).pick("auto", PickOptions(case="p1")).view.id == "p1@flair"


def test_a_partly_labelled_case_comes_again_after_the_others(workspace, picker, tmp_path):
    file = save(tmp_path / "label.nii.gz", (noise() > 150).astype(np.uint8))
    submit_label(workspace, workspace.studies.view("a"), file, "final", {"checked_slices": [3]})
    assert [pick(picker) for _ in range(4)] == ["b", "c", "d", "a"]


@pytest.mark.parametrize("strategy", ["diversity", "auto"])
def test_with_no_label_and_no_model_each_kind_of_scan_is_picked_before_an_oddity(workspace, studies, strategy):
    random = np.random.default_rng(0)
    kinds = {"common": (6, 0.0), "bright": (4, 0.08), "odd": (1, 0.005)}
    for kind, (count, share) in kinds.items():
        for number in range(count):
            voxels = random.normal(100, 10, (30, 30, 30)) + (random.random((30, 30, 30)) < share) * 300
            # The scanner's scale says nothing.
            save(studies / f"{kind}{number}.nii.gz", (voxels * random.uniform(1, 9)).astype(np.int16))
    assess(workspace)
    picker = Picker(workspace)
    assert [pick(picker, strategy)[:-1] for _ in range(2)] == ["common", "bright"]


def test_coverage_passes_over_what_a_label_already_stands_for():
    points = np.array([[0.0], [0.1], [0.2], [0.3], [0.4], [5.0], [5.1], [5.2]])
    assert coverage_gain(points, points[:0]).argmax() < 5
    assert coverage_gain(points, np.array([[0.2]])).argmax() == 6


def test_a_case_without_a_score_is_not_taken_for_certain(workspace, picker):
    for name, error in {"a": 0.01, "c": 0.6, "d": 0.02}.items():
        workspace.assessments.update(workspace.studies.view(name).case, version="v1", uncertainty=error)
    assert [pick(picker, "uncertainty") for _ in range(4)] == ["c", "b", "d", "a"]


def test_scores_and_drafts_are_made_once_a_version_and_survive_a_restart(served, studies, predictions):
    assert assess(served) and len(predictions) == 3
    later, version = Workspace(studies), served.versions.get(TUMOR)
    assert assess(later) == 0
    view = later.studies.view("p1")
    waiting = Drafter(later).draft(TUMOR, view, version, "cpu")
    assert len(predictions) == 3
    fresh = segment.segment(TUMOR, view, version, "cpu")
    assert waiting.summary() == fresh.summary() and waiting.label.volume.voxels.any()
    assert np.array_equal(waiting.label.volume.voxels, fresh.label.volume.voxels)
    assert Picker(later).scores()["p1"] == fresh.uncertainty

    for path in (later.folder / "drafts").rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert Drafter(later).draft(TUMOR, view, version, "cpu").summary() == fresh.summary()
    save_tumor(studies, "p1", 7)
    assert "p1" not in Picker(later).scores()
    assert Drafter(later).draft(TUMOR, later.studies.view("p1"), version, "cpu").summary() != fresh.summary()

    copy = later.versions.add(TUMOR, version.card, version.weights.read_bytes(), version.int8.read_bytes())
    later.versions.serve(TUMOR, copy.id)
    assert not Picker(later).scores()
    assert Drafter(later).draft(TUMOR, later.studies.view("p2"), copy, "cpu").model_version == "v1"
    assess(later)
    assert Picker(later).scores().keys() == {"p2", "p3"}


def test_a_large_folder_never_gives_the_draft_of_a_scan_that_was_replaced(served, studies, monkeypatch):
    monkeypatch.setattr("vessel_tumor.store.cases.studies.FEW_FILES", 0)
    monkeypatch.setattr("vessel_tumor.store.cases.studies.REST_FACTOR", 10**9)
    drafter, version = Drafter(served), served.versions.get(TUMOR)
    before = drafter.draft(TUMOR, served.studies.view("p1"), version, "cpu").summary()
    save_tumor(studies, "p1", 7, labelled=False)
    assert drafter.draft(TUMOR, served.studies.view("p1"), version, "cpu").summary() != before


def test_files_are_taken_in_unasked_only_once_they_have_stopped_coming(workspace, studies, monkeypatch):
    monkeypatch.setattr("vessel_tumor.store.cases.studies.REST_FACTOR", 0)
    assert not workspace.studies.at_hand.cases
    for name in ("left", "right"):
        save(studies / "batch" / f"{name}.nii.gz")
        workspace.studies.poll()
    workspace.studies.poll()
    assert list(workspace.studies.at_hand.cases) == ["left", "right"]


def test_a_case_that_crashes_the_model_does_not_hold_up_the_others(served, monkeypatch):
    real, faults = Model.segment, [MemoryError()]

    def failing_once(*given, **named):
        if faults:
            raise faults.pop()
        return real(*given, **named)

    monkeypatch.setattr(Model, "segment", failing_once)
    assess(served)
    assert len(Picker(served).scores()) == 2


def test_an_unreadable_case_is_tried_once(served, studies):
    (studies / "p2_flair.nii.gz").write_bytes((studies / "p2_flair.nii.gz").read_bytes()[:3000])
    scorer = CaseScorer(served, Picker(served), Drafter(served))
    for step in scorer.all_due():
        step()
    assert list(scorer.due()) == []
    picker = Picker(served)
    assert {pick(picker, "auto"), pick(picker, "auto")} == {"p1", "p3"}
    assert list(picker.pick("auto", PickOptions()).skipped) == ["p2"]


def test_background_work_stops_for_a_request_unless_that_wants_its_draft(served, predictions, monkeypatch):
    drafter, version, view = Drafter(served), served.versions.get(TUMOR), served.studies.view("p1")
    batches, begun, asked, give_way = [], threading.Event(), threading.Event(), drafter.give_way

    def counting(key):
        if len(batches) == 2:
            begun.set()
            asked.wait()
        give_way(key)
        batches.append(1)

    monkeypatch.setattr(drafter, "give_way", counting)
    background = threading.Thread(target=drafter.ahead, args=(view, version), daemon=True)
    background.start()
    assert begun.wait(60)
    with drafter.interactive():
        asked.set()
        drafter.draft(TUMOR, served.studies.view("p2"), version, "cpu")
        assert len(batches) == 2
        drafter.draft(TUMOR, view, version, "cpu")
    assert len(batches) > 2 and len(predictions) == 2


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("CUDA error: out of memory")])
def test_a_full_gpu_leaves_the_request_to_the_cpu(served, monkeypatch, error):
    view, version, on_cpu = served.studies.view("p1"), served.versions.get(TUMOR), segment.model_of
    expected = segment.segment(TUMOR, view, version, "cpu").summary()

    def model_of(version, device, task):
        if device == "cuda":
            raise error
        return on_cpu(version, device, task)

    monkeypatch.setattr(segment, "chosen_device", str)
    monkeypatch.setattr(segment, "model_of", model_of)
    assert segment.segment(TUMOR, view, version, "cuda").summary() == expected
    error = Refusal("another fault")
    with pytest.raises(Refusal):
        segment.segment(TUMOR, view, version, "cuda")


def test_scoring_on_request_ends_in_error_if_a_case_fails_and_scores_the_others(served, monkeypatch):
    real = Drafter.ahead
    monkeypatch.setattr(
        Drafter, "ahead", lambda self, view, *rest: 1 / 0 if view.case.id == "p2" else real(self, view, *rest)
    )
    picker = Picker(served)
    record = UncertaintyScoring(picker, CaseScorer(served, picker, Drafter(served)))({}, None)
    assert (record["status"], set(picker.scores())) == ("ERROR", {"p1", "p3"})
    assert "p2: ZeroDivisionError" in record["error"]
