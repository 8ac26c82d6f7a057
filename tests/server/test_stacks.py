"""A folder's cases over DICOMweb, read back with pydicom."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import nibabel as nib
import numpy as np
import pytest
from fastapi.testclient import TestClient
from nibabel.affines import apply_affine
from pydicom import Dataset, dcmread
from pydicom.uid import UID

from data_support import contents, submit
from dicom_writer import write_study
from harness import PASSWORD
from ohif_support import random_placement
from support import ORIENTATIONS, SEQUENCES, noise, save, save_patient, save_vessels, wait_for
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.inference import turns
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.accounts.roles import Role
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR

ROOT = "/ohif/dicomweb/studies"


def client_of(workspace):
    api = create_api(Service(workspace, ServerOptions()), dict)
    return TestClient(api, "http://localhost", client=("127.0.0.1", 1), follow_redirects=False)


@pytest.fixture
def client(workspace):
    return client_of(workspace)


def link_of(client, case):
    """The study and the series that the web page's link opens."""
    query = parse_qs(urlsplit(client.get("/ohif/", params={"case": case}).headers["location"]).query)
    return query["StudyInstanceUIDs"][0], query["initialSeriesInstanceUID"][0]


def slices_of(client, study, series):
    found = map(Dataset.from_json, client.get(f"{ROOT}/{study}/metadata").json())
    return [one for one in found if one.SeriesInstanceUID == series]


def frame_of(client, one):
    place = f"{one.StudyInstanceUID}/series/{one.SeriesInstanceUID}/instances/{one.SOPInstanceUID}"
    return client.get(f"{ROOT}/{place}/frames/1")


def pixels_and_places(client, slices):
    """Each pixel's value, and where DICOM's equation for the image plane puts it, in RAS."""
    values, places = [], []
    for one in slices:
        values.append(np.frombuffer(frame_of(client, one).content, "<i2"))
        rows, columns = np.indices((one.Rows, one.Columns)).reshape(2, -1, 1)
        along, down = np.reshape(one.ImageOrientationPatient, (2, 3))
        offsets = columns * along * one.PixelSpacing[1] + rows * down * one.PixelSpacing[0]
        places.append((offsets + np.array(one.ImagePositionPatient)) * [-1, -1, 1])
    return np.concatenate(values), np.concatenate(places)


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", "dicom"])
def test_every_voxel_is_sent_once_and_at_its_place_in_the_patient(studies, client, extension):
    random = np.random.default_rng(0)
    for number, orientation in list(enumerate(ORIENTATIONS))[:: 1 if extension == ".nii.gz" else 7]:
        scan = random_placement(random, orientation)(noise(number, (5, 4, 3)))
        voxels, case = np.asanyarray(scan.dataobj), f"p{number}_tof"
        if extension == "dicom":
            case = write_study(studies / case, {"tof": (voxels, scan.affine)})[0] + "_tof"
        else:
            save(studies / f"{case}{extension}", voxels, scan.affine)
        slices = slices_of(client, *link_of(client, case))
        values, places = pixels_and_places(client, slices)
        indices = apply_affine(np.linalg.inv(scan.affine), places)
        assert np.abs(indices - indices.round()).max() < 0.01
        indices = indices.round().astype(int)
        assert sorted(map(tuple, indices)) == list(np.ndindex(scan.shape))
        assert np.corrcoef(values, voxels[tuple(indices.T)])[0, 1] > 0.9999
        # The file's own slices, which are those that the server suggests.
        assert not np.ptp(indices[:, 2].reshape(len(slices), -1), axis=1).any()
        if extension != "dicom":
            along, down = np.reshape(slices[0].ImageOrientationPatient, (2, 3))
            axes = nib.aff2axcodes(
                nib.affines.from_matvec(np.c_[along, down, np.cross(along, down)] * [[-1], [-1], [1]])
            )
            assert "".join(axes[:2]) in ("LP", "LI", "PI")


def test_sequences_that_lie_alike_are_not_copied_and_a_case_opens_where_its_label_lies(studies, workspace, client):
    for name in SEQUENCES:
        save(studies / f"p1_{name}.nii.gz", noise(), orientation=ORIENTATIONS[9] if name == "t2" else None)
    before = contents(studies)
    study, series = link_of(client, "p1")
    names = client.get("/ohif/series.json", params={"study": study}).json()
    assert names[series]["image"] == "p1@t1c"
    registered = client.get("/ohif/registered.json", params={"image": "p1@t1c"}).json()
    assert sorted(registered["images"]) == sorted(one["image"] for one in names.values())
    ((copy, original),) = registered["copies"].items()
    assert original == "p1@t2"
    own, copied = slices_of(client, study, series), slices_of(client, registered["study"], copy)
    assert all(map(np.array_equal, pixels_and_places(client, own), pixels_and_places(client, copied)))

    grid = workspace.studies.view("p1@flair").grid
    label = Volume((noise(1) > 190).astype(np.uint8), Grid(grid.shape, grid.affine))
    submit(workspace, "p1@flair", label, label_info=[{"name": "edema"}])
    assert names[link_of(client, "p1")[1]]["image"] == "p1@flair"
    assert before.items() <= contents(studies).items()


def test_a_slice_of_a_replaced_scan_is_refused_and_the_new_one_sent(studies, client):
    save(studies / "p1_tof.nii.gz")
    study, series = link_of(client, "p1_tof")
    first = slices_of(client, study, series)[0]
    old = frame_of(client, first).content
    save(studies / "p1_tof.nii.gz", noise(1))
    assert link_of(client, "p1_tof") == (study, series)
    assert "has changed" in frame_of(client, first).json()["detail"]
    assert frame_of(client, slices_of(client, study, series)[0]).content != old


