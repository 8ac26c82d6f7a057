"""What the web page asks the server."""

import io
import os

import nibabel as nib
import numpy as np
import pydicom
import pytest
from fastapi.testclient import TestClient
from nibabel.affines import apply_affine

from data_support import judge, submit
from dicom_support import by_class, save_seg
from dicom_writer import write_series
from harness import PASSWORD
from page_support import PATIENT, PERSON, SMALL, add_version, box, save_visit
from support import ORIENTATIONS, save, save_patient, save_tumor, save_vessels, tilted
from vessel_tumor.admin import deletion
from vessel_tumor.admin.demo import tumor_phantom, vessel_phantom
from vessel_tumor.admin.patients import patient_of
from vessel_tumor.imaging.labels import Label
from vessel_tumor.options import ServerOptions
from vessel_tumor.reporting.dashboard import team_view
from vessel_tumor.reporting.sheet import Sheet
from vessel_tumor.server.api import create_api
from vessel_tumor.server.page_results import OpenedCase
from vessel_tumor.server.routes import page as page_routes
from vessel_tumor.server.service import Service
from vessel_tumor.store.accounts.roles import Role
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.cases.directory import angiogram_of
from vessel_tumor.store.workspace import FILES, Workspace
from vessel_tumor.tasks import TUMOR, VESSEL

EDEMA, VOXEL_ML = TUMOR.labels["edema"], 1.5**3 / 1000


@pytest.fixture
def workspace(studies):
    return Workspace(studies)


@pytest.fixture
def sign_in(workspace):
    api = create_api(Service(workspace, ServerOptions()), dict)

    def client(name, role=Role.CLINICIAN):
        token = workspace.accounts.new_token(workspace.accounts.add(name, role, PASSWORD), "personal")
        return TestClient(api, "http://localhost/app", headers={"Authorization": f"Bearer {token}"})

    return client


@pytest.fixture
def printed(monkeypatch):
    """Gives the text of the PDFs that were written since it was last called."""
    texts, draw = [], Sheet.text

    def record(self, left, text, *rest, **style):
        texts.append(text)
        draw(self, left, text, *rest, **style)

    def take():
        taken, texts[:] = " ".join(" ".join(texts).split()), []
        return taken

    monkeypatch.setattr(Sheet, "text", record)
    return take


def opened(client, path="/results", **params):
    reply = client.post(path, params=params)
    assert reply.status_code == 200, reply.text
    return reply.json()


def found(client, search):
    patients = client.post("/cases", json={"search": search}).json()["patients"]
    return [(one["person"], [case["title"] for case in one["cases"]]) for one in patients]


def image_at(client, address, folder):
    (folder / "got.nii.gz").write_bytes(client.get(address).content)
    return nib.as_closest_canonical(nib.load(folder / "got.nii.gz"))


def surface_at(client, address):
    """The corners of an MZ3 file's triangles."""
    content = client.get(address).content
    count = int.from_bytes(content[4:8], "little")
    faces = np.frombuffer(content, "<i4", 3 * count, 16).reshape(-1, 3)
    return np.frombuffer(content, "<f4", offset=16 + 12 * count).reshape(-1, 3)[faces].astype(float)


def test_a_result_is_one_mask_its_askers_own_and_audited(studies, workspace, sign_in, tmp_path):
    scan, _ = vessel_phantom(1, (64, 56, 48))
    save(studies / "angio1.nii.gz", scan.voxels, tilted(scan.grid.affine), ORIENTATIONS[29])
    own, other = sign_in("clinician1"), sign_in("admin1", Role.ADMIN)
    result = opened(own, case="angio1")
    address = f"/results/{result['id']}"
    workspace.versions.serve(VESSEL, add_version(workspace, VESSEL).id)
    save(studies / "angio1.nii.gz")
    image = image_at(own, f"{address}/files/result.nii.gz", tmp_path)
    mask = np.array(image.dataobj)
    assert result["volumes_ml"]["vessel"] == pytest.approx(mask.sum() * 0.6**3 / 1000, rel=1e-4) != 0
    assert np.array_equal(image_at(own, f"{address}/layers/mask.nii.gz", tmp_path).dataobj, mask)
    # The surface lies on the mask in the world, with its faces outward.
    corners, centres = surface_at(own, f"{address}/layers/class-1.mz3"), apply_affine(image.affine, np.argwhere(mask))
    assert np.allclose(corners.min(axis=(0, 1)), centres.min(axis=0), atol=0.35)
    assert np.allclose(corners.max(axis=(0, 1)), centres.max(axis=0), atol=0.35)
    assert np.linalg.det(corners).sum() / 6000 == pytest.approx(result["volumes_ml"]["vessel"], rel=0.2)
    assert "did not come as DICOM" in own.get(f"{address}/files/result.dcm").json()["detail"]
    assert {own.get(f"{address}/{kind}/facts.json").status_code for kind in ("files", "layers")} == {404}
    assert other.get(f"{address}/layers/mask.nii.gz").status_code == 404
    entries = workspace.audit.latest(20, "clinician1", "angio1", "")
    assert {entry.action for entry in entries} == {"segmented", "saw result", "downloaded result"}
    assert not (workspace.labels.all_info() or workspace.reservations.current() or [*studies.glob("labels/*/*")])
    assert "angio1_mask.seg.nrrd" in own.get(f"{address}/files/result.seg.nrrd").headers["content-disposition"]
    deletion.delete(workspace, patient_of(workspace, ["angio1"]), "admin1", own_files=False)
    assert own.get(f"{address}/layers/mask.nii.gz").status_code == 404


