"""Task files: their rules, the cases that they claim, and what editing one leaves alone."""

import json
import shutil

import numpy as np
import pytest
from fastapi.testclient import TestClient

from data_support import submit
from dicom_support import by_class, save_dicom_tumor, save_seg
from dicom_writer import write_series
from harness import dice
from support import AFFINE, classes, noise, save, save_patient, save_tumor
from vessel_tumor.annotation.submit import export_label, submit_label
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.inference.segment import segment
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, parse_task
from vessel_tumor.tasks.editing import new_task, with_class
from vessel_tumor.training.examples import read_example

PLAIN = new_task("plaque", ["flair"], ["small", "large", "old"], ["ms*"]).text


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("value = 2", "value = 5", "must be 1 to 3, each once"),
        ("[labels.old]", "[labels.background]", "another meaning in the viewers"),
        ("[labels.old]", '[labels."Old one"]', "lower-case letters"),
        ('"nnret"', '"unet"', "method: Input should be 'nnret' or 'uur_cgan'"),
        ("strip = true", "stripp = true", "stripp: there is no such key. Write strip"),
        ("strip = true", "", "strip: it is missing"),
        ("value = 3", "value = 3\napproval = true", "belongs above the first"),
        ('["ms*"]', '"ms*"', "cases: it must be a list"),
        ("value = 3", 'value = 3\ncode = [1, "SCT"]', "labels.old.code: it must be a value, a scheme"),
        ("[labels.old]", "[labels.large_]", "would mean both large and large_"),
        ("synonyms = []", 'synonyms = ["big"]', "'big' would mean both small and large"),
        ("synonyms = []", "other_values = [9]", "9 would mean both small and large"),
        ("strip = true", 'strip = true\noutline_names = ["ms"]', "outline_names takes a region"),
        ('["flair"]', '["flair", "tof"]', "cannot be listed with other sequences"),
        ('["flair"]', '["flair"]\nneeds_one_of = ["t2"]', "needs_one_of names 't2'"),
        ('"#eb3c32"', '"red"', "labels.small.colour"),
        ("[labels.small]", '[regions.all]\nlabels = ["small", "huge"]\n[labels.small]', "'huge', which is no class"),
        (
            "[labels.small]",
            '[regions.a]\nlabels = ["small", "old"]\n[regions.b]\nlabels = ["old", "large"]\n[labels.small]',
            "must be apart, or one must lie inside",
        ),
        ("value = 1", "value = ", r"not valid TOML.*line \d+"),
    ],
)
def test_a_broken_rule_is_stated(old, new, rule):
    with pytest.raises(Refusal, match=rf"plaque\.toml cannot be used: .*{rule}"):
        parse_task("plaque", PLAIN.replace(old, new))


def test_nested_regions_and_exclusive_classes_together():
    task = parse_task("plaque", PLAIN + '[regions.active]\nlabels = ["small", "large"]\n')
    assert task.regions == {"active": ("small", "large"), "large": ("large",), "old": ("old",)}
    assert (task.parents, task.roots, task.outline) == ([None, 0, None], [0, 2], {"active": 4})


def tasks_of(workspace):
    return {case.id: case.task.name for case in workspace.studies.refresh().cases.values()}


def test_a_task_claims_its_cases_and_a_labelled_case_keeps_its_task(workspace, studies, run, tmp_path):
    for name in ("ms1", "ms2", "ms3", "p1"):
        save_patient(studies, f"{name}_", ("flair", "t2"))
    save(studies / "ms4.nii.gz")
    submit_label(workspace, workspace.studies.view("ms3"), save(tmp_path / "l.nii", classes()), "final", {})
    said = run("task", "new", studies, "plaque", "--sequences", "FLAIR", "--labels", "plaque", "--cases", "ms*")
    assert "It has 3 cases" in said and "such as ms3" in said
    assert tasks_of(workspace) == {"ms1": "plaque", "ms2": "plaque", "ms3": "tumor", "ms4": "plaque", "p1": "tumor"}
    assert [list(workspace.studies.view(name).case.sequences) for name in ("ms1", "ms4")] == [["flair"]] * 2
    submit_label(workspace, workspace.studies.view("ms1"), save(tmp_path / "l.nii", classes().clip(0, 1)), "final", {})

    file = workspace.tasks.path_of("plaque")
    file.write_text(file.read_text().replace("ms*", "nobody"), encoding="utf-8-sig")
    assert [name for name, task in tasks_of(workspace).items() if task == "plaque"] == ["ms1"]
    file.unlink()
    with pytest.raises(Refusal, match=r"Put plaque\.toml back"):
        workspace.studies.view("ms1")


