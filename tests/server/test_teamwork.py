"""A team on one real server with its default settings, asking as Slicer and its Reviewer do."""

import io
import json
import zipfile
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pytest
from monailabel.client import MONAILabelClient

from harness import Server, slices_reversed, voxels_of
from support import itk_affine, itk_voxels, save, save_segmentation, save_tumor, save_vessels, wait_for
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import read_example

SHAPE = (40, 44, 40)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    for number in (1, 2, 3):
        save_tumor(folder / "studies", f"p{number}", number, labelled=False)
    with Server(folder / "studies", folder / "client", draft_ahead="true", auto_train="off") as running:
        yield running


def defaults(entry):
    return {key: value[0] if isinstance(value, list) else value for key, value in entry["config"].items()}


class Slicer:
    """The plugin's requests, for several annotators at once and for Slicer 5.6. tests/slicer/ runs the plugin."""

    def __init__(self, server, case, name="user-xyz"):
        self.server, self.client = server, MONAILabelClient(server.url, tmpdir=str(server.scratch), client_id=name)
        self.info = self.client.info()
        self.names = list(self.info["labels"])
        self.id = self.client.next_sample("auto", defaults(self.info["strategies"]["auto"]) | {"case": case})["id"]
        path = server.scratch / "shown.nii.gz"
        path.write_bytes(server.request("GET", "/datastore/image", params={"image": self.id}).content)
        image = nib.load(path)
        self.affine = image.affine
        self.scene = np.zeros(image.shape, np.int16)

    def value(self, name):
        return self.names.index(name) + 1

    def run(self, model, label=None, **params):
        params = defaults(self.info["models"][model]) | params | {"result_extension": ".nrrd", "result_dtype": "uint8"}
        path, result = self.client.infer(model, self.id, params, label)
        found = nib.Nifti1Image(itk_voxels(path), itk_affine(path))
        found = found if np.allclose(found.affine, self.affine, atol=1e-3) else slices_reversed(found)
        assert np.allclose(found.affine, self.affine, atol=1e-3)
        for position, name in enumerate(sorted(result["label_names"], key=result["label_names"].get), 1):
            self.scene[self.scene == self.value(name)] = 0
            self.scene[np.asarray(found.dataobj) == position] = self.value(name)
        return result

    def click(self, model, **points):
        return self.run(model, **{name: [] for name in self.names} | points, **{"reset_state": True})

    def submit(self):
        listed = [{"name": name, "idx": self.value(name)} for name in self.names if name != "background"]
        path = save(self.server.scratch / "label.nii.gz", self.scene, self.affine)
        return self.client.save_label(self.id, str(path), params={"label_info": listed})


def team(server, part):
    return server.request("GET", "/team/").json()[part]


def label_info(server, case, tag="final"):
    return server.request("GET", "/datastore/label/info", params={"label": case, "tag": tag}).json()


def trained_on(server, case):
    workspace = Workspace(server.studies)
    return read_example(workspace, TUMOR, workspace.studies.view(case).case).label.voxels


def test_cases_are_scored_unasked_and_each_pick_says_why(server):
    assert list(server.client.info()["strategies"]) == ["auto", "uncertainty", "diversity", "random", "first"]
    wait_for(lambda: len(list((server.studies / ".vessel_tumor/drafts").rglob("waiting-*"))) == 3)
    picks = [
        server.request("POST", "/activelearning/auto", json={}).json(),
        server.request("POST", "/activelearning/random", json={"client_id": "ohif"}).json(),
        server.request("POST", "/activelearning", json={"client_id": "one"}).json(),
    ]
    assert [pick["strategy"] for pick in picks] == ["auto", "random", "auto"]
    assert {pick["id"] for pick in picks} == {"p1", "p2", "p3"}
    assert "to need correcting" in picks[0]["reason"] and "stands for" in picks[0]["reason"]
    assert picks[2]["reserved_for"] == "one" and len(team(server, "reservations")) == 3
    assert "id" not in server.client.next_sample("random", {})
    server.request("DELETE", "/team/reservation", params={"image": picks[2]["id"], "client_id": "two"})
    assert len(team(server, "reservations")) == 3
    server.request("DELETE", "/team/reservation", params={"image": picks[2]["id"], "client_id": "one"})
    assert server.client.next_sample("random", {})["id"] == picks[2]["id"]


