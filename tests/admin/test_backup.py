import json
import shutil
import stat
import threading
import zipfile

import numpy as np
import pytest

from data_support import SMALL, contents, counted, judge, repacked, submit
from dicom_support import save_dicom_tumor
from harness import PASSWORD
from support import AFFINE, SHAPE, classes, noise, save, save_patient
from vessel_tumor.admin import backup
from vessel_tumor.admin.restore import restore
from vessel_tumor.annotation.submit import add_scan
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.store.accounts.roles import Role
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import VESSEL

GRID = Grid(SHAPE, AFFINE)


@pytest.fixture
def used(studies, tmp_path):
    workspace = Workspace(studies)
    for seed in (1, 2):
        save_patient(studies / "Müller", f"p{seed}_", seed=seed)
    save(studies / "Müller/p2_seg.nii.gz", classes(2))
    save(studies / "labels/nobody.nii.gz", classes(3))
    for seed in (0, 1):
        submit(workspace, "p1", Volume(classes(seed), GRID), client_id=f"annotator{seed}")
    judge(workspace, "p1", "approved")
    add_scan(workspace, "sent_tof", save(tmp_path / "sent.nii.gz", noise(5)), {"site": "A"})
    return workspace


def test_a_workspace_moves_whole_without_its_caches_and_tokens(used, studies, run, tmp_path):
    starter = used.versions.get(VESSEL)
    used.versions.serve(VESSEL, used.versions.add(VESSEL, starter.card, starter.weights.read_bytes()).id)
    token = used.accounts.new_token(used.accounts.add("admin1", Role.ADMIN, PASSWORD), "personal")
    used.audit.record("admin1", "saw scan", "p1")
    save(used.folder / "views/x/flair.nii.gz")
    small, file = tmp_path / "small.zip", tmp_path / "all.zip"
    with used.runs.exclusive():
        assert "NOT in it" in run("backup", studies, "--output", small)
    names = zipfile.ZipFile(small).namelist()
    assert {"studies/sent_tof.nii.gz", "studies/Müller/p2_seg.nii.gz"} <= {*names}
    assert not [name for name in names if "flair" in name or "lock" in name]
    assert "your own scans too" in run("backup", studies, "--scans", "--output", file)
    assert "exists, and stays" in run("backup", studies, "--output", file, status=1)
    assert "lies in the studies" in run("backup", studies, "--output", studies / "b.zip", status=1)

    place, folder = tmp_path / "other/machine", tmp_path / "state"
    folder.mkdir()
    assert "admin1 (admin)" in run("restore", place, file, "--workspace", folder)
    assert contents(place) == contents(studies)
    moved = Workspace(place, folder)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, folder / "accounts.sqlite")] == [0o600, 0o600]
    assert moved.labels.all_info() == used.labels.all_info() and moved.studies.all_info() == used.studies.all_info()
    assert contents(folder / "history") == contents(used.folder / "history") != {}
    assert np.array_equal(counted(moved, "p1", GRID), classes(1))
    assert moved.versions.served(VESSEL).weights.read_bytes() == starter.weights.read_bytes()
    assert moved.versions.served_id(VESSEL) == "v1"
    assert [entry.action for entry in moved.audit.latest(9)] == ["saw scan", "backed up", "restored"]
    moved.accounts.catch_up()
    assert not moved.accounts.verified("admin1", PASSWORD)
    run("users", "unlock", place, "admin1", "--workspace", folder)
    assert moved.accounts.verified("admin1", PASSWORD) and not moved.accounts.token(token)


def test_labels_match_their_records_while_saves_go_on(used, tmp_path, monkeypatch):
    mirror, seeds = backup._mirror, iter(range(10, 99))
    savers = []

    def save_next():
        submit(used, "p1", Volume(classes(seed := next(seeds)), GRID), seed=seed)

    def disturbed(*arguments):
        """One save lands after the first copy. Another tries to, between the second copy and the index."""
        states = mirror(*arguments)
        savers.append(threading.Thread(target=save_next))
        savers[-1].start()
        savers[-1].join(30 if len(savers) == 1 else 0.5)
        return states

    monkeypatch.setattr(backup, "_mirror", disturbed)
    backup.back_up(used, tmp_path / "backup.zip", scans=True)
    savers[-1].join()
    restore(tmp_path / "backup.zip", tmp_path / "copy")
    for workspace, seed in ((Workspace(tmp_path / "copy"), 10), (used, 11)):
        case = workspace.studies.view("p1").case
        assert workspace.labels.info(case, "final")["seed"] == seed
        assert np.array_equal(workspace.labels.read(case).volume.voxels, classes(seed))


