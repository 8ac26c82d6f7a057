"""Kills, a full disk and crowding, each at the spot where it once did harm. benchmarks/proof.py does them for real."""

import asyncio
import errno
import gc
import os
import shutil
import sqlite3
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

from support import classes, save, save_patient, save_vessels
from vessel_tumor.active_learning.next_case import Picker
from vessel_tumor.annotation.submit import submit_label
from vessel_tumor.options import PickOptions, ServerOptions
from vessel_tumor.server import info_cache
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.database import Database
from vessel_tumor.store.files import unfinished
from vessel_tumor.store.labels import store
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.workspace import Workspace, workspace_near
from vessel_tumor.tasks import TUMOR, VESSEL

APPROVAL = {"segmentationMeta": {"status": "approved"}}


@pytest.fixture
def submit(workspace, studies, tmp_path):
    save_patient(studies)

    def as_annotator(number, **info):
        file, view = save(tmp_path / "label.nii.gz", classes(number)), workspace.studies.view("p1")
        submit_label(workspace, view, file, "final", {"client_id": f"annotator{number}"} | info)

    return as_annotator


class FullDisk(sqlite3.Connection):
    def commit(self):
        if self.total_changes:
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        super().commit()


@pytest.fixture
def fill_disk(monkeypatch):
    def connect(database):
        return closing(sqlite3.connect(database._path, isolation_level=None, factory=FullDisk))

    return partial(monkeypatch.setattr, Database, "_connect", connect)


def state_of(workspace):
    """By tag: whose voxels, whose name and which verdict. And whose the history's entries are."""
    case, store = workspace.studies.view("p1").case, workspace.labels
    state = {"history": [entry["annotator"] for entry in store.history(case, "final")]}
    for tag in (tag for tag in store.tags() if store.find([case], tag)):
        voxels, info = store.read(case, tag).volume.voxels, store.info(case, tag)
        drawn_by = next(number for number in (1, 2) if np.array_equal(voxels, classes(number)))
        state[tag] = drawn_by, info["annotator"], info.get("segmentationMeta")
    assert all(Path(entry["file"]).exists() for entry in store.history(case, "final"))
    return state


def hidden_in(studies):
    return [path.name for path in studies.rglob(".*") if path.name != ".vessel_tumor"]


FIRST = 1, "annotator1", APPROVAL["segmentationMeta"]
BEFORE = {"history": ["annotator1"], "final": FIRST}
REPLACED = {"history": ["annotator1", "annotator2"], "final": (2, "annotator2", None), "annotator_1": FIRST}


@pytest.mark.parametrize("after", [REPLACED, {"history": ["annotator1"]}], ids=["save", "withdrawal"])
def test_a_kill_at_any_step_leaves_the_old_label_or_the_new(workspace, studies, submit, tmp_path, monkeypatch, after):
    submit(1, **APPROVAL)
    copies = []

    def as_if_killed(step, *arguments):
        copies.append(shutil.copytree(studies, tmp_path / f"killed{len(copies)}"))
        step(*arguments)

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace"):
            patch.setattr(os, name, partial(as_if_killed, getattr(os, name)))
        submit(2) if "final" in after else workspace.labels.remove(workspace.studies.view("p1").case, "final")
    states = []
    for copy in copies:
        with workspace_near(copy, None, None):
            pass
        (reopened := Workspace(copy, starters=None)).remove_leftovers()
        states.append(state_of(reopened))
        assert not hidden_in(copy)
        assert len(list(reopened.folder.glob("history/*"))) == len(states[-1]["history"])
    old = states.count(BEFORE)
    assert 0 < old < len(states) and states[old:] == [after] * (len(states) - old)


def test_a_save_whose_record_finds_no_room_changes_nothing(workspace, studies, submit, fill_disk):
    submit(1, **APPROVAL)
    fill_disk()
    with pytest.raises(sqlite3.OperationalError):
        submit(2)
    assert state_of(workspace) == BEFORE and not hidden_in(studies)