def test_a_click_lands_where_it_was_made_in_a_slicer_that_reverses_no_scan(server):
    sequences, truth = tumor_phantom(5, SHAPE)
    for sequence, volume in sequences.items():
        left_handed = np.array([[0, -1], [1, 1], [2, 1]])
        save(server.studies / f"las1_{sequence}.nii.gz", volume.voxels, truth.grid.affine, left_handed)
    slicer = Slicer(server, "las1")
    slicer.run("tumor")
    draft, spot = slicer.scene.copy(), (30, 12, 11)
    assert not draft[spot] and draft.any()
    slicer.click("tumor_clicks", edema=[spot])
    changed = np.argwhere(slicer.scene != draft)
    assert slicer.scene[spot] == slicer.value("edema") and np.abs(changed.mean(0) - spot).max() < 6
    slicer.click("tumor_clicks")
    assert np.array_equal(slicer.scene, draft)
    assert server.client.next_sample("first", {"case": "las1"})["id"] == "las1@t1c"


def test_clicks_go_on_from_the_annotators_own_label(server):
    save_vessels(server.studies, "angio1", 1, labelled=False)
    slicer, other = Slicer(server, "angio1", "one"), Slicer(server, "angio1", "two")
    slicer.run("vessel")
    other.run("vessel")
    vessel, own, false = slicer.value("vessel"), np.s_[3:6, 3:6, 3:6], np.s_[40:43, 3:6, 3:6]
    assert not slicer.scene[own].any() and not slicer.scene[false].any()
    slicer.scene[own] = vessel
    wanted = slicer.scene.copy()
    slicer.scene[false] = vessel
    slicer.submit()
    slicer.click("vessel_clicks", background=[[41, 4, 4]])
    assert np.array_equal(slicer.scene, wanted)
    # Slicer still sends the old point, which must not undo what was painted since.
    slicer.scene[false] = vessel
    slicer.submit()
    slicer.click("vessel_clicks", background=[[41, 4, 4]])
    assert slicer.scene[false].all()
    server.client.download_label("angio1", "final")
    other.click("vessel_clicks")
    assert not other.scene[own].any()


@pytest.mark.parametrize(
    ("model", "params", "cause"),
    [
        ("tumor_clicks", {"edema": [[1, 2]]}, "list of voxels"),
        ("tumor_clicks", {"edema": "here"}, "list of voxels"),
        ("tumor_clicks", {"edema": [[1, 2, 1e30]]}, "outside the scan"),
        ("tumor_clicks", {"edema": [[-1, 2, 3]]}, "outside the scan"),
        ("tumor_clicks", {"vessel": [[1, 2, 3]]}, "means nothing"),
        ("tumor_clicks", {"foreground": [[1, 2, 3]]}, "means nothing"),
        ("tumor_clicks", {"edema": [[1, 2, 3]] * 201}, "at most 200"),
        ("tumor_clicks", {"save_label": True}, "plain drafts"),
        ("vessel_clicks", {}, "Use the tumor model"),
        ("tumor_scribbles", {"selected_label_name": "edema"}, "the file `label`"),
        ("tumor_slices", {"slices": 0}, "slices"),
    ],
)
def test_a_bad_request_for_help_is_refused_with_the_cause(server, model, params, cause):
    response = server.request("POST", f"/infer/{model}?image=p2", data={"params": json.dumps(params)})
    assert 400 <= response.status_code < 500 and cause in response.json()["detail"]


def test_two_peoples_labels_are_both_kept_with_their_drafts_and_agreement(server, run):
    truth = save_tumor(server.studies, "both1", 6, labelled=False).voxels
    first, second = Slicer(server, "both1", "one"), Slicer(server, "both1", "two")
    version = first.run("tumor")["model_version"]
    changed, first.scene = np.count_nonzero(first.scene != truth), truth
    second.scene = np.where(truth == 1, 2, truth)
    second.client.infer("tumor_slices", "both1", {"shown": False})
    first.submit()
    first.submit()
    second.submit()
    assert np.array_equal(voxels_of(server.client.download_label("both1", "annotator_1")), truth)
    assert np.array_equal(trained_on(server, "both1"), second.scene)
    kept, final = label_info(server, "both1", "annotator_1"), label_info(server, "both1")
    assert (kept["annotator"], kept["draft"]["model_version"], kept["change"]["voxels"]) == ("one", version, changed)
    assert (final["annotator"], final["draft"]) == ("two", None)
    (pair,) = (row for row in team(server, "agreements") if row["case"] == "both1")
    core = 2 * np.sum(truth == 3) / (np.sum(truth == 3) + np.isin(truth, (1, 3)).sum())
    assert pair["annotators"] == ["one", "two"] and pair["agreement"] == pytest.approx((2 + core) / 3, abs=1e-3)
    assert [row["voxels_changed"] for row in team(server, "effort") if row["case"] == "both1"] == [changed]
    assert json.loads(run("team", server.studies, "--json"))["effort"] == team(server, "effort")
    assert "both1" in run("team", server.studies)