def test_a_tasks_own_sequences_are_found_in_names_and_descriptions(workspace, studies, tmp_path):
    text = new_task("stroke", ["adc", "flair"], ["infarct"], ["*"]).text
    workspace.tasks.write(parse_task("stroke", text + '[spellings]\nadc = ["diffusion map"]\n'))
    save_patient(studies, "p1_", ("ADC", "flair"))
    save_patient(studies, "p2_", ("Diffusion-Map", "flair"))
    for number, description in enumerate(("ep2d_diff_ADC", "t2_flair_tra"), 1):
        write_series(studies / f"{number}", noise(number), AFFINE, description, study_uid="1.2.3", SeriesNumber=number)
    cases = workspace.studies.refresh().cases
    assert {name: tuple(case.sequences) for name, case in cases.items()} == dict.fromkeys(
        ("p1", "p2", "1.2.3"), ("adc", "flair")
    )
    assert np.array_equal(cases["p2"].read()["adc"].voxels, noise(0))


def test_reordering_a_tasks_file_changes_no_version(workspace, studies, train):
    truth = save_tumor(studies, "p1", 1)
    train(40)
    version = workspace.versions.get(TUMOR, "v1")
    before = segment(TUMOR, workspace.studies.view("p1"), version).label.volume.voxels
    assert dice(before > 0, truth.voxels > 0) > 0.5 and len(np.unique(before)) > 2

    text = TUMOR.text.replace('["t1c", "flair", "t2", "t1"]', '["t1c", "t1", "t2", "flair"]')
    text = text.replace("value = 1", "value = two").replace("value = 2", "value = 1").replace("two", "2")
    workspace.tasks.write(edited := parse_task("tumor", text))
    after = segment(edited, workspace.studies.view("p1"), version).label.volume.voxels
    assert np.array_equal(after, np.array([0, 2, 1, 3])[before])

    workspace.tasks.write(edited := parse_task("tumor", TUMOR.text.replace("edema", "swelling")))
    with pytest.raises(Conflict, match="paints edema"):
        segment(edited, workspace.studies.view("p1"), version)


def with_cavity(label):
    voxels = label.voxels.copy()
    voxels[voxels == 1] = 4
    voxels[tuple(np.argwhere(voxels == 3)[:5].T)] = 1
    return voxels


def test_an_older_label_says_nothing_of_an_added_class(workspace, studies, run, tmp_path):
    labels = {name: save_tumor(studies, name, seed, labelled=name == "beside") for seed, name in enumerate(NAMES)}
    submit(workspace, "stored", labels["stored"])
    submit(workspace, "outline", labels["outline"], voxels=labels["outline"].voxels.clip(0, 1), **named("whole_tumor"))
    run("task", "add-label", studies, "tumor", "resection_cavity")
    task = workspace.tasks.named("tumor")
    assert task.names == {**TUMOR.labels, "resection_cavity": 4, "whole_tumor": 5}
    submit(workspace, "empty", labels["empty"], **named(*task.labels))
    submit(workspace, "new", labels["new"], voxels=with_cavity(labels["new"]))

    examples = {name: read_example(workspace, task, workspace.studies.view(name).case) for name in NAMES}
    assert [name for name, one in examples.items() if one.regions(task)[-1] is not None] == ["empty", "new"]
    assert np.array_equal(examples["stored"].label.voxels, labels["stored"].voxels)
    assert np.array_equal(examples["outline"].label.voxels, 5 * (labels["outline"].voxels > 0))
    assert np.array_equal(examples["new"].label.voxels, with_cavity(labels["new"]))

    run("export", studies, "--model", "tumor", "--output", tmp_path / "set")
    assert "older than the class" in json.loads((tmp_path / "set/export.json").read_text())["left_out"]["stored"]
    again = Workspace(tmp_path / "set")
    again.tasks.write(task)
    assert np.array_equal(again.labels.read(again.studies.view("new").case).volume.voxels, with_cavity(labels["new"]))


NAMES = ("beside", "stored", "outline", "empty", "new")


def named(*names):
    return {"label_info": [{"name": name} for name in names]}


