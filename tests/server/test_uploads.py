"""Scans that clients upload, and scans that change under an annotator."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from monailabel.client import MONAILabelClient
from monailabel.client.client import MONAILabelClientException

from harness import PlainServer, dice, glioma_split, voxels_of
from support import classes, noise, save, save_patient, save_tumor
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.annotation.submit import add_scan
from vessel_tumor.errors import Refusal

TITLE = "5: AX FLAIR w/o"


@pytest.fixture
def upload(workspace, tmp_path):
    return lambda name, seed, **info: add_scan(workspace, name, save(tmp_path / "up/x.nii.gz", noise(seed)), info)


@pytest.mark.parametrize("name", ["p1", "P1", "p1_flair", "p1_T1Gd", "p1@t2", "flair", "5: AX T2"])
def test_a_taken_or_unspecific_name_gives_a_case_of_its_own_once(workspace, studies, upload, name):
    save_patient(studies)
    before = workspace.studies.view("p1").case
    ids = [upload(name, seed).case.id for seed in (98, 99, 98)]
    assert ids[0] == ids[2] and set(workspace.studies.catalog.cases) == {"p1", *ids[:2]}
    assert np.array_equal(workspace.studies.view(ids[1]).read().voxels, noise(99))
    assert workspace.studies.view("p1").case.stamp == before.stamp


@pytest.mark.parametrize("name", ["p1_seg", "p1_adc", "../p2", ".hidden"])
def test_a_name_that_is_no_scans_is_refused(upload, tmp_path, name):
    with pytest.raises(Refusal):
        upload(name, 1)
    assert list(tmp_path.glob("**/*.nii.gz")) == [tmp_path / "up/x.nii.gz"]


def test_uploading_a_stored_scan_again_changes_nothing(studies, upload):
    save_patient(studies)
    assert upload("p1_flair", 3).id == "p1@flair"
    assert len(list(studies.glob("p1*"))) == 4


def test_a_new_scan_does_not_adopt_an_orphaned_label(workspace, studies, upload):
    save(studies / "labels/final/gone.nii.gz", classes().clip(0, 1))
    assert workspace.labels.find([upload("gone", 1).case], "final") == {}


def test_a_sender_may_vouch_that_sequences_are_one_patients(upload):
    views = [upload(f"p2_{name}", seed, same_patient=True) for seed, name in enumerate(("t2", "flair", "T1Gd", "t1"))]
    assert (views[-1].case.id, len(views[-1].case.sequences)) == ("p2", 4)


@pytest.mark.parametrize("titles", [("p1_flair", "p1_t2"), ("5: AX FLAIR", "5: AX T2"), ("Ax_FLAIR_5", "Ax_T2_6")])
def test_real_sequences_join_only_if_they_show_one_head(workspace, real_scans, titles):
    first, second = glioma_split("pool")[:2]
    folder = real_scans(f"glioma/pool/{first}", f"glioma/pool/{second}") / "glioma/pool"

    def add(title, patient, sequence):
        return add_scan(workspace, title, folder / patient / f"{patient}_{sequence}.nii.gz", {}).case

    own = add(titles[0], first, "flair")
    if titles[0] == "p1_flair":
        assert len(add("p1_t1", first, "t1").sequences) == 2
    stranger = add(titles[1], second, "t2")
    assert stranger.id != own.id and list(stranger.sequences) == ["t2"]
    assert len(workspace.studies.catalog.cases) == 2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploads")
    (folder / "studies").mkdir()
    running = PlainServer(folder / "studies", folder / "client", auto_train="off", draft_ahead="off")
    roles = {"anna": "annotator", "ben": "annotator", "carla": "clinician"}
    running.tokens = {name: running.add_account(name, role) for name, role in roles.items()}
    with running:
        yield running


def slicer_of(server, name):
    client = MONAILabelClient(server.url, tmpdir=str(server.scratch), client_id="user-xyz")
    client.update_auth({"token_type": "Bearer", "access_token": server.tokens[name]})
    return client


def test_three_people_press_run_on_volumes_of_one_name(server, tmp_path):
    """As the plugin on MONAI Label's main branch does: it uploads, ignores the answer, and goes on with the name."""
    people = {name: tumor_phantom(seed) for seed, name in enumerate(server.tokens, 20)}
    for name, (sequences, truth) in people.items():
        file = save(tmp_path / f"{name}.nii.gz", sequences["flair"].voxels, truth.grid.affine)
        slicer_of(server, name).upload_image(str(file), TITLE)
    for name, (_, truth) in people.items():
        server.client = slicer_of(server, name)
        path, _ = server.client.infer("tumor", TITLE, {"result_extension": ".nii.gz"})
        assert dice(voxels_of(path) > 0, truth.voxels > 0) > 0.7
        if name != "carla":
            server.submit_like_slicer(TITLE, {"whole_tumor": truth.voxels > 0}, truth.grid.affine)
    stored = sorted(server.studies.glob("labels/final/5*"))
    assert [np.count_nonzero(voxels_of(path)) for path in stored] == [
        np.count_nonzero(people[name][1].voxels) for name in ("anna", "ben")
    ]
    assert len(list(server.studies.glob("5*"))) == 2


def test_a_label_is_not_filed_on_a_scan_that_replaced_the_drafts(server, tmp_path):
    def submit():
        server.submit_like_slicer("p7", {"whole_tumor": voxels_of(draft) > 0}, nib.load(draft).affine)

    server.client = slicer_of(server, "anna")
    save_tumor(server.studies, "p7", 1, labelled=False)
    draft, _ = server.client.infer("tumor", "p7", {"result_extension": ".nii.gz"})
    draft = shutil.copy(draft, tmp_path)
    save_tumor(server.studies, "p7", 1, labelled=False)
    submit()
    save_tumor(server.studies, "p7", 2, labelled=False)
    with pytest.raises(MONAILabelClientException, match=r"has been replaced.*is kept as"):
        submit()
    assert len(list(server.workspace.glob("refused/*"))) == 1
    offered = server.client.next_sample("first", {"model": "tumor"})
    assert offered["id"].startswith("p7"), json.dumps(offered)
    submit()