def test_the_reviewers_verdicts_and_corrections_reach_training(server, tmp_path):
    truth = save_tumor(server.studies, "seen1", 7, labelled=False)
    first = truth.voxels * (truth.voxels != 1)
    server.submit_like_slicer("seen1", {"edema": first == 2, "enhancing_tumor": first == 3}, truth.grid.affine)
    listed = server.client.datastore()["objects"]["seen1"]["labels"]["final"]["info"]
    opened = tmp_path / listed["name"]
    opened.write_bytes(server.request("GET", "/datastore/label?label=seen1&tag=final").content)
    assert np.array_equal(itk_voxels(opened), first)

    def meta(status):
        return {
            "segmentationMeta": {"status": status, "approvedBy": "three", "level": "", "comment": "", "editTime": 1}
        }

    def judge(tag, status):
        return server.request(
            "PUT", f"/datastore/updatelabelinfo?label=seen1&tag={tag}", data={"params": json.dumps(meta(status))}
        )

    def edit(tag, voxels, names):
        """As Slicer saves a segmentation that it made from a plain label file."""
        path = save_segmentation(tmp_path / "edit.nrrd", {"any": voxels}, affine=truth.grid.affine)
        data, fields = nrrd.read(str(path))
        for index, (name, value) in enumerate(names.items()):
            fields |= {
                f"Segment{index}_{key}": str(entry)
                for key, entry in {"Name": name, "Layer": 0, "LabelValue": value}.items()
            }
        nrrd.write(str(path), data, fields)
        params = {"params": json.dumps({"label_info": listed["label_info"]} | meta(""))}
        return server.request(
            "PUT",
            f"/datastore/label?image=seen1&tag={tag}",
            data=params,
            files={"label": ("seen1.nrrd", path.read_bytes())},
        )

    def to_settle():
        return [row["reason"] for row in team(server, "to_settle") if row["case"] == "seen1"]

    judge("final", "flagged")
    with pytest.raises(Exception, match="flagged"):
        trained_on(server, "seen1")
    assert (
        "labels/final/seen1.nii.gz"
        not in zipfile.ZipFile(io.BytesIO(server.request("GET", "/datastore/dataset").content)).namelist()
    )

    assert edit("version_1", truth.voxels, {"Segment_2": 2, "Segment_3": 3, "Segment_1": 1}).status_code == 422
    flagged, refused = to_settle()
    assert "flagged" in flagged and Path(refused.partition("kept as ")[2].partition(". ")[0]).exists()
    mended = first * (np.arange(SHAPE[2]) < 22)
    for tag, names in {
        "version_1": {"Segment_2": 2, "Segment_3": 3},
        "version_2": {"Segment_1": 2, "Segment_2": 3},
    }.items():
        edit(tag, mended, names).raise_for_status()
        assert np.array_equal(voxels_of(server.client.download_label("seen1", tag)), mended)
    edit("version_2", truth.voxels, {"Segment_2": 2, "Segment_3": 3, "necrosis": 1}).raise_for_status()
    assert to_settle().count("It counts once it is approved.") == 2
    judge("version_1", "approved")
    assert np.array_equal(trained_on(server, "seen1"), mended)
    judge("version_2", "approved")
    judge("version_1", "approved")
    assert np.array_equal(trained_on(server, "seen1"), truth.voxels)
    assert label_info(server, "seen1", "version_2")["annotator"] == "three"

    server.client.infer("tumor", "seen1", {"save_label": True})
    assert list(server.client.datastore()["objects"]["seen1"]["labels"]) == [
        "original",
        "final",
        "version_1",
        "version_2",
    ]
    assert judge("original", "approved").status_code == 409


def test_the_label_that_disagrees_most_with_the_model_is_listed_first(server):
    truth = save_tumor(server.studies, "odd1", 8, labelled=False)
    server.submit_like_slicer("odd1", {"enhancing_tumor": np.roll(truth.voxels, 20, 0) > 0}, truth.grid.affine)
    save_tumor(server.studies, "good1", 8)
    server.request("POST", "/scoring/uncertainty?run_sync=true").raise_for_status()
    listed = [row["case"] for row in team(server, "disagreements")]
    assert listed[0] == "odd1" and "good1" in listed