def test_newer_work_is_never_replaced(used, studies, run, tmp_path):
    run("backup", studies, "--output", file := tmp_path / "backup.zip")
    submit(used, "p1", Volume(classes(7), GRID))
    before = contents(studies)
    assert "newer work" in run("restore", studies, file, status=1)
    shutil.rmtree(used.folder)
    assert "Kept" in run("restore", studies, file)
    again = Workspace(studies)
    assert contents(studies) == before and np.array_equal(counted(again, "p1", GRID), classes(7))
    # The approval was of the earlier label.
    assert not again.reviews.verdicts()


def test_a_bad_file_is_refused_and_leaves_nothing(used, studies, run, tmp_path):
    run("backup", studies, "--output", file := tmp_path / "backup.zip")
    link = zipfile.ZipInfo("studies/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16

    def refusal(bad):
        return run("restore", tmp_path / "new/place", bad, status=1)

    for name in ("studies/../../escaped", str(tmp_path / "escaped"), link):
        assert "a link or leads out" in refusal(repacked(file, {name: b"x"}))
    assert "no part of" in refusal(repacked(file, {"studies/.vessel_tumor/x": b"x"}))
    assert "checksum" in refusal(repacked(file, {"studies/labels/final/p1.nii.gz": b"x"}, listed=False))
    assert "index" in refusal(repacked(file, {"workspace/index.sqlite": b"x" * 999}))
    assert "names a zip" in run("restore", tmp_path / "new.zip", file, status=1)
    file.write_bytes(file.read_bytes()[:-30])
    assert "cut short" in refusal(file)
    assert {path.name for path in tmp_path.iterdir()} == {"studies", "backup.zip", "repacked.zip", "sent.nii.gz"}


def test_zipped_studies_move_with_their_zip(run, tmp_path):
    study, _, label = save_dicom_tumor(tmp_path / "dicom", 1, ["flair"], **SMALL)
    zipped = tmp_path / shutil.make_archive(tmp_path / "export", "zip", tmp_path / "dicom")
    submit(Workspace(zipped), study, label)
    run("backup", zipped, "--scans", "--output", tmp_path / "backup.zip")
    run("restore", tmp_path / "there/scans.zip", tmp_path / "backup.zip")
    moved = Workspace(tmp_path / "there/scans.zip")
    assert np.array_equal(counted(moved, study, label.grid), label.voxels)
    assert moved.folder.stat().st_mode & 0o077 == 0


def test_slices_checked_since_the_backup_still_count(used, studies, run, tmp_path):
    run("backup", studies, "--output", file := tmp_path / "backup.zip")
    submit(used, "sent_tof", Volume((noise(5) > 150).astype(np.uint8), GRID), checked_slices=[5, 6])
    shutil.rmtree(used.folder)
    assert "partial/sent_tof" in run("restore", studies, file)
    assert Workspace(studies).labels.records.checked_counts() == {"sent_tof": 2}


def test_the_meaning_of_label_values_comes_along_from_above_the_studies(run, tmp_path):
    studies, copy = tmp_path / "dataset/imagesTr", tmp_path / "copy/imagesTr"
    save_patient(studies)
    save(studies / "p1_seg.nii.gz", classes())
    labels = {"background": 0, "edema": 1, "necrotic_core": 2, "enhancing_tumor": 3}
    (studies.parent / "dataset.json").write_text(json.dumps({"labels": labels}))
    before = counted(Workspace(studies), "p1", GRID)
    run("backup", studies, "--scans", "--output", tmp_path / "backup.zip")
    run("restore", copy, tmp_path / "backup.zip")
    assert np.array_equal(counted(Workspace(copy), "p1", GRID), before) and not np.array_equal(before, classes())