def test_a_verdict_that_comes_during_a_save_stays_with_its_label(workspace, submit, monkeypatch):
    submit(1)
    write, case = store.write_volume, workspace.studies.view("p1").case

    def approve_meanwhile(path, volume, notes):
        if np.array_equal(volume.voxels, classes(1)):
            workspace.labels.update_info(case, "final", APPROVAL)
        write(path, volume, notes)

    monkeypatch.setattr(store, "write_volume", approve_meanwhile)
    submit(2)
    assert state_of(workspace) == REPLACED


def test_a_label_that_is_replaced_while_it_is_read_is_read_again(workspace, submit, monkeypatch):
    submit(1)
    read = store.read_label

    def replaced_meanwhile(*arguments, **options):
        monkeypatch.setattr(store, "read_label", read)
        half_old = read(*arguments, **options)
        submit(2)
        return half_old

    monkeypatch.setattr(store, "read_label", replaced_meanwhile)
    assert np.array_equal(workspace.labels.read(workspace.studies.view("p1").case).volume.voxels, classes(2))


def test_debris_is_cleared_only_when_nobody_else_has_the_workspace_open(workspace, studies):
    left = [workspace.scratch / "upload", unfinished(studies / "p1.nii"), unfinished(workspace.folder / "models/v")]
    for path in (*left, kept := studies / ".p1.nii.Xa3f9c"):
        path.touch()
    other = Workspace(studies)
    workspace.remove_leftovers()
    assert all(path.exists() for path in left)
    del other
    gc.collect()
    workspace.remove_leftovers()
    assert kept.exists() and not any(path.exists() for path in left)


def test_the_server_starts_on_a_full_disk_and_stores_new_ids_later(workspace, studies, fill_disk, monkeypatch):
    workspace.runs.record(TUMOR, Run())
    save_patient(studies)
    fill_disk()
    service = Service(workspace, ServerOptions())
    assert service.info()["datastore"]["total"] == 1
    assert service.info()["train_stats"]["tumor"]["status"] == "ERROR"
    monkeypatch.undo()
    workspace.studies.view("p1")
    assert workspace.database.read("SELECT id FROM case_ids") == [("p1",)]


def test_an_upload_that_fills_the_temporary_folder_is_told_so(workspace, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    client = TestClient(create_api(Service(workspace, ServerOptions()), dict), "http://localhost", client=("::1", 1))
    monkeypatch.setattr("tempfile.SpooledTemporaryFile.rollover", no_room)
    response = client.put("/datastore/image", files={"file": ("scan.nii", bytes(2 << 20))})
    assert response.status_code == 507 and "disk is full" in response.text


def test_a_run_goes_on_while_its_progress_finds_no_room(workspace, studies, train, fill_disk, monkeypatch):
    save_vessels(studies, "p1", 1)
    connect = Database._connect

    def report(run):
        if run.message == "Scoring the served version":
            fill_disk()
        elif run.message == "Scoring the new version":
            monkeypatch.setattr(Database, "_connect", connect)

    assert train(1, VESSEL, report=report).version == "v1"


def test_slices_from_a_colleague_leave_a_case_with_whoever_holds_it(workspace, submit):
    def handed_to(name):
        return Picker(workspace).pick("first", PickOptions(client_id=name)).view

    assert handed_to("annotator1")
    submit(2, checked_slices=[3])
    assert not handed_to("annotator3")
    submit(1, checked_slices=[4])
    assert handed_to("annotator3")


def test_info_is_fresh_on_an_idle_server_and_does_not_wait_on_a_busy_one(monkeypatch):
    free, counts, busy = threading.Event(), iter(range(1, 9)), []
    answers = info_cache.InfoCache(lambda: {"count": free.wait(10) and next(counts)}, lambda: bool(busy))
    monkeypatch.setattr(info_cache, "REST_SECONDS", 0)

    async def asked():
        free.set()
        assert [await answers.get(), await answers.get()] == [{"count": 1}, {"count": 2}]
        free.clear()
        busy.append(True)
        assert await answers.get() == {"count": 2}
        monkeypatch.setattr(info_cache, "OLDEST_SECONDS", 0)
        free.set()
        assert (await answers.get())["count"] > 2

    asyncio.run(asked())
