"""Folders that the stock MONAI Label datastore wrote."""

import json

import nrrd
import numpy as np
import pytest
from monailabel.datastore.local import LocalDatastore

from data_support import contents, counted, judge, submit
from support import AFFINE, SHAPE, classes, noise, save, save_patient, save_segmentation
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.server.monailabel.datastore import StudiesDatastore
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import labels_of

GRID = Grid(SHAPE, AFFINE)
# Slicer's idx counts the background, which it does not export: by position these are 1 to 4.
NAMES = ("background", "vessel", "edema", "enhancing_tumor", "necrotic_core")
SLICER = [{"name": name, "idx": idx} for idx, name in enumerate(NAMES, 1) if idx > 1]
AS_SLICER = np.array([0, 4, 2, 3], np.uint8)
DRAFTED = {"model": "tumor", "params": {"label_names": {"background": 0, "edema": 1, "necrotic_core": 2, "et": 3}}}


@pytest.fixture
def stock(studies):
    for seed in range(1, 5):
        save_patient(studies, f"p{seed}_", seed=seed)
    return LocalDatastore(str(studies), extensions=("*.nii.gz", "*.nii", "*.nrrd"))


@pytest.fixture
def store(stock, tmp_path):
    def label(image, seed, tag="final", extension=".nii.gz", **info):
        file = save(tmp_path / f"label{extension}", AS_SLICER[classes(seed)])
        stock.save_label(image, str(file), tag, {"label_info": SLICER, "client_id": "annotator1"} | info)

    return label


def verdict(status):
    return {"segmentationMeta": {"status": status, "approvedBy": "reviewer1", "level": "hard", "comment": "Edge"}}


def test_labels_open_with_their_names_authors_and_verdicts(stock, store, studies, tmp_path):
    store("p1_flair", 1)
    stock.update_image_info("p1_flair", {"site": "A", "score": float("nan")})
    store("p2_t1c", 9)
    store("p2_t1c", 2, extension=".nrrd")
    store("p3_flair", 3, **verdict("flagged"))
    store("p4_flair", 9)
    # The Reviewer's edit has segments named by value, and repeats the first label's names.
    edit = save_segmentation(tmp_path / "edit.seg.nrrd", {"x": classes()})
    fields = {key: value for key, value in nrrd.read_header(str(edit)).items() if not key.startswith("Segment")}
    for index, value in enumerate((2, 3, 4)):
        named = {"Name": f"Segment_{value}", "Layer": "0", "LabelValue": str(value)}
        fields |= {f"Segment{index}_{key}": text for key, text in named.items()}
    nrrd.write(str(edit), AS_SLICER[classes(4)][None], fields)
    stock.save_label("p4_flair", str(edit), "version_1", {"label_info": SLICER} | verdict("approved"))
    before = contents(studies)

    workspace = Workspace(studies)
    assert {name: one.tag for name, one in labels_of(workspace, TUMOR).items()} == {
        "p1": "final",
        "p2": "final",
        "p4": "version_1",
    }
    for seed in (1, 2, 4):
        assert np.array_equal(counted(workspace, f"p{seed}", GRID), classes(seed))
    objects = json.loads(json.dumps(StudiesDatastore(workspace).json(), allow_nan=False))["objects"]
    info = objects["p1"]["labels"]["final"]["info"]
    assert objects["p1"]["image"]["info"]["site"] == "A"
    assert (info["client_id"], info["ts"]) == ("annotator1", stock.get_label_info("p1_flair", "final")["ts"])
    # A download is renumbered, so the stock file's names must not go with it.
    assert [entry["name"] for entry in info["label_info"]] == list(TUMOR.labels)
    assert verdict("flagged").items() <= objects["p3"]["labels"]["final"]["info"].items()
    assert contents(studies) == before


def test_a_stock_prediction_never_counts(stock, studies, tmp_path):
    file = str(save(tmp_path / "draft.nii.gz", np.array([0, 2, 1, 3], np.uint8)[classes(1)]))
    stock.save_label("p1_flair", file, "original", DRAFTED | verdict("approved"))
    stock.save_label("p2_flair", file, "final", dict(DRAFTED))
    stock.save_label("p3_flair", file, "original", verdict("approved"))
    workspace = Workspace(studies)
    cases = workspace.studies.catalog.cases
    assert not workspace.labels.finished(cases)
    assert not workspace.reviews.counted([cases["p1"], cases["p3"]])
    assert np.array_equal(workspace.labels.read(cases["p1"], "original").volume.voxels, classes(1))
    with pytest.raises(Refusal, match="prediction"):
        workspace.labels.read(cases["p2"])


def test_later_work_here_outlasts_the_stock_index(stock, store, studies):
    store("p1_flair", 1, **verdict("flagged"))
    store("p2_flair", 2, **verdict("flagged"))
    stock.update_image_info("p1_flair", {"site": "A"})
    workspace = Workspace(studies)
    judge(workspace, "p1", "")
    workspace.studies.update_info(workspace.studies.view("p1").case, {"site": "B"})
    submit(workspace, "p2", Volume(classes(5), GRID), client_id="annotator2")
    stock.refresh()
    stock.update_image_info("p1_flair", {"coil": "head"})

    later = Workspace(studies)
    first, second = (later.studies.view(name).case for name in ("p1", "p2"))
    assert {"site": "B", "coil": "head"}.items() <= later.studies.info(first).items()
    assert np.array_equal(counted(later, "p1", GRID), classes(1))
    assert np.array_equal(counted(later, "p2", GRID), classes(5))
    assert later.labels.info(second, "final")["annotator"] == "annotator2"
    assert later.labels.info(second, "annotator_1")["client_id"] == "annotator1"
    assert np.array_equal(later.labels.read(second, "annotator_1").volume.voxels, classes(2))


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cut_index_is_named_and_no_value_is_guessed(store, studies, share):
    store("p1_flair", 1)
    save(studies / "angio_tof.nii.gz", noise(7))
    index = studies / "datastore_v2.json"
    whole = index.read_bytes()
    index.write_bytes(whole[: int(share * len(whole))])
    workspace = Workspace(studies)
    assert len(workspace.studies.catalog.cases) == 5
    with pytest.raises(Refusal, match=r"datastore_v2\.json is damaged"):
        counted(workspace, "p1", GRID)
    index.write_bytes(whole)
    assert np.array_equal(counted(workspace, "p1", GRID), classes(1))