def test_patients_are_found_and_named_and_leave_no_trace(studies, workspace, sign_in, printed, caplog):
    later, _ = save_visit(studies / "a", "20260331")
    earlier, _ = save_visit(studies / "b", "20260115", study_uid="1.2.2026.3")
    save_visit(studies / "c", "20250101", PatientName="Other^One", PatientID="7")
    anonymous = [save_visit(studies / name, "", PatientName="Anonymous", PatientID="0")[0] for name in "de"]
    own = sign_in("clinician1")
    for search in ("phantom zwolf", "Phäntom^Zwölf", "PHÄNTOM,", "qz4711", "2026"):
        assert found(own, search) == [(PERSON, ["2026-01-15", "2026-03-31"])], search
    for search in ("2026-03", "20260331", later):
        assert found(own, search) == [(PERSON, ["2026-03-31"])], search
    assert [visits for _, visits in found(own, "anonymous")] == [["No date"]] * 2
    assert own.post("/cases", json={"search": "x" * 201}).status_code == 422

    result = opened(own, case=later)
    assert result["title"] == f"{PERSON} · study of 2026-03-31"
    report = printed()
    assert report.startswith(result["title"]) and "whole tumour only" in report
    assert "glioma" not in report.lower() and "_tumor" not in report + " ".join(result["remarks"])
    assert result["downloads"][0]["saved_as"] == "Phäntom_Zwölf_QZ4711_2026-03-31_tumor.pdf"
    assert len({opened(own, case=one)["downloads"][0]["saved_as"] for one in anonymous}) == 2

    def holders():
        files = [path for path in workspace.folder.rglob("*") if path.is_file()]
        return {path.relative_to(workspace.folder).parts[0] for path in files if b"QZ4711" in path.read_bytes()}

    assert holders() == {"page"} and "QZ4711" not in caplog.text
    deletion.delete(workspace, patient_of(workspace, [later, earlier]), "admin1", own_files=False)
    assert not holders() and not found(own, "qz4711")


def test_a_persons_label_is_measured_with_the_model_a_switch_away(studies, workspace, sign_in, printed, tmp_path):
    study, label = save_visit(studies / "a", "20260115")
    own = sign_in("clinician1")
    models = opened(own, case=study)
    drawn = box(SMALL, (4, 14), (4, 14), (4, 12), value=EDEMA)
    submit(workspace, study, label, voxels=drawn, client_id="annotator1")
    printed()
    result = opened(own, case=study)
    assert result["volumes_ml"]["whole_tumor"] == pytest.approx(800 * VOXEL_ML) != models["volumes_ml"]["whole_tumor"]
    assert result["origin"] == "label drawn by annotator1"
    assert all(words in report for report in [printed()] for words in (result["origin"], "2.7 ml"))
    files = f"/results/{result['id']}/files"
    assert np.array_equal(image_at(own, f"{files}/result.nii.gz", tmp_path).dataobj, drawn)
    seg = pydicom.dcmread(io.BytesIO(own.get(f"{files}/result.dcm").content))
    assert {segment.SegmentAlgorithmType for segment in seg.SegmentSequence} == {"MANUAL"}
    assert all("_label" in one["saved_as"] for one in result["downloads"])

    switched = opened(own, case=study, use="model")
    assert (switched["volumes_ml"], switched["has_label"]) == (models["volumes_ml"], True)
    assert "label of this case exists" in printed()
    chosen = opened(own, case=study, series="t1=none")
    assert (chosen["shows_label"], chosen["has_label"]) == (False, True) and "label of this case exists" in printed()
    judge(workspace, study, "flagged")
    assert opened(own, case=study)["id"] == models["id"]


