import gzip
import io
import shutil
import zipfile

import numpy as np
import pytest
from fastapi.testclient import TestClient
from monailabel.datastore.local import LocalDatastore

from data_support import SMALL, contents, counted, submit
from dicom_support import by_class, save_dicom_tumor, save_seg
from orthanc import Orthanc
from support import AFFINE, SHAPE, classes, noise, save, save_patient
from vessel_tumor.admin import deletion
from vessel_tumor.admin.patients import patient_of
from vessel_tumor.annotation.submit import add_scan, remove_scan
from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.labels.mask_cache import CachedMask
from vessel_tumor.store.models.cards import CaseUse
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR

GRID = Grid(SHAPE, AFFINE)
# The index stores columns end to end, so no chance bytes after the shorter id may spell the longer.
GONE, NEIGHBOUR = "Zq7wxyzw", "Zq7"


def mentions(folder, text):
    """The files that hold the text in their path or their bytes, packed or not."""

    def unpacked(path):
        if path.suffix in (".zip", ".npz"):
            return b"".join(map(zipfile.ZipFile(path).read, zipfile.ZipFile(path).namelist()))
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    return {
        path.name
        for path in folder.rglob("*")
        if text.lower() in str(path.relative_to(folder)).lower()
        or (path.is_file() and text.lower().encode() in unpacked(path).lower())
    }


def work_on(workspace, name, seed):
    case, label = workspace.studies.view(name).case, Volume(classes(seed), GRID)
    for annotator in (1, 2):
        submit(workspace, name, label, voxels=classes(10 * annotator + seed), client_id=f"annotator{annotator}")
    with pytest.raises(Refusal):
        submit(workspace, name, label, "version_1", voxels=noise(seed))
    workspace.mask_cache.put(case, ("sent", "waiting"), "annotator1", CachedMask(label, "flair", {"of": name}))
    workspace.assessments.update(case, uncertainty=0.5)
    workspace.reservations.take([name], "annotator1", 99)
    workspace.reservations.skip(name, "annotator2")
    workspace.studies.update_info(case, {"note": name * 3000})
    workspace.holdouts.settle(TUMOR, [one.digest() for one in case.read().values()], label, already_learned=False)
    with workspace.results.new("clinician1", name) as folder:
        (folder / "result.json").write_text(name)
    return case


@pytest.fixture
def used(workspace, studies):
    for seed, name in enumerate((GONE, NEIGHBOUR), 1):
        save_patient(studies, f"{name}_", seed=seed)
        work_on(workspace, name, seed)
    return workspace