def test_a_folder_of_brats_2024_is_read_once_the_task_has_the_cavity(workspace, studies):
    workspace.tasks.write(with_class(TUMOR, "resection_cavity"))
    expected = {}
    for seed, name in enumerate(("full", "quiet")):
        label = save_tumor(studies, name, seed, labelled=False)
        expected[name] = with_cavity(label) if name == "full" else np.array([0, 4, 2, 2], np.uint8)[label.voxels]
        save(studies / f"{name}_seg.nii.gz", expected[name], label.grid.affine)
    for name, voxels in expected.items():
        assert np.array_equal(workspace.labels.read(workspace.studies.view(name).case).volume.voxels, voxels)


def test_sixteen_classes_survive_dicom(workspace, studies, tmp_path):
    names = [f"parcel_with_a_long_name_{number}" for number in range(16)]
    workspace.tasks.write(new_task("atlas", ["t1"], names, ["*"]))
    study, _, label = save_dicom_tumor(studies, 1, ("t1",))
    voxels = np.random.default_rng(0).integers(0, 17, label.voxels.shape).astype(np.uint8)
    submit(workspace, study, label, voxels=voxels, **named(*names))
    view = workspace.studies.view(study)
    stored = workspace.labels.read(view.case).volume.voxels
    export_label(workspace, view, "final", tmp_path / "label.dcm")
    workspace.labels.remove(view.case, "final")
    submit_label(workspace, view, tmp_path / "label.dcm", "final", {})
    assert len(np.unique(stored)) == 17
    assert np.array_equal(workspace.labels.read(view.case).volume.voxels, stored)


def test_another_tools_seg_with_a_cavity(workspace, studies):
    workspace.tasks.write(with_class(TUMOR, "resection_cavity"))
    study, _, label = save_dicom_tumor(studies / "p", 1, ("flair",))
    voxels = with_cavity(label)
    save_seg(studies / "seg.dcm", next((studies / "p").iterdir()), by_class(voxels) | {"RC": voxels == 4})
    found = workspace.labels.read(workspace.studies.view(study).case)
    assert np.array_equal(np.bincount(found.volume.voxels.ravel()), np.bincount(voxels.ravel()))


def test_a_task_moves_with_its_backup_and_its_model(workspace, studies, train, run, tmp_path):
    workspace.tasks.write(task := new_task("core", ["t1c"], ["rim", "centre"], ["p*"]))
    label = save_tumor(studies, "p1", 1, labelled=False)
    submit(workspace, "p1", label, voxels=np.array([0, 2, 0, 1], np.uint8)[label.voxels])
    train(3, task)
    run("backup", studies, "--output", tmp_path / "backup.zip", "--scans")
    run("restore", tmp_path / "restored", tmp_path / "backup.zip")
    assert "core" in run("task", "list", tmp_path / "restored")
    assert tasks_of(Workspace(tmp_path / "restored")) == {"p1": "core"}

    run("models", studies, "--model", "core", "--version", "v1", "--export", tmp_path / "core.zip")
    shutil.copytree(studies, tmp_path / "other", ignore=shutil.ignore_patterns(".vessel_tumor", "labels"))
    assert "now defined here" in run("models", tmp_path / "other", "--import", tmp_path / "core.zip")
    for place in (studies, tmp_path / "other"):
        output = tmp_path / f"{place.name}-masks"
        said = run("segment", place, "--model", "core", "--version", "v1", "--output", output)
        assert list(json.loads(said)["volumes_ml"]) == ["rim", "centre"] and (output / "p1.pdf").exists()
    assert "centre" in run("evaluate", studies, "--model", "core", "--version", "v1")


def test_a_broken_file_leaves_a_running_server_its_tasks_and_shows_in_health(workspace, studies, run):
    save_patient(studies, "ms1_", ("flair",))
    workspace.tasks.write(parse_task("plaque", PLAIN))
    service = Service(workspace, ServerOptions())
    client = TestClient(create_api(service, service.info), "http://localhost", client=("127.0.0.1", 1))
    workspace.tasks.path_of("plaque").write_text(PLAIN.replace("strip", "stripp"))
    health = client.get("/health")
    assert health.status_code == 503 and "plaque.toml cannot be used: stripp" in health.text
    assert "plaque" in client.get("/info").json()["trainers"] and tasks_of(workspace) == {"ms1": "plaque"}
    assert "stripp" in run("task", "list", studies, status=1)
    workspace.tasks.path_of("plaque").write_text(PLAIN.replace("small", "tiny"))
    assert client.get("/health").status_code == 200 and "tiny" in client.get("/info").json()["labels"]
