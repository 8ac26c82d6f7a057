"""`vessel-tumor task`: what it refuses, what it warns of, and what it leaves as it was."""

import numpy as np
import pytest

from data_support import submit
from support import save_patient, save_tumor, save_vessels
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.classes import meaning_of
from vessel_tumor.store import task_files
from vessel_tumor.tasks import TUMOR, VESSEL, parse_task
from vessel_tumor.tasks.editing import new_task, with_class, with_setting


@pytest.fixture
def define(run, studies):
    def command(name, sequences, labels, cases, status=0):
        words = "--sequences", sequences, "--labels", labels, "--cases", cases
        return run("task", "new", studies, name, *words, status=status)

    return command


def test_a_class_named_like_a_synonym_is_stored_as_itself(workspace, studies, run):
    label = save_tumor(studies, "p1", 1, labelled=False)
    assert "another name for necrotic_core" in run("task", "add-label", studies, "tumor", "non_enhancing_tumor")
    voxels = np.array([0, 4, 2, 3], np.uint8)[label.voxels]
    names = [{"name": name} for name in workspace.tasks.named("tumor").labels]
    submit(workspace, "p1", label, voxels=voxels, label_info=names)
    assert np.array_equal(workspace.labels.read(workspace.studies.view("p1").case).volume.voxels, voxels)


def test_an_added_class_takes_its_names_from_older_ones():
    assert meaning_of(with_class(VESSEL, "artery"), "Arteries") == "artery"
    assert "lesion" not in with_class(TUMOR, "lesion").outline_names


def test_a_new_task_takes_no_case_that_another_claims(workspace, studies, define):
    save_patient(studies, "p1_")
    define("first", "flair", "a", "p*")
    assert "p1 is claimed by the task first" in define("second", "t2", "a", "p1", status=1)
    assert "second" not in workspace.tasks.all()


def test_a_new_task_spoils_no_label_that_came_with_the_scans(workspace, studies, define):
    save_tumor(studies, "p1", 1)
    save_vessels(studies, "a1_tof", 1)
    assert "p1 came with a tumor label" in define("plaque", "flair", "plaque", "*", status=1)
    assert workspace.studies.refresh().cases["p1"].task is TUMOR
    assert "read as 1 artery, 2 vein" in define("av", "tof", "artery,vein", "*")


def test_a_sequence_must_have_its_usual_name(workspace):
    text = new_task("rim", ["t1c"], ["rim"], ["p*"]).text.replace("t1c", "t1ce")
    workspace.tasks.folder.mkdir()
    workspace.tasks.path_of("rim").write_text(text)
    with pytest.raises(Refusal, match="t1ce is called t1c"):
        workspace.tasks.all()


def test_one_task_too_many_is_not_written(workspace, define, monkeypatch):
    monkeypatch.setattr(task_files, "MOST_TASKS", 1)
    define("first", "flair", "a", "a*")
    assert "at most 1" in define("second", "flair", "a", "b*", status=1)
    assert "second" not in workspace.tasks.all()


@pytest.mark.parametrize(
    "old", ["", "validation = [\n  'p[12]',\n  'q',\n]\n", "  validation\t= ['x']\n", '"validation" = ["x"]\r\n']
)
def test_a_setting_is_replaced_however_it_was_typed(old):
    comment, rest = VESSEL.text.split("\n", 1)
    task = with_setting(parse_task("vessel", f"{comment}\n{old}{rest}"), "validation", ["v*"])
    assert task.text == f'{comment}\nvalidation = ["v*"]\n{rest}'


def test_a_validation_set_too_small_to_judge_by_is_pointed_out(studies, run):
    save_tumor(studies, "val1", 1)
    save_tumor(studies, "val2", 2, labelled=False)
    save_vessels(studies, "val3_tof", 3)
    said = run("task", "promotion", studies, "tumor", "--validation", "val*")
    assert "has 2 cases, with labels of 1 patients" in said and "No version can replace" in said