def test_any_replaced_file_of_a_dicom_series_is_sent_anew(studies, client):
    case = write_study(studies / "export", {"tof": (noise(shape=(5, 4, 3)), np.eye(4))})[0] + "_tof"
    seen = set()
    for path in (None, *(studies / "export/tof").iterdir()):
        if path:
            image = dcmread(path)
            image.PixelData = image.pixel_array[::-1].tobytes()
            image.save_as(path)
        seen.add(pixels_and_places(client, slices_of(client, *link_of(client, case)))[0].tobytes())
    assert len(seen) == 4


def test_the_list_is_searched_by_id_and_state_and_names_no_patient(studies, client):
    save_patient(studies)
    save_vessels(studies, "v2_tof", 0, shape=(16, 16, 16))
    uid, _ = write_study(studies / "export", {"tof": (noise(), np.eye(4))})

    def listed(**query):
        found = map(Dataset.from_json, client.get(ROOT, params=query).json())
        return {str(one.PatientName): one.StudyDescription for one in found}

    assert listed() == {uid: "vessel, to label", "p1": "tumor, to label", "v2_tof": "vessel, labelled"}
    assert [*listed(PatientName="V2"), *listed(StudyDescription="tumor"), *listed(offset=2)] == [
        "v2_tof",
        "p1",
        "v2_tof",
    ]
    assert "Phantom" not in client.get(f"{ROOT}/{link_of(client, f'{uid}_tof')[0]}/metadata").text


def test_what_is_not_there_is_refused_and_nothing_is_stored(studies, client, tmp_path):
    save(studies / "p1_tof.nii.gz")
    study, series = link_of(client, "p1_tof")
    one = slices_of(client, study, series)[-1]
    one.SOPInstanceUID += "0"
    assert frame_of(client, one).status_code == 404
    for other in ("1.2.3", "x", "-1", "9" * 5000, study + "1"):
        assert client.get(f"{ROOT}/{other}/metadata").status_code == 404
    assert "no case 'p2'" in client.get("/ohif/?case=p2").json()["detail"]
    assert client.post(ROOT).status_code == 405
    # A browser keeps unsaved work by the study's UID.
    elsewhere = save(tmp_path / "other" / "p1_tof.nii.gz").parent
    assert link_of(client_of(Workspace(elsewhere, starters=None)), "p1_tof")[0] != study


def test_a_look_at_a_scan_is_audited_under_its_case(studies, workspace):
    save(studies / "p1_tof.nii.gz")
    accounts = workspace.accounts
    token = accounts.new_token(accounts.add("admin1", Role.ADMIN, PASSWORD), "personal")
    client = client_of(workspace)
    client.headers["Authorization"] = f"Bearer {token}"
    pixels_and_places(client, slices_of(client, *link_of(client, "p1_tof")))
    trail = client.get("/audit/", params={"subject": "p1_tof"}).json()
    assert sorted(entry["action"] for entry in trail) == ["saw scan", "saw scan info"]


def test_every_uid_is_valid_however_long_the_cases_name(studies, client):
    case = "p1" + "ä" * 60
    for name, orientation in (("flair", None), ("t2", ORIENTATIONS[9])):
        save(studies / f"{case}_{name}.nii.gz", noise(), orientation=orientation)
    copies = client.get("/ohif/registered.json", params={"image": case}).json()["study"]
    for study in (link_of(client, case)[0], copies):
        slices = client.get(f"{ROOT}/{study}/metadata").json()
        uids = [field["Value"][0] for one in slices for field in one.values() if field["vr"] == "UI"]
        assert study in uids and all(UID(uid).is_valid for uid in uids)


def test_a_registration_is_refused_while_the_queue_is_full(studies, client, monkeypatch):
    save_patient(studies)
    monkeypatch.setattr(turns, "MOST_WAITING", 1)
    with turns.segmentation_slot():
        assert client.get("/ohif/registered.json", params={"image": "p1"}).status_code == 429


@pytest.fixture
def copied_slice(studies, client):
    """A slice of a T2's copy on the voxels of its FLAIR."""
    for name, orientation in (("flair", None), ("t2", ORIENTATIONS[9])):
        save(studies / f"p1_{name}.nii.gz", noise(), orientation=orientation)
    registered = client.get("/ohif/registered.json", params={"image": "p1"}).json()
    return slices_of(client, registered["study"], *registered["copies"])[0]


def test_an_expired_copy_waits_its_turn_and_holds_up_no_registration_before_it(workspace, client, copied_slice):
    pixels = frame_of(client, copied_slice).content
    shutil.rmtree(workspace.folder / "views")
    with ThreadPoolExecutor() as pool:
        with turns.segmentation_slot():
            registration = pool.submit(client.get, "/ohif/registered.json", params={"image": "p1"})
            wait_for(lambda: len(turns._queue) == 2)
            frame = pool.submit(frame_of, client, copied_slice)
            wait_for(lambda: frame.done() or len(turns._queue) == 3)
            assert not frame.done()
        assert registration.result().status_code == 200 and frame.result().content == pixels


def test_a_copy_is_made_anew_when_its_task_starts_or_stops_registering(workspace, client, copied_slice):
    workspace.tasks.folder.mkdir(exist_ok=True)
    workspace.tasks.path_of("tumor").write_text(TUMOR.text.replace("register = true", "register = false"))
    assert client.get("/ohif/registered.json", params={"image": "p1"}).json()["study"] != copied_slice.StudyInstanceUID
    assert "has changed" in frame_of(client, copied_slice).json()["detail"]