def test_a_label_that_cannot_be_read_is_named_and_the_model_stands_in(studies, sign_in):
    label = save_tumor(studies, "p1", 1, labelled=False, shape=SMALL)
    save(studies / "p1_seg.nii.gz", 77 * (label.voxels > 0).astype(np.uint8) + label.voxels, label.grid.affine)
    result = opened(sign_in("clinician1"), case="p1")
    assert result["model_version"] and result["has_label"] and "cannot be used" in result["notes"][0]


def test_a_result_is_made_again_only_when_what_it_shows_has_changed(studies, workspace, sign_in, monkeypatch):
    label = save_vessels(studies, "angio1", 1, labelled=False, shape=SMALL)
    own, reads, read = sign_in("clinician1"), [], Case.read
    monkeypatch.setattr(Case, "read", lambda *given: reads.append(1) or read(*given))
    changes = (
        lambda: None,
        lambda: workspace.versions.serve(VESSEL, add_version(workspace, VESSEL).id),
        lambda: save_vessels(studies, "angio1", 2, labelled=False, shape=SMALL),
        lambda: submit(workspace, "angio1", label),
        lambda: submit(workspace, "angio1", label, voxels=box(SMALL, (3, 9), (3, 6), (3, 6))),
        lambda: judge(workspace, "angio1", "approved"),
    )
    made = set()
    for change in changes:
        change()
        reads.clear()
        made.add(first := opened(own, case="angio1")["id"])
        assert len(reads) == 1
        reads.clear()
        assert opened(own, case="angio1")["id"] == first and not reads
    assert len(made) == len(changes)


def test_a_result_is_not_used_again_if_its_label_changed_while_it_was_made(studies, workspace, sign_in, monkeypatch):
    def visit_once_approved(*given, **options):
        judge(workspace, "angio1", "approved")
        return visit(*given, **options)

    submit(workspace, "angio1", save_vessels(studies, "angio1", 1, labelled=False, shape=SMALL))
    judge(workspace, "angio1", "flagged")
    own, visit = sign_in("clinician1"), OpenedCase.visit
    with monkeypatch.context() as patch:
        patch.setattr(OpenedCase, "visit", visit_once_approved)
        assert opened(own, case="angio1")["shows_label"]
    judge(workspace, "angio1", "flagged")
    assert not opened(own, case="angio1")["shows_label"]


def test_a_deletion_while_a_result_is_made_is_named_and_leaves_nothing(studies, workspace, sign_in, monkeypatch):
    def visit_then_delete(*given, **options):
        made = visit(*given, **options)
        deletion.delete(workspace, patient_of(workspace, ["angio1"]), "admin1", own_files=False)
        return made

    save_vessels(studies, "angio1", 1, shape=SMALL)
    visit = OpenedCase.visit
    monkeypatch.setattr(OpenedCase, "visit", visit_then_delete)
    reply = sign_in("clinician1").post("/results", params={"case": "angio1"})
    assert reply.status_code == 409 and "patient is deleted" in reply.json()["detail"]
    assert not [*workspace.folder.glob("page/*/*")]


def test_a_name_that_the_font_lacks_leaves_the_id_and_the_date_in_the_report(studies, sign_in, printed):
    study, _ = save_visit(studies / "a", "20260115", PatientName="ทดสอบหุ่นจำลองทดสอบ^หุ่นจำลองทดสอบ")
    opened(sign_in("clinician1"), case=study)
    assert "ID QZ4711 · born 1970-01-01 · study of 2026-01-15" in printed()


def test_all_of_an_uploads_cases_are_listed(sign_in, tmp_path, monkeypatch):
    monkeypatch.setattr(page_routes, "MOST_LISTED", 2)
    own, content = sign_in("clinician1"), save(tmp_path / "scan.nii").read_bytes()
    upload = own.post("/uploads").json()["id"]
    own.post(f"/uploads/{upload}", files=[("files", (f"p{number}_flair.nii", content)) for number in range(3)])
    assert len(opened(own, upload=upload)["patients"]) == 3


