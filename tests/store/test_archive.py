"""A real Orthanc as the studies."""

import io
import itertools
import json
import shutil

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest

from data_support import submit
from dicom_support import as_slicer_exports, by_class, save_dicom_tumor, save_label_map, save_seg, without_references
from dicom_writer import write_series, write_study
from harness import Server, dice
from orthanc import Orthanc
from support import AFFINE, noise, save, wait_for
from vessel_tumor.active_learning.next_case import Picker
from vessel_tumor.admin.demo import vessel_phantom
from vessel_tumor.annotation.submit import submit_label
from vessel_tumor.annotation.viewer_state import ViewerState
from vessel_tumor.errors import ArchiveFault, Refusal
from vessel_tumor.imaging.dicom.seg_writer import write_seg
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.options import PickOptions
from vessel_tumor.store.archive import dicomweb, listing
from vessel_tumor.store.archive import mirror as archives
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR

SMALL = {"shape": (16, 18, 12)}


@pytest.fixture(scope="module")
def running(archive_programs, tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        Orthanc(tmp_path_factory.mktemp("orthanc"), ("annotator", "word-17")) as one,
    ):
        patch.setenv("MONAI_LABEL_DICOMWEB_USERNAME", one.login[0])
        patch.setenv("MONAI_LABEL_DICOMWEB_PASSWORD", one.login[1])
        yield one