def test_no_byte_names_the_patient_and_a_neighbour_keeps_everything(workspace, studies, run, tmp_path):
    save_patient(studies, f"{NEIGHBOUR}_", seed=2)
    work_on(workspace, NEIGHBOUR, 2)
    LocalDatastore(str(studies))
    workspace = Workspace(studies)
    workspace.studies.refresh()

    def state():
        tables = [name for (name,) in workspace.database.read("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        rows = {name: workspace.database.read(f"SELECT * FROM {name}") for name in tables if name != "deleted"}
        return rows, {
            name: held
            for name, held in contents(studies, "").items()
            if not name.endswith((".sqlite", "lock")) and "/checks/" not in name
        }

    before = state()
    save_patient(studies, f"{GONE}_", seed=1)
    LocalDatastore(str(studies))
    case = work_on(workspace, GONE, 1)
    remove_scan(workspace, add_scan(workspace, f"{GONE}_mra", save(tmp_path / "old.nii.gz", noise(8)), {}).case)
    add_scan(workspace, f"{GONE}_tof", save(tmp_path / "tof.nii.gz", noise(9)), {})
    workspace.runs.record(TUMOR, Run(status="DONE", notes=[f"Skipped {GONE}: it lacks t2."]))
    for cache in (
        f"views/{case.stamp}/a",
        "alignments/aligned/b/c",
        f"sessions/d/{GONE}",
        "checkpoints/e",
        "scratch/training/f",
    ):
        (workspace.folder / cache).parent.mkdir(parents=True, exist_ok=True)
        (workspace.folder / cache).write_text(GONE)
    shutil.copy(studies / f"labels/final/{GONE}.nii.gz", studies / f"labels/final/.unfinished-0123abcd-{GONE}.nii.gz")
    assert f"Cases: {GONE}, {GONE}_mra, {GONE}_tof" in run("delete", studies, GONE.lower(), "--scans", "--yes")
    assert mentions(studies, GONE) == {"audit.sqlite"}
    assert state() == before


def test_a_longer_id_is_another_patient(used, studies, run):
    run("delete", studies, NEIGHBOUR, "--scans", "--yes")
    assert list(used.studies.catalog.cases) == [GONE] and np.array_equal(counted(used, GONE, GRID), classes(21))
    assert len(used.labels.history(used.studies.view(GONE).case, "final")) == 2


def test_a_person_decides_on_cases_that_only_may_be_theirs(studies, run):
    for seed, name in enumerate(
        ("sub-01/ses-1/sub-01_ses-1", "sub-01/ses-2/sub-01_ses-2", "sub-010/sub-010", "a/p1", "b/p1")
    ):
        save(studies / f"{name}_flair.nii.gz", noise(seed))
    shutil.copy(studies / "a/p1_flair.nii.gz", studies / "copy9_flair.nii.gz")
    run("delete", studies, "sub-01_ses-1", "--yes")
    assert "--only" in run("delete", studies, "a", "--yes", status=1)
    assert patient_of(Workspace(studies), ["a"]).lookalikes.keys() == {"b", "copy9"}
    run("delete", studies, "a", "--only", "--yes")
    assert Workspace(studies).studies.catalog.cases.keys() == {"sub-010", "b", "copy9"}


def test_nothing_goes_unconfirmed_or_during_training(used, studies, run, monkeypatch):
    before = contents(studies)
    for typed in ("", "y\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert "Nothing was deleted" in run("delete", studies, GONE, "--scans", status=1)
    with used.runs.exclusive():
        assert "training run" in run("delete", studies, GONE, "--yes", status=1)
    assert "no case" in run("delete", studies, "Zq", "--yes", status=1)
    assert contents(studies) == before and np.array_equal(counted(used, GONE, GRID), classes(21))


def test_own_scans_stay_and_a_running_server_does_not_take_them_in_again(used, studies, run, tmp_path, monkeypatch):
    save(studies / f"{GONE}_other.nii.gz")
    case, label = (view := used.studies.view(GONE)).case, used.labels.read(view.case)
    monkeypatch.setattr("sys.stdin", io.StringIO("delete\n"))
    assert "Your own files STAY" in run("delete", studies, GONE)
    assert len(list(studies.glob(f"{GONE}_*"))) == 5
    # As work that was under way.
    with pytest.raises(Conflict, match="was deleted"):
        used.labels.save(case, "final", label, {})
    used.mask_cache.put(case, ("waiting",), "flair", CachedMask(label.volume, "flair", {"of": GONE}))
    used.assessments.update(case, uncertainty=0.1)
    used.studies.poll()
    assert list(used.studies.at_hand.cases) == [NEIGHBOUR]
    assert mentions(used.folder, GONE) == {"audit.sqlite"}
    used.reservations.take([GONE], "annotator1", 99)
    monkeypatch.setattr(deletion, "SETTLING_SECONDS", 0)
    deletion.follow_up(used)
    assert mentions(used.folder, GONE) == {"audit.sqlite"}

    (studies / "moved").mkdir()
    moved = (studies / f"{GONE}_flair.nii.gz").rename(studies / f"moved/{GONE}_flair.nii.gz")
    with pytest.raises(Refusal, match="deleted"):
        add_scan(used, f"{GONE}_flair", moved, {})
    assert list(used.studies.catalog.cases) == [NEIGHBOUR]
    assert "was deleted" in {entry.path: entry.reason for entry in used.studies.catalog.skipped}[moved]
    moved.rename(studies / moved.name)
    run("delete", studies, GONE, "--readmit")
    assert not used.labels.history(used.studies.view(GONE).case, "final")


def test_a_deletion_that_was_cut_off_is_finished_by_repeating_it(used, studies, run, monkeypatch):
    remove, removed = deletion.remove, []

    def failing(path):
        remove(path)
        removed.append(path)
        if len(removed) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(deletion, "remove", failing)
        run("delete", studies, GONE, "--yes", status=130)
    assert "index.sqlite" in mentions(studies, GONE) and GONE not in used.studies.catalog.cases
    run("delete", studies, GONE, "--scans", "--yes")
    assert mentions(studies, GONE) == {"audit.sqlite"}
    assert len(list(used.folder.glob("history/*"))) == 2


def test_the_route_lists_the_versions_that_learned_from_them(used, studies):
    card = Workspace(studies).versions.get(TUMOR).card.model_copy(update={"seen": {}})
    digest = used.studies.view(GONE).read().digest()
    for parent, case, scan, imported in (
        ("scratch", GONE, "replaced since", None),
        ("v1", NEIGHBOUR, "", None),
        ("v2", NEIGHBOUR, "", None),
        ("scratch", NEIGHBOUR, "", None),
        ("elsewhere:v1", GONE, "a namesake's", "v2"),
        ("scratch", "renamed", digest, "v3"),
    ):
        uses = [CaseUse(case=case, scan=scan, label="", slab=None)]
        changes = {"started_from": parent, "trained_on": uses, "imported_as": imported}
        used.versions.add(TUMOR, card.model_copy(update=changes), b"weights")
    service = Service(used, ServerOptions())
    client = TestClient(create_api(service, service.info), "http://localhost", client=("127.0.0.1", 1))
    preview = client.get("/patient", params={"case": GONE}).json()
    assert [one["version"] for one in preview["versions"]] == ["v1", "v2", "v3", "v6"]
    assert client.delete("/patient", params={"case": GONE, "confirm": 2}).status_code == 409
    assert client.delete("/patient", params={"case": GONE, "confirm": 1}).json() == preview
    assert client.get("/datastore/image", params={"image": GONE}).status_code == 404
    assert client.get("/patient", params={"case": GONE}).json()["versions"] == preview["versions"]
    assert mentions(used.folder, GONE) == {"audit.sqlite", "card.json"}


def dicom_patients(folder):
    """Two studies of one patient, the first with a segmentation, and one of another."""
    found = [
        save_dicom_tumor(folder / f"study{seed}", seed, ["flair"], PatientID=person, **SMALL)
        for seed, person in enumerate(("A1", "A1", "A10"))
    ]
    save_seg(folder / "study0/seg.dcm", folder / "study0/flair", by_class(found[0][2].voxels))
    return found


def delete_dicom(run, studies, found, *options):
    (first, series, _), (second, _, _), (other, _, label) = found
    workspace = Workspace(studies)
    workspace.catch_up()
    for study, _, drawn in found:
        submit(workspace, study, drawn)
    assert "--related" in run("delete", studies, first, "--yes", status=1)
    run("delete", studies, series["flair"], "--related", "--yes", *options)
    for later in (workspace, Workspace(studies)):
        later.catch_up()
        assert list(later.studies.catalog.cases) == [other]
        assert np.array_equal(counted(later, other, label.grid), label.voxels)
        with pytest.raises(NotFound):
            later.studies.view(series["flair"])
    for uid in (first, second, series["flair"]):
        assert mentions(workspace.folder, uid) <= {"audit.sqlite"}
    return workspace


def test_dicom_files_go_with_the_patient(studies, run):
    delete_dicom(run, studies, dicom_patients(studies), "--scans")
    assert {path.name for path in studies.glob("[!.]*")} == {"study2", "labels"}


def test_a_zip_does_not_bring_them_back(run, tmp_path):
    found = dicom_patients(tmp_path / "dicom")
    zipped = tmp_path / shutil.make_archive(tmp_path / "export", "zip", tmp_path / "dicom")
    before = zipped.read_bytes()
    delete_dicom(run, zipped, found, "--scans")
    assert zipped.read_bytes() == before


def test_neither_an_archive_nor_a_later_backup_brings_them_back(archive_programs, run, tmp_path, monkeypatch):
    found = dicom_patients(tmp_path / "dicom")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    with Orthanc(tmp_path / "orthanc") as pacs:
        pacs.store(tmp_path / "dicom")
        delete_dicom(run, pacs.url, found)
        run("backup", pacs.url, "--output", tmp_path / "backup.zip")
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another machine"))
        run("restore", pacs.url, tmp_path / "backup.zip")
        (other, _, label), restored = found[2], Workspace(pacs.url)
        restored.catch_up()
    # The labelled study's scans came with the backup, so it needs no archive.
    assert list(restored.studies.catalog.cases) == [other]
    assert np.array_equal(
        restored.labels.read(restored.studies.catalog.cases[other]).volume.canonical().voxels, label.canonical().voxels
    )


def test_the_next_patient_may_reuse_the_names_of_dicom_files(studies, run):
    first, _, _ = save_dicom_tumor(studies / "DICOM", 1, ["flair"], **SMALL)
    names = sorted((studies / "DICOM/flair").iterdir())
    run("delete", studies, first, "--scans", "--yes")
    second, _, label = save_dicom_tumor(studies / "DICOM", 2, ["flair"], **SMALL)
    for file, name in zip(sorted((studies / "DICOM/flair").iterdir()), names, strict=True):
        file.rename(name)
    run("delete", studies, first, "--scans", "--yes")
    assert all(name.exists() for name in names)
    assert Workspace(studies).studies.view(second).read().voxels.size == label.voxels.size


@pytest.mark.parametrize("alone", [True, False])
def test_a_zip_goes_only_if_it_holds_nothing_else(studies, run, tmp_path, alone):
    study, _, _ = save_dicom_tumor(tmp_path / "dicom", 1, ["flair"], **SMALL)
    if not alone:
        save(tmp_path / "dicom/p2_flair.nii.gz")
    shutil.make_archive(studies / "export", "zip", tmp_path / "dicom")
    assert ("These STAY" in run("delete", studies, study, "--scans", "--yes")) != alone
    assert (studies / "export.zip").exists() != alone


def test_files_behind_a_linked_folder_and_a_folder_in_other_letters_stay(studies, run, tmp_path):
    originals = [save(tmp_path / "nas/p1/flair.nii.gz", noise(1)), save(studies / "aB3/flair.nii.gz", noise(2))]
    (studies / "p1").symlink_to(tmp_path / "nas/p1")
    gone = save(studies / "Ab3/flair.nii.gz", noise(3))
    (name,) = (
        case.id for case in Workspace(studies).studies.catalog.cases.values() if case.sequences["flair"].path == gone
    )
    assert "These STAY" in run("delete", studies, "p1", name, "--scans", "--only", "--yes")
    assert [file.exists() for file in (*originals, gone)] == [True, True, False]
    assert len(Workspace(studies).studies.catalog.cases) == 1
