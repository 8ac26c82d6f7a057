"""Sending results to a real Orthanc: from the command, from the page, and by itself."""

import io
import json
import shutil
import subprocess

import numpy as np
import pydicom
import pytest

from data_support import submit
from dicom_support import by_class, save_dicom_tumor, save_seg
from dicom_writer import write_study
from harness import Server
from orthanc import Orthanc
from support import AFFINE, itk_voxels, noise, wait_for
from vessel_tumor.errors import ArchiveFault, Refusal
from vessel_tumor.inference.drafts import Drafter
from vessel_tumor.options import ServerOptions
from vessel_tumor.reporting.sending import SENT, send_seg
from vessel_tumor.server.background.auto_sending import AutoSending
from vessel_tumor.store.archive import dicomweb, mirror
from vessel_tumor.store.labels.seg_labels import label_of_seg, seg_in
from vessel_tumor.store.workspace import Workspace

AT_ONCE = ServerOptions(auto_send=True, send_minutes=1e-9)


@pytest.fixture
def pacs(archive_programs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(mirror, "FRESH_SECONDS", 0)
    with Orthanc(tmp_path / "orthanc") as orthanc:
        yield orthanc


def add_study(pacs, folder, sequences=("flair",), **tags):
    study, _, label = save_dicom_tumor(folder, 1, sequences, shape=(32, 32, 16), **tags)
    pacs.store(folder)
    return study, label


def stored_segs(pacs):
    return [pydicom.dcmread(io.BytesIO(pacs.request("GET", f"/instances/{one}/file").content)) for one in pacs.segs()]


def notes_of_missing(seg):
    return next(line for line in seg.ImageComments.splitlines() if line.startswith("Segmented without"))


def labelled(workspace):
    workspace.catch_up()
    return workspace.labels.finished(workspace.studies.refresh().cases)


def test_the_command_sends_a_mask_once_and_it_is_nobodys_label(pacs, run, tmp_path):
    study, _ = add_study(pacs, tmp_path / "in", ["t2", "flair"])
    command = ("segment", pacs.url, "--model", "tumor", "--output", tmp_path / "out", "--also", "none", "--send")
    first, second = (json.loads(run(*command)) for _ in range(2))
    (seg,) = stored_segs(pacs)
    assert first["sent"] == {"SeriesInstanceUID": seg.SeriesInstanceUID, "already_there": False}
    assert second["sent"] == first["sent"] | {"already_there": True}
    assert first["notices"][0]["text"] in seg.ImageComments and seg.SeriesDescription.endswith("(with warnings)")
    seg.save_as(sent := tmp_path / "sent.dcm")
    if shutil.which("dciodvfy"):
        assert "Error" not in subprocess.run(["dciodvfy", sent], capture_output=True, text=True).stderr

    elsewhere = Workspace(pacs.url, tmp_path / "elsewhere")
    case, mask = elsewhere.studies.view(study).case, itk_voxels(first["output"])
    assert mask.any() and np.array_equal(label_of_seg(case, seg_in(sent)).volume.voxels > 0, mask > 0)
    # Nor does it count once a viewer has saved it as a person's, or an archive has given it other UIDs.
    voxels = label_of_seg(case, seg_in(sent)).volume.voxels
    seg.SeriesInstanceUID, seg.SOPInstanceUID = "1.2.3", "1.2.3.4"
    seg.save_as(sent)
    pacs.store(sent, save_seg(tmp_path / "resaved.dcm", tmp_path / "in/flair", {"whole_tumor": voxels > 0}))
    assert not labelled(elsewhere) and len(elsewhere.archive.corrections.refusals()) == 3
    pacs.store(save_seg(tmp_path / "corrected.dcm", tmp_path / "in/flair", {"whole_tumor": voxels[::-1] > 0}))
    assert labelled(elsewhere) == {study}


def test_what_cannot_be_sent_is_said_and_its_files_stay(pacs, run, tmp_path, monkeypatch):
    _, label = add_study(pacs, tmp_path / "in")
    options = ("--model", "tumor", "--send", "--output", tmp_path / "mask.dcm")
    assert "Give its address" in run("segment", tmp_path / "in", *options, status=1)
    monkeypatch.setenv("MONAI_LABEL_STOW_PREFIX", "wrong")
    assert "Not sent" in run("segment", pacs.url, *options, status=1) and (tmp_path / "mask.dcm").exists()
    drawn = save_seg(tmp_path / "drawn.dcm", tmp_path / "in/flair", by_class(label.voxels))
    with pytest.raises(Refusal, match="Only a model's mask"):
        send_seg(Workspace(pacs.url), drawn, {})
    pacs.request("DELETE", f"/patients/{pacs.request('GET', '/patients').json()[0]}")
    with pytest.raises(Refusal, match="does not hold the scan"):
        send_seg(Workspace(pacs.url), tmp_path / "mask.dcm", {"notices": [], "notes": []})


def test_new_studies_are_sent_once_through_restarts_and_outages(pacs, tmp_path, monkeypatch):
    workspace = Workspace(pacs.url)

    def started(options=AT_ONCE, on=workspace):
        return AutoSending(on, Drafter(on), options)

    def rounds(sending, count=2, on=workspace):
        for _ in range(count):
            on.catch_up()
            sending.work()
        return sorted(seg.StudyInstanceUID for seg in stored_segs(pacs))

    add_study(pacs, tmp_path / "old", study_uid="1.1")
    sending, other = started(), Workspace(pacs.url, tmp_path / "elsewhere")
    pacs.cut_after = 0
    with pytest.raises(ArchiveFault):
        sending.work()
    pacs.cut_after = None
    assert rounds(sending) == rounds(started(on=other), on=other) == []

    # It is still arriving when its time comes. Another has no sequence that a lesion can be found in.
    add_study(pacs, tmp_path / "new", ["t2"], study_uid="1.2")
    write_study(tmp_path / "unusable", {"t1": (noise(), AFFINE)}, study_uid="1.0")
    pacs.store(tmp_path / "unusable")
    assert rounds(started(ServerOptions(auto_send=True))) == rounds(sending, 1) == []
    add_study(pacs, tmp_path / "more", study_uid="1.2")
    sending.work()
    with monkeypatch.context() as failing:
        failing.setenv("MONAI_LABEL_STOW_PREFIX", "wrong")
        assert rounds(sending) == []
    assert rounds(sending, 1) == ["1.2"] and "FLAIR" not in notes_of_missing(*stored_segs(pacs))
    told = [(entry.subject, entry.outcome) for entry in workspace.audit.latest(9) if entry.action == SENT]
    assert told == [("1.0", "refused"), ("1.2", "done")]

    # Another server on this archive would make another mask by now.
    add_study(pacs, tmp_path / "late", ["t1c"], study_uid="1.2")
    assert rounds(started(on=other), on=other) == ["1.2"] and not labelled(other)
    pacs.request("DELETE", f"/instances/{pacs.segs()[0]}")
    add_study(pacs, tmp_path / "while-stopped", study_uid="1.3")
    assert rounds(started()) == ["1.3"]

    started(ServerOptions()).start()
    add_study(pacs, tmp_path / "while-off", study_uid="1.4")
    monkeypatch.setenv(dicomweb.SEARCH_FILTER, '{"StudyInstanceUID": "1.3"}')
    assert rounds(started()) == ["1.3"]
    monkeypatch.delenv(dicomweb.SEARCH_FILTER)
    assert rounds(started()) == ["1.3"]


def test_a_folder_has_no_archive_to_send_to(workspace):
    with pytest.raises(Refusal, match="not a DICOMweb archive"):
        AutoSending(workspace, Drafter(workspace), AT_ONCE)


def test_the_server_sends_the_pages_result_and_a_new_study(pacs, tmp_path):
    old, label = add_study(pacs, tmp_path / "old", PatientName="Secret^Name")
    workspace = Workspace(pacs.url)
    AutoSending(workspace, Drafter(workspace), AT_ONCE).work()
    new, _ = add_study(pacs, tmp_path / "new")
    with Server(pacs.url, tmp_path / "client", auto_send="on", send_minutes="0.01", auto_train="off") as server:
        result = server.request("POST", "/app/results", params={"case": old}).json()["id"]
        pacs.cut_after = 0
        assert server.request("POST", f"/app/results/{result}/send").status_code == 502
        pacs.cut_after = None
        replies = [server.request("POST", f"/app/results/{result}/send").json() for _ in range(2)]
        assert [reply["already_there"] for reply in replies] == [False, True]
        upload = server.request("POST", "/app/uploads").json()["id"]
        files = [("files", (path.name, path.read_bytes())) for path in (tmp_path / "old").rglob("*") if path.is_file()]
        server.request("POST", f"/app/uploads/{upload}", files=files)
        copy = server.request("POST", "/app/results", params={"upload": upload}).json()["id"]
        assert "your own files" in server.request("POST", f"/app/results/{copy}/send").json()["detail"]
        wait_for(lambda: len(pacs.segs()) == 2)
        assert {seg.StudyInstanceUID for seg in stored_segs(pacs)} == {old, new}
    assert not labelled(workspace) and "Secret" not in server.log.read_text()
    submit(workspace, old, label)
    assert labelled(workspace) == {old}