@pytest.fixture
def pacs(running, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(archives, "FRESH_SECONDS", 0)
    running.cut_after = None
    for patient in running.request("GET", "/patients").json():
        running.request("DELETE", f"/patients/{patient}")
    return running


def listed(pacs):
    workspace = Workspace(pacs.url)
    workspace.catch_up()
    return workspace


def label_of(workspace, study, grid):
    workspace.catch_up()
    return resampled(workspace.labels.read(workspace.studies.view(study).case).volume, grid, labels=True).voxels


def test_mr_is_listed_page_by_page_without_fetching_it(pacs, tmp_path, monkeypatch):
    ask = dicomweb.DicomWeb.matches
    # As an archive that gives two matches at a time, however many are asked for.
    monkeypatch.setattr(dicomweb.DicomWeb, "matches", lambda *request: ask(*request)[:2])
    monkeypatch.setenv("MONAI_LABEL_DICOMWEB_SEARCH_FILTER", '{"Modality": "CT"}')
    first, series, _ = save_dicom_tumor(tmp_path / "in/a", 1, **SMALL)
    second, _, _ = save_dicom_tumor(tmp_path / "in/b", 2, ["t2"], enhanced=True, **SMALL)
    write_series(tmp_path / "in/c", noise(), AFFINE, "TOF", study_uid="1.2.3", Modality="CT")
    unused = write_series(tmp_path / "in/d", noise(), AFFINE, "DWI", study_uid=first, number=8)
    pacs.store(tmp_path / "in")
    workspace = listed(pacs)
    assert workspace.folder.is_relative_to(tmp_path / "data") and workspace.folder != Workspace(f"{pacs.url}2").folder
    assert workspace.studies.catalog.cases.keys() == {first, second}
    assert not list(workspace.folder.rglob("*.zip"))

    view = workspace.studies.view(series["t2"])
    assert view.sequence == "t2" and len(view.case.read()) == 4
    assert len(list(workspace.folder.rglob("*.zip"))) == 4
    with pytest.raises(Refusal, match=r"series 8 \(DWI\)"):
        workspace.studies.view(unused)
    workspace.studies.choose_series(unused, "tof=8")
    assert workspace.studies.view(unused).read().voxels.shape == noise().shape


def save_two_kinds(folder, study, other, order):
    """Writes a T2 whose series also holds an image with the `other` tags at each position. Returns its voxels."""
    voxels, timing = noise(1, (6, 6, 6)), {"ScanningSequence": "SE", "RepetitionTime": 4000, "EchoTime": 100}
    for kind, (values, tags) in enumerate([(voxels, timing), (voxels // 2, timing | other)]):
        write_series(folder / str(kind), values, AFFINE, "pd+t2_tse", study_uid=study, series_uid=f"{study}.1", **tags)
    images = [sorted((folder / kind).iterdir()) for kind in "01"]
    return voxels, [images[int(kind)].pop() for kind in order]


def test_a_series_is_listed_by_its_usable_images_wherever_they_lie(pacs, tmp_path):
    others = [{"EchoTime": 12}, {"ImageType": ["ORIGINAL", "PRIMARY", "P"]}]
    layouts = itertools.product(others, ["01" * 6, "10" * 6, "000111111000"])
    for number, (other, order) in enumerate(layouts):
        voxels, files = save_two_kinds(tmp_path / str(number), f"1.2.{number}", other, order)
        pacs.store(*files)
    workspace = listed(pacs)
    cases = workspace.studies.catalog.cases
    assert {name: list(case.sequences) for name, case in cases.items()} == {f"1.2.{at}": ["t2"] for at in range(6)}
    assert workspace.studies.view("1.2.0").read().voxels.sum() == voxels.sum()


def test_a_series_that_another_reader_passed_over_is_looked_into_again(pacs, tmp_path, monkeypatch):
    study, _, _ = save_dicom_tumor(tmp_path / "in", 1, ["t2"], shape=(8, 8, 8))
    pacs.store(tmp_path / "in")
    with monkeypatch.context() as earlier:
        earlier.setattr(archives, "RECORD_VERSION", 0)
        earlier.setattr(listing, "identify", lambda _: ("unknown", "It is odd."))
        assert not listed(pacs).studies.catalog.cases
    assert list(listed(pacs).studies.catalog.cases) == [study]


def test_malformed_numbers_in_unused_tags_hide_nothing(pacs, tmp_path, monkeypatch):
    study, _, _ = save_dicom_tumor(tmp_path / "in", 1, ["flair"], shape=(8, 8, 8), PatientWeight="77.25")
    for path in (tmp_path / "in/flair").iterdir():
        path.write_bytes(path.read_bytes().replace(b"77.25", b"77,25"))
    pacs.store(tmp_path / "in")
    ask = dicomweb.DicomWeb.matches
    # As archives that pass on whatever a file holds.
    odd = {
        "00101030": {"vr": "DS", "Value": ["77,25"]},
        "00201209": {"vr": "IS", "Value": ["many"]},
        "00200011": {"vr": "IS", "Value": [1e30]},
        "00081140": {"vr": "SQ", "Value": [{"00081160": {"vr": "IS", "Value": ["x"]}}]},
    }
    monkeypatch.setattr(dicomweb.DicomWeb, "matches", lambda *request: [match | odd for match in ask(*request)])
    workspace = listed(pacs)
    assert list(workspace.studies.catalog.cases) == [study]
    assert workspace.studies.view(study).read().voxels.shape == (8, 8, 8)


def test_an_archive_without_instance_counts_is_not_counted_every_round(pacs, tmp_path, monkeypatch):
    ask, paths = dicomweb.DicomWeb.matches, []

    def without_counts(client, service, path, keys=None):
        paths.append(path)
        return [match | {"00201209": {"vr": "IS"}} for match in ask(client, service, path, keys)]

    def counts():
        workspace.catch_up()
        return sorted(count for (count,) in workspace.database.read("SELECT instances FROM archive_series"))

    monkeypatch.setattr(dicomweb.DicomWeb, "matches", without_counts)
    monkeypatch.setattr(listing, "RECOUNTS_PER_ROUND", 1)
    for study in "123":
        write_series(tmp_path / study, noise(0, (6, 6, 4)), AFFINE, "FLAIR", study_uid=f"1.2.{study}")
        pacs.store(*sorted((tmp_path / study).iterdir())[1:])
    workspace = listed(pacs)
    pacs.store(*(tmp_path / study for study in "123"))
    paths.clear()
    assert counts() == [3, 3, 3] and set(paths) == {"series"}
    assert workspace.studies.view("1.2.1").grid.shape == (6, 6, 4)
    monkeypatch.setattr(listing, "RECOUNT_SECONDS", 0)
    assert (counts(), counts()) == ([3, 4, 4], [4, 4, 4])


def test_slabs_in_an_archive_are_joined_and_their_label_is_stored_there(pacs, tmp_path):
    scan = noise(0, (8, 8, 12))
    for start in (0, 4, 8):
        affine = AFFINE @ nib.affines.from_matvec(np.eye(3), (0, 0, start))
        write_series(tmp_path / "in", scan[..., start : start + 4], affine, "TOF", study_uid="1.2.3", number=start + 1)
    pacs.store(tmp_path / "in")
    workspace, vessels = listed(pacs), (scan > np.median(scan)).astype(np.uint8)
    file = save(tmp_path / "label.nii.gz", vessels, AFFINE)
    assert submit_label(workspace, workspace.studies.view("1.2.3_tof"), file, "final", {}) == ("final", [])
    elsewhere = Workspace(pacs.url, tmp_path / "elsewhere")
    assert np.array_equal(label_of(elsewhere, "1.2.3_tof", Grid(scan.shape, AFFINE)), vessels)


def test_other_tools_segmentations_are_imported(pacs, tmp_path):
    study, _, label = save_dicom_tumor(tmp_path / "in", 1, ["flair"], **SMALL)
    truth, source, path = label.voxels, tmp_path / "in/flair", tmp_path / "seg.dcm"
    pacs.store(tmp_path / "in", without_references(save_seg(path, source, by_class(truth), date="20240101")))
    workspace = listed(pacs)
    assert np.array_equal(label_of(workspace, study, label.grid), truth)
    pacs.store(save_label_map(path, source, truth[::-1]))
    assert np.array_equal(label_of(workspace, study, label.grid), truth[::-1])

    series = workspace.studies.view(study).source.series
    write_seg(path, resampled(label, series.grid, labels=True).voxels, series, TUMOR, TUMOR.labels, model_version="v1")
    name = pydicom.dcmread(path).SegmentSequence[0].SegmentAlgorithmName
    pacs.store(path, as_slicer_exports(tmp_path / "same.dcm", source, by_class(truth), name, date="20240401"))
    assert np.array_equal(label_of(workspace, study, label.grid), truth[::-1])
    pacs.store(as_slicer_exports(path, source, {"edema": truth > 0}, name, date="20240402"))
    assert np.array_equal(label_of(workspace, study, label.grid), 2 * (truth > 0))


def test_a_wrong_login_or_address_is_named(pacs, monkeypatch, run):
    assert "MONAI_LABEL_DICOMWEB_USERNAME" in run("check", pacs.url.replace("//", "//a:b@"), status=1)
    assert "404" in run("check", f"{pacs.address}/wrong", status=1)
    monkeypatch.setenv("MONAI_LABEL_DICOMWEB_PASSWORD", "wrong")
    assert "refused the login" in run("check", pacs.url, status=1)


def test_a_failing_archive_leaves_no_half_case_and_loses_no_label(pacs, tmp_path):
    study, series, label = save_dicom_tumor(tmp_path / "in", 1, ["flair"], shape=(8, 8, 8))
    _, _, label = save_dicom_tumor(tmp_path / "in", 1, ["t2"], study_uid=study, shape=(96, 96, 12))
    pacs.store(tmp_path / "in")
    workspace = listed(pacs)
    # First nothing passes, then only the small series.
    for pacs.cut_after in (0, 100_000):
        with pytest.raises(ArchiveFault, match="cut the transfer"):
            workspace.studies.view(series["flair"])
        with pytest.raises(ArchiveFault):
            Picker(workspace).pick("first", PickOptions())
        assert not [path for path in (workspace.folder / "archive").rglob("*") if "zip" in path.name]
    pacs.cut_after = None
    assert list(Picker(workspace).pick("first", PickOptions()).view.case.read()) == ["flair", "t2"]

    pacs.cut_after = 0
    file = save(tmp_path / "label.nii.gz", label.voxels, label.grid.affine)
    assert "has no copy" in submit_label(workspace, workspace.studies.view(f"{study}@t2"), file, "final", {})[1][0]
    assert workspace.labels.finished(workspace.studies.catalog.cases) == {study}

    # The study's other case fails to come, which leaves this one usable.
    pacs.cut_after = None
    write_series(tmp_path / "tof", noise(0, (96, 96, 12)), AFFINE, "TOF", study_uid=study, number=7)
    pacs.store(tmp_path / "tof")
    pacs.cut_after = 100_000
    with pytest.raises(ArchiveFault):
        workspace.studies.view(f"{study}_tof")
    assert workspace.studies.view(series["flair"]).case.inputs == ["flair", "t2"]


def test_a_study_that_is_still_arriving_is_fetched_again(pacs, tmp_path):
    study, series, _ = save_dicom_tumor(tmp_path / "in", 1, ["flair", "t1c"], **SMALL)
    slices = sorted((tmp_path / "in/flair").iterdir(), key=lambda path: pydicom.dcmread(path).InstanceNumber)
    pacs.store(*slices[:5], *slices[6:])
    workspace = Workspace(pacs.url)
    assert "incomplete" in workspace.studies.view(series["flair"]).case.doubts[0]
    pacs.store(slices[5], tmp_path / "in/t1c")
    case = workspace.studies.view(study).case
    assert not case.doubts and list(case.sequences) == ["t1c", "flair"]
    assert len(list(workspace.folder.rglob("*.zip"))) == 2


def test_only_a_persons_newest_segmentation_counts(pacs, tmp_path, run):
    study, _, label = save_dicom_tumor(tmp_path / "in", 1, **SMALL)
    truth, source = label.voxels, tmp_path / "in/flair"

    def push(masks, **how):
        pacs.store(save_seg(tmp_path / "seg.dcm", source, masks, **how))

    # It arrives before the series that it was drawn on.
    pacs.store(tmp_path / "in/t2")
    push({"edema": truth == 2}, date="20240201")
    push(by_class(truth[::-1]), automatic=True, date="20250101")
    workspace = listed(pacs)
    assert not workspace.labels.finished(workspace.studies.catalog.cases)
    pacs.store(tmp_path / "in")
    assert np.array_equal(label_of(workspace, study, label.grid), 2 * (truth == 2))

    push(by_class(truth), date="20240301")
    push({"edema": truth > 0}, date="20240101")
    push({"Segment 1": truth > 0}, date="20240401")
    push(by_class(truth[::-1]), date="20250102")
    assert np.array_equal(label_of(workspace, study, label.grid), truth)
    report = run("check", pacs.url)
    assert (
        "1 labelled" in report
        and "'Segment 1' is not part" in report
        and "saved unchanged" in report
        and "dated before" in report
    )

    # A label from Slicer goes to the archive, and does not come back as a correction.
    file = save(tmp_path / "label.nii.gz", truth[:, ::-1], label.grid.affine)
    assert submit_label(workspace, workspace.studies.view(study), file, "final", {}) == ("final", [])
    assert np.array_equal(label_of(workspace, study, label.grid), truth[:, ::-1])
    assert len(workspace.labels.history(workspace.studies.view(study).case, "final")) == 3
    elsewhere = Workspace(pacs.url, tmp_path / "elsewhere")
    assert np.array_equal(label_of(elsewhere, study, label.grid), truth[:, ::-1])


def test_a_segmentation_from_the_archive_is_recorded_like_any_submission(pacs, tmp_path):
    study, _, label = save_dicom_tumor(tmp_path / "in", 1, ["flair"], **SMALL)
    pacs.store(tmp_path / "in")
    workspace, truth = listed(pacs), label.voxels
    outline = Volume(2 * (truth > 0).astype(np.uint8), label.grid)
    submit(workspace, study, outline, client_id="anna")
    case = workspace.studies.view(study).case
    ViewerState(workspace.mask_cache, case, "").show(outline, "flair", {"model_version": "v7"})
    workspace.reservations.take([study], "ben", 99)
    pacs.store(save_seg(tmp_path / "seg.dcm", tmp_path / "in/flair", by_class(truth), date="20990101"))
    record = listed(pacs).labels.records.get(study, "final")
    assert record.seg and record.draft["model_version"] == "v7"
    assert record.change["voxels"] == np.count_nonzero(truth != outline.voxels)
    assert [(one["annotator"], one["dice"]["whole_tumor"]) for one in record.agreement] == [("anna", 1)]
    assert not workspace.reservations.current()


def test_copies_make_room_but_labelled_studies_stay(pacs, tmp_path, monkeypatch):
    labelled, _, label = save_dicom_tumor(tmp_path / "in/a", 1, ["flair"], **SMALL)
    other, _, _ = save_dicom_tumor(tmp_path / "in/b", 2, ["flair"], **SMALL)
    pacs.store(tmp_path / "in", save_seg(tmp_path / "seg.dcm", tmp_path / "in/a/flair", by_class(label.voxels)))
    draft = save_seg(tmp_path / "draft.dcm", tmp_path / "in/b/flair", by_class(label.voxels), automatic=True)
    pacs.store(draft)
    workspace = listed(pacs)
    assert not workspace.studies.catalog.cases[other].fetched
    stamp = workspace.studies.view(other).case.stamp
    monkeypatch.setattr(archives, "MOST_UNLABELLED_BYTES", 1000)
    workspace.catch_up()
    cases = workspace.studies.refresh().cases
    assert cases[labelled].fetched and not cases[other].fetched and cases[other].stamp == stamp

    for series in pacs.request("POST", "/tools/find", json={"Level": "Series", "Query": {"Modality": "MR"}}).json():
        pacs.request("DELETE", f"/series/{series}")
    assert np.array_equal(label_of(workspace, labelled, label.grid), label.voxels)
    assert list(workspace.studies.catalog.cases) == [labelled]


def stow(server, file, **headers):
    body = b"--b\r\nContent-Type: application/dicom\r\n\r\n" + file + b"\r\n--b--"
    kind = {"Content-Type": 'multipart/related; type="application/dicom"; boundary="b"'}
    return server.request("POST", "/proxy/dicom/stow/studies", data=body, headers=kind | headers)


def test_the_server_on_an_archive(pacs, tmp_path):
    study, series, label = save_dicom_tumor(tmp_path / "in", 1, PatientName="Secret^Name")
    pacs.store(tmp_path / "in")
    with Server(pacs.url, tmp_path / "client") as server:
        scan, vessels = vessel_phantom(1, (48, 48, 48))
        later, _ = write_study(
            tmp_path / "later", {"tof": (scan.voxels, scan.grid.affine)}, PatientName="", PatientID=""
        )
        pacs.store(tmp_path / "later")
        sample = server.client.next_sample("random", {"model": "tumor"})
        assert (sample["StudyInstanceUID"], sample["SeriesInstanceUID"]) == (study, series["t1c"])
        assert nib.load(sample["path"]).shape == label.grid.shape

        def infer(image, output, **params):
            form = {"params": json.dumps(params)}
            return server.request("POST", "/infer/tumor", params={"image": image, "output": output}, data=form)

        # As OHIF asks: one series, the device as a list, and bare voxels back.
        reply = io.BytesIO(infer(series["flair"], "image", result_extension=".nrrd", device=["cpu"]).content)
        draft = nrrd.read_data(nrrd.read_header(reply), reply)
        assert dice(np.isin(draft, (1, 3)), np.isin(label.voxels, (1, 3))) > 0.5
        used = infer(series["flair"], "json").json()["series"]
        assert {name: one["SeriesInstanceUID"] for name, one in used.items()} == series
        assert infer("undefined", "image").status_code == infer("1.2.3.4", "image").status_code == 404

        # A draft does not count, whether it says what it is or not, until a person vouches for it.
        resaved = save_seg(tmp_path / "seg.dcm", tmp_path / "in/flair", by_class(draft)).read_bytes()
        for content in (infer(series["flair"], "dicom_seg").content, resaved):
            assert "draft" in stow(server, content).headers["X-Label-Refusal"]
        assert len(pacs.segs()) == 2 and server.client.info()["datastore"]["completed"] == 0
        assert "X-Label-Refusal" not in stow(server, resaved, **{"X-Label-Checked": "true"}).headers
        assert server.client.info()["datastore"]["completed"] == 1

        assert stow(server, next((tmp_path / "in/t2").iterdir()).read_bytes()).status_code == 422
        assert len(server.request("GET", f"/proxy/dicom/qido/studies/{study}/series?Modality=SEG").json()) == 2
        assert server.request("GET", "/proxy/dicom/qido/servers").status_code == 404

        wait_for(lambda: server.client.info()["datastore"]["total"] == 2)
        pacs.cut_after = 0
        down = server.request("POST", f"/infer/vessel?image={later}_tof")
        assert down.status_code == 502 and "cannot be reached" in down.json()["detail"]
        pacs.cut_after = None
        server.submit_like_slicer(f"{later}_tof", {"vessel": vessels.voxels > 0}, scan.grid.affine)
        assert len(pacs.segs()) == 3
        label_map = save_label_map(tmp_path / "map.dcm", tmp_path / "in/flair", label.voxels)
        stored = stow(server, label_map.read_bytes())
        assert stored.ok and "X-Label-Refusal" not in stored.headers and len(pacs.segs()) == 4

        zipped = shutil.make_archive(tmp_path / "upload", "zip", tmp_path / "in")
        _, result = server.client.infer("tumor", "", {"series": "t1=none"}, file=zipped)
        assert result["sequences"] == ["t1c", "flair", "t2"]
    log = server.log.read_text()
    assert "Secret" not in log and pacs.login[1] not in log


def test_a_patient_whom_the_archive_corrects_is_copied_again_once_and_keeps_the_label(pacs, tmp_path, monkeypatch):
    study, _, label = save_dicom_tumor(tmp_path / "in", 1, PatientName="Wröng^One", PatientID="7", **SMALL)
    pacs.store(tmp_path / "in")
    workspace, downloads, download = listed(pacs), [], dicomweb.DicomWeb.download
    file = save(tmp_path / "label.nii.gz", label.voxels, label.grid.affine)
    submit_label(workspace, workspace.studies.view(study), file, "final", {})
    # This fetches the SEG that the label became.
    workspace.catch_up()
    monkeypatch.setattr(dicomweb.DicomWeb, "download", lambda *request: downloads.append(download(*request)))
    assert "Wröng, One · ID 7" in Workspace(pacs.url).studies.view(study).case.title
    assert not downloads

    pacs.request("DELETE", f"/patients/{pacs.request('GET', '/patients').json()[0]}")
    for path in (tmp_path / "in").glob("*/IM*"):
        image = pydicom.dcmread(path)
        image.PatientName, image.PatientID = "Right^One", "8"
        image.save_as(path)
    pacs.store(tmp_path / "in")
    for _ in range(2):
        assert "Right, One · ID 8" in workspace.studies.view(study).case.title
        assert len(downloads) == 4
    assert np.array_equal(label_of(workspace, study, label.grid), label.voxels)
