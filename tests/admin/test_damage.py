"""Damaged databases, restored accounts, and workspaces on a network file system."""

import gc
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from argon2 import PasswordHasher
from fastapi.testclient import TestClient

from data_support import judge, repacked, submit
from harness import PASSWORD, Server
from support import AFFINE, SHAPE, classes, save_patient
from vessel_tumor.errors import DamagedDatabase, Refusal
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service, started_service
from vessel_tumor.store import mounts
from vessel_tumor.store.accounts import store
from vessel_tumor.store.accounts.roles import Role
from vessel_tumor.store.database import ACCOUNTS, AUDIT, INDEX, Database
from vessel_tumor.store.workspace import Workspace

PAGE = 4096


def overwrite(file, start, length):
    with file.open("r+b") as stream:
        stream.seek(start)
        stream.write(b"\xa5" * length)


def execute(file, statement):
    with closing(sqlite3.connect(file, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


DAMAGE = {
    "emptied": lambda file: os.truncate(file, 0),
    "header": lambda file: overwrite(file, 0, 100),
    "page": lambda file: overwrite(file, PAGE, PAGE),
    "cut": lambda file: os.truncate(file, file.stat().st_size - PAGE),
}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(store, "_hasher", PasswordHasher(1, 8, 1))
    monkeypatch.setattr(os, "sync", lambda: None)


@pytest.fixture
def folder(studies):
    """Of a workspace that nobody has open, with an admin and a flagged label."""
    workspace = Workspace(studies)
    save_patient(studies)
    submit(workspace, "p1", Volume(classes(), Grid(SHAPE, AFFINE)), client_id="annotator1")
    judge(workspace, "p1", "flagged")
    workspace.accounts.add("admin1", Role.ADMIN, PASSWORD)
    workspace.audit.record("admin1", "saw scan", "p1")
    place = workspace.folder
    del workspace
    gc.collect()
    return place


def client_of(studies):
    service = Service(Workspace(studies), ServerOptions())
    return TestClient(create_api(service, service.info), "http://localhost", client=("127.0.0.1", 1))


def sign_in(client):
    return client.post("/auth/token", data={"username": "admin1", "password": PASSWORD})


def test_damage_shows_in_health_and_stops_a_start_and_a_backup(folder, studies, run, tmp_path):
    client = client_of(studies)
    for name in (INDEX, ACCOUNTS, AUDIT):
        sound = (folder / name).read_bytes()
        for kind, damage in DAMAGE.items():
            assert client.get("/health").json() == {"status": "ok"}
            damage(folder / name)
            health = client.get("/health")
            assert health.status_code == 503 and name in health.text and "repair" in health.text, (name, kind)
            assert str(folder) not in health.text
            assert client.get("/info/").status_code in (401, 503)
            with pytest.raises(DamagedDatabase, match=name):
                Service(Workspace(studies), ServerOptions())
            said = run("backup", studies, "--output", tmp_path / "backup.zip", status=1)
            assert f"{name} is damaged" in said and str(folder) in said and said.count("\n") == 1
            assert not (tmp_path / "backup.zip").exists()
            (folder / name).write_bytes(sound)


def test_the_launcher_says_why_it_does_not_start(folder, studies, tmp_path):
    DAMAGE["header"](folder / INDEX)
    with pytest.raises(RuntimeError, match="vessel-tumor repair") as log, Server(studies, tmp_path / "client"):
        pass
    assert "Traceback" not in str(log.value)


@pytest.mark.parametrize("lose", [os.unlink, lambda file: execute(file, "DROP TABLE label_info")])
def test_a_lost_index_or_table_is_not_begun_again_in_silence(folder, studies, run, lose):
    client = client_of(studies)
    headers = {"Authorization": f"Bearer {sign_in(client).json()['access_token']}"}
    lose(folder / INDEX)
    assert client.get("/datastore/label/info?label=p1&tag=final", headers=headers).status_code == 503
    assert client.get("/health").status_code == 503
    assert "vessel-tumor repair" in run("check", studies, status=1)


@pytest.mark.parametrize("kind", ["header", "page", "cut"])
def test_a_repair_keeps_the_authors_and_verdicts_that_can_be_read(folder, studies, run, kind):
    before = execute(folder / INDEX, "SELECT * FROM label_info")
    assert "Nothing was changed" in run("repair", studies)
    DAMAGE[kind](folder / INDEX)
    damaged = (folder / INDEX).read_bytes()
    said = run("repair", studies)
    assert ("case_ids" in said) == (kind == "page") and "label_info" not in said
    assert Workspace(studies).database.read("SELECT * FROM label_info") == before != []
    assert [file.read_bytes() for file in folder.glob("*.damaged-*")] == [damaged]


def test_a_repair_reads_past_a_damaged_page(folder, studies, run):
    rows = (
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 500) SELECT i, hex(zeroblob(50)) FROM n"
    )
    execute(folder / AUDIT, f"INSERT INTO entries (subject, detail) {rows}")
    leaves = (folder / AUDIT).read_bytes()
    overwrite(folder / AUDIT, leaves.index(b"250" + b"0" * 100) // PAGE * PAGE, PAGE)
    assert "lost entries" in run("repair", studies)
    subjects = {subject for (subject,) in execute(folder / AUDIT, "SELECT subject FROM entries")}
    assert {"1", "500"} <= subjects and "250" not in subjects and len(subjects) > 440


def test_a_repair_waits_for_the_server_and_says_what_was_lost(folder, studies, run):
    in_use = Workspace(studies)
    (folder / INDEX).unlink()
    assert "Stop the server" in run("repair", studies, status=1)
    del in_use
    gc.collect()
    assert "a flagged one may count again" in run("repair", studies)
    assert "1 labelled" in run("check", studies)


@pytest.mark.parametrize("empty", [DAMAGE["emptied"], lambda file: execute(file, "DELETE FROM accounts")])
def test_emptied_accounts_never_open_the_server(folder, studies, run, empty):
    empty(folder / ACCOUNTS)
    run("repair", studies)
    assert client_of(studies).get("/info/").status_code == 401
    assert (folder / ACCOUNTS).stat().st_mode & 0o077 == 0


def test_a_backup_with_a_damaged_database_is_restored_only_with_a_repair(folder, studies, run, tmp_path):
    run("backup", studies, "--output", file := tmp_path / "backup.zip")
    for name in (INDEX, ACCOUNTS, AUDIT):
        for damage in DAMAGE.values():
            damage(copy := shutil.copy(folder / name, tmp_path / name))
            bad = repacked(file, {f"workspace/{name}": copy.read_bytes()})
            assert f"backup's {name} was damaged" in run("restore", tmp_path / "new", bad, status=1)
            assert not (tmp_path / "new").exists()
    assert f"{AUDIT} is rebuilt" in run("restore", tmp_path / "new", bad, "--repair")


def test_restored_accounts_of_the_first_format_are_locked_until_opened(folder, studies, run, tmp_path):
    run("backup", studies, "--output", file := tmp_path / "backup.zip")
    earlier = Database(tmp_path / ACCOUNTS, {1: store.FORMATS[1]})
    (row,) = execute(folder / ACCOUNTS, "SELECT key, name, role, password FROM accounts")
    earlier.write("INSERT INTO accounts VALUES (?, ?, ?, ?)", *row)
    place = tmp_path / "new"
    older = repacked(file, {f"workspace/{ACCOUNTS}": (tmp_path / ACCOUNTS).read_bytes()})
    assert store.Accounts(tmp_path / ACCOUNTS).verified("admin1", PASSWORD)
    assert "locked: admin1 (admin)" in run("restore", place, older)
    client = client_of(place)
    assert client.get("/info/").status_code == 401
    assert (refused := sign_in(client)).status_code == 401 and "locked" in refused.text
    assert "locked" in run("users", "token", place, "admin1", status=1)
    assert "locked" in run("users", "list", place)
    run("users", "unlock", place, "admin1")
    assert sign_in(client).status_code == 200


def test_those_who_make_a_database_at_once_all_find_it_whole(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: Database(tmp_path / INDEX).write("INSERT INTO case_ids VALUES (?, '')", n), range(8)))
    assert execute(tmp_path / INDEX, "SELECT count(*) FROM case_ids") == [(8,)]


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Lists a folder in a made-up mount table."""
    (table := tmp_path / "mounts").write_text("/dev/sda1 / ext4 rw 0 0\n")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", table)

    def as_type(place, kind):
        point = str(place).replace(" ", "\\040")
        table.write_text(f"{table.read_text()}server:/scans {point} {kind} rw 0 0\n")

    return as_type


def test_the_nearest_and_latest_mount_decides(mount, tmp_path):
    share = tmp_path / "my share"
    (tmp_path / "link").symlink_to(share)
    for place, kind in ((share, "autofs"), (share, "cifs"), (share / "disk", "xfs"), (tmp_path / "s", "fuse.sshfs")):
        mount(place, kind)
    places = (share / "a/b", tmp_path / "link/a", share / "disk/a", tmp_path / "my share 2", tmp_path / "s")
    assert list(map(mounts.network_type, places)) == ["cifs", "cifs", None, None, "fuse.sshfs"]


def test_no_workspace_is_made_on_a_network_file_system_unasked(mount, studies, run, tmp_path):
    save_patient(studies)
    mount(studies, "nfs4")
    assert "1 cases" in run("check", studies)
    assert "nfs4" in run("users", "add", studies, "admin1", "--role", "admin", status=1)
    assert "nfs4" in run("restore", studies, tmp_path / "backup.zip", status=1)
    with pytest.raises(Refusal, match="--conf workspace"):
        started_service(str(studies), {})
    assert not (studies / ".vessel_tumor").exists()


def test_a_workspace_on_a_network_file_system_opens_by_name_or_moves_and_never_forks(
    folder, mount, studies, run, tmp_path, caplog
):
    mount(studies, "nfs")
    local = tmp_path / "local"
    assert f"--workspace {folder}" in run("users", "list", studies, status=1)
    assert "admin1" in run("users", "list", studies, "--workspace", folder)
    assert "this machine only" in caplog.text
    with pytest.raises(Refusal, match="move that folder"):
        started_service(str(studies), {"workspace": str(local)})
    shutil.move(folder, local)
    assert "admin1" in run("users", "list", studies, "--workspace", local)
    with pytest.raises(Refusal, match="network file system"):
        started_service(str(studies), {})