@pytest.mark.parametrize("name", ["p1_seg.nii.gz", "seg.dcm"])
def test_a_label_among_an_uploads_files_is_named_as_unused(sign_in, tmp_path, name):
    folder = tmp_path / "dropped"
    if name == "seg.dcm":
        _, label = save_visit(folder, "20260115")
        save_seg(folder / name, folder / "flair", by_class(label.voxels))
    else:
        save_tumor(folder, "p1", 1, shape=SMALL)
    own = sign_in("clinician1")
    upload = own.post("/uploads").json()["id"]
    files = [("files", (path.name, path.read_bytes())) for path in folder.rglob("*") if path.is_file()]
    own.post(f"/uploads/{upload}", files=files)
    assert f"Not used: {name}: It is a label, and" in " ".join(opened(own, upload=upload)["remarks"])


def test_visits_are_compared_by_their_dates(studies, workspace, sign_in, printed):
    sides = {"20260331": 12, "20260115": 8, "20260601": 6}
    cases = []
    for date, side in sides.items():
        study, label = save_visit(studies / date, date, shape=(48, 52, 48))
        submit(workspace, study, label, voxels=box((48, 52, 48), (14, 14 + side), (20, 30), (20, 30), value=EDEMA))
        cases.append(study)
    own = sign_in("clinician1")
    changes = opened(own, "/comparisons", case=cases)
    (lesion,) = changes["lesions"]
    assert [visit["ml"] for visit in lesion["visits"]] == pytest.approx(np.array([800, 1200, 600]) * VOXEL_ML, 1e-3)
    assert (lesion["status"], changes["title"]) == ("shrunk", PERSON)
    report, rows = printed(), changes["table"]["rows"]
    assert report.startswith(PERSON) and " ".join(cell for row in rows for cell in row if cell) in report
    assert [row[:3] for row in rows[1:3]] == [
        ["· from its smallest", "at visit 1", "2.7 → 2.0"],
        ["· lesion 1", "shrunk", "2.7 → 2.0"],
    ]
    assert [day for day, *_ in changes["plots"][0]["lines"]["All"]] == [0, 75, 137]
    numbers = own.get(f"/results/{changes['id']}/files/changes.json")
    assert [visit["case"] for visit in numbers.json()["visits"]] == [cases[1], cases[0], cases[2]]
    assert opened(own, "/comparisons", case=cases)["id"] == changes["id"]
    own.get(f"/results/{changes['id']}/layers/linked.png")
    audited = workspace.audit.latest(20, "clinician1", "", "")
    for action in ("compared", "downloaded result", "saw result"):
        assert {entry.subject for entry in audited if entry.action == action} == {*cases}
    save_vessels(studies, "angio1", 1, shape=SMALL)
    for asked, status in ((cases[:1], 422), (cases * 3, 413), ([cases[0], "angio1"], 422), (["angio1"] * 2, 422)):
        assert own.post("/comparisons", params={"case": asked}).status_code == status
    deletion.delete(workspace, patient_of(workspace, cases[-1:]), "admin1", own_files=False)
    assert own.get(f"/results/{changes['id']}/files/changes.pdf").status_code == 404


def test_a_tumour_is_shown_with_its_own_studys_vessels(studies, workspace, sign_in, printed):
    study, label = save_visit(studies / "a", "20260115", ("flair", "tof"))
    alone, _ = save_visit(studies / "b", "20260331")
    submit(workspace, study, label, voxels=box(SMALL, (8, 14), (12, 20), (12, 20), value=EDEMA))
    submit(workspace, f"{study}_tof", label, voxels=box(SMALL, (18, 20), (15, 17), (2, 30)))
    own = sign_in("clinician1")
    result = opened(own, case=study, vessels=True)
    assert result["tables"]["Distance to the nearest artery"] == [["Whole tumour", "6.0 mm"]]
    assert "Whole tumour 6.0 mm" in printed()
    tumour, tree = (surface_at(own, f"/results/{result['id']}/layers/{name}.mz3") for name in ("class-2", "vessels"))
    assert tree[..., 0].min() - tumour[..., 0].max() == pytest.approx(6, abs=0.2)
    assert own.post("/results", params={"case": alone, "vessels": True}).status_code == 404


def test_files_are_one_study_only_if_they_are_named_alike(studies, workspace):
    for name in ("p1_visit1_", "p1_visit2_", "p2/", "p3/"):
        save_patient(studies, name, ["flair", "tof"] if name in ("p1_visit1_", "p2/") else ["flair"])
    catalog = workspace.studies.catalog
    pairs = {
        case.id: tree.sequences["tof"].path for case in catalog.cases.values() if (tree := angiogram_of(catalog, case))
    }
    assert pairs == {"p1_visit1": studies / "p1_visit1_tof.nii.gz", "p2": studies / "p2/tof.nii.gz"}


