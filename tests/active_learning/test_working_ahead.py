"""What is done before a pick, so that neither it nor its draft has to wait."""

import pytest

from support import noise, save, save_tumor
from vessel_tumor.active_learning import next_case
from vessel_tumor.active_learning.next_case import Picker
from vessel_tumor.active_learning.scoring import NEXT_IN_LINE, CaseScorer
from vessel_tumor.active_learning.strategies import STRATEGIES
from vessel_tumor.inference.drafts import Drafter
from vessel_tumor.learning.model import Model
from vessel_tumor.options import PickOptions
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR


def unexpected(*_, **__):
    pytest.fail("This should have been done ahead.")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_first_pick_among_many_cases_neither_ranks_nor_reads(studies, monkeypatch, strategy):
    monkeypatch.setattr(next_case, "MANY_CASES", 10)
    for number in range(40):
        save(studies / f"p{number}.nii.gz", noise(number))
    workspace = Workspace(studies)
    picker = Picker(workspace)
    scorer = CaseScorer(workspace, picker, Drafter(workspace))
    scorer.look_for_cases()
    scorer.read_ahead()
    for _ in STRATEGIES:
        scorer.look_for_cases()
    monkeypatch.setattr(next_case, "CaseRanking", unexpected)
    monkeypatch.setattr(Case, "read", unexpected)
    assert len({picker.pick(strategy, PickOptions()).view.id for _ in range(next_case.READ_AHEAD)}) == 4


def test_a_case_that_cannot_be_read_ahead_is_still_passed_over(studies, monkeypatch):
    monkeypatch.setattr(next_case, "MANY_CASES", 1)
    for name in "abc":
        save(studies / f"{name}.nii.gz", noise(ord(name)))
    (studies / "a.nii.gz").write_bytes((studies / "a.nii.gz").read_bytes()[:1000])
    workspace = Workspace(studies)
    picker = Picker(workspace)
    scorer = CaseScorer(workspace, picker, Drafter(workspace))
    scorer.look_for_cases()
    scorer.read_ahead()
    pick = picker.pick("first", PickOptions())
    assert (pick.view.id, list(pick.skipped)) == ("b", ["a"])


def test_during_training_the_cases_that_were_drafted_are_those_handed_out(studies, monkeypatch):
    for number in range(8):
        save_tumor(studies, f"p{number}", number, labelled=False)
    workspace = Workspace(studies)
    picker, drafter = Picker(workspace), Drafter(workspace)
    scorer = CaseScorer(workspace, picker, drafter)
    picker.pick("auto", PickOptions(client_id="early"))
    scorer.look_for_cases()
    assert [step() for step in scorer.to_draft()] == [None] * (NEXT_IN_LINE + 1)
    scorer.look_for_cases()
    assert not list(scorer.to_draft())
    monkeypatch.setattr(Model, "segment", unexpected)
    monkeypatch.setattr(Case, "read", unexpected)
    for number in range(NEXT_IN_LINE + 1):
        view = picker.pick("auto", PickOptions(client_id=f"annotator{number}")).view
        assert Drafter(workspace).draft(TUMOR, view, workspace.versions.get(TUMOR), "cpu").label.volume.voxels.any()