def test_a_tie_of_series_is_told_in_the_pages_words_and_settled_for_once(studies, workspace, sign_in):
    study, label = save_visit(studies / "a", "20260115")
    flair = tumor_phantom(2, SMALL)[0]["flair"].voxels
    timing = {"RepetitionTime": 9000, "EchoTime": 90, "InversionTime": 2500, "ScanningSequence": ["SE", "IR"]}
    write_series(studies / "b", flair, label.grid.affine, "flair", number=7, study_uid=study, **timing | PATIENT)
    own = sign_in("clinician1")
    assert opened(own, case=study, series="flair=7")["series"]["flair"]["SeriesNumber"] == 7
    refusal = own.post("/results", params={"case": study}).json()["detail"]
    assert "Choose with the field “DICOM series to use”" in refusal and "`" not in refusal


def test_uploads_stay_in_their_folder_within_limits_and_expire(workspace, sign_in, tmp_path, monkeypatch):
    def send(*names, by=None, content=b"x"):
        return (by or own).post(f"/uploads/{upload}", files=[("files", (name, content)) for name in names])

    own = sign_in("clinician1")
    upload = own.post("/uploads").json()["id"]
    sequences, label = tumor_phantom(1, SMALL)
    stacked = save(tmp_path / "4d.nii", np.stack([one.voxels for one in sequences.values()], -1), label.grid.affine)
    assert send("p1/4d.nii", "p1/.DS_Store", content=stacked.read_bytes()).status_code == 200
    for name in ("../x.nii", "/x.nii", "p1/4d.nii", "p1/4d.nii/x", "p1", "a/" * 20 + "x"):
        assert send(name).status_code == 422, name
    assert send("x.nii", by=sign_in("clinician2")).status_code == 404
    monkeypatch.setattr(page_routes, "PAGE", page_routes.PAGE._replace(files=2))
    assert send("a", "b").status_code == 413
    assert [path.name for path in (workspace.folder / "page").rglob("*") if path.is_file()] == ["4d.nii"]
    refusal = own.post("/results", params={"upload": upload}).json()["detail"]
    assert "4 channels" in refusal and "the field “Sequences”" in refusal
    result = own.post("/results", params={"upload": upload, "sequences": ",".join(sequences)}).json()
    assert result["volumes_ml"]["whole_tumor"] > 0
    purged = [files.pattern for files in FILES if files.purge == "once"]
    assert len([path for pattern in purged for path in workspace.folder.glob(pattern)]) == 2
    for store, name in ((workspace.dropped, upload), (workspace.results, result["id"])):
        store.expire()
        os.utime(store.open("clinician1", name), (0, 0))
        store.expire()
    assert not list(workspace.folder.glob("page/*/*"))


def test_a_stale_request_changes_no_version(workspace, sign_in):
    def change(action, version, served):
        return admin.post(f"/models/vessel/{action}", params={"version": version, "served": served}).status_code

    admin, starter = sign_in("admin1", Role.ADMIN), workspace.versions.served_id(VESSEL)
    for _ in range(3):
        broken = add_version(workspace, VESSEL)
    broken.weights.unlink()
    assert [change("promote", "v1", starter) for _ in range(2)] == [200, 409]
    assert [change("promote", *pair) for pair in (("v2", starter), ("v3", "v1"), ("v2", "v1"))] == [409, 503, 200]
    assert [change("roll-back", "v1", "v2") for _ in range(2)] == [200, 409]
    (model,) = (one for one in admin.get("/team").json()["models"] if one["name"] == "vessel")
    assert (model["served"], model["previous"]) == ("v1", starter)
    done = [entry for entry in workspace.audit.latest(20, "admin1", "vessel", "") if entry.outcome == "done"]
    assert sorted((entry.action, entry.detail) for entry in done) == [
        ("promoted", "v1"),
        ("promoted", "v2"),
        ("rolled back", "v1"),
    ]


def test_each_case_has_the_state_and_annotator_of_the_label_that_counts(studies, workspace):
    verdicts = {"a1": None, "b2": "approved", "c3": "flagged"}
    for seed, (name, verdict) in enumerate(verdicts.items()):
        volume = save_vessels(studies, name, seed, labelled=False, shape=SMALL)
        case = workspace.studies.view(name).case
        workspace.labels.save(case, "final", Label(VESSEL, volume, case.reference), {"annotator": f"annotator{seed}"})
        workspace.labels.update_info(case, "final", {"segmentationMeta": {"status": verdict}})
    assert [(row["state"], row["annotator"]) for row in team_view(workspace)["cases"]] == [
        ("labelled", "annotator0"),
        ("approved", "annotator1"),
        ("flagged", "annotator2"),
    ]
