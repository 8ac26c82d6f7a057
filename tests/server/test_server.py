"""One real server, started by the admin's command, with the shipped starters."""

import hashlib
import io
import json
import pickle
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import psutil
import pytest
import tifffile
from monailabel.client.client import MONAILabelClientException

from harness import Server, dice, slices_reversed, voxels_of
from support import ORIENTATIONS, SEQUENCES, itk_affine, itk_voxels, noise, save, save_tumor, save_vessels, tilted
from vessel_tumor.admin.demo import demo_angiogram, tumor_phantom, vessel_phantom
from vessel_tumor.tasks import TUMOR

NIFTI = {"result_extension": ".nii.gz"}


@pytest.fixture(scope="module")
def server(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with Server(shutil.copytree(demo, folder / "studies"), folder / "client", auto_train="off") as running:
        yield running


def mask_of(server, model, image, params=(), **sources):
    path, result = server.client.infer(model, image, NIFTI | dict(params), **sources)
    assert voxels_of(path).any()
    return nib.load(path), result


def refusal(response):
    assert 400 <= response.status_code < 500, response.text
    return response.json()["detail"]


def test_info_is_what_the_viewers_need(server):
    info = server.client.info()
    assert not info.get("config")
    assert sorted(info["labels"][:5]) == ["edema", "enhancing_tumor", "necrotic_core", "vessel", "whole_tumor"]
    assert info["labels"][5:] == ["to_check", "checked_slices", "background"]
    assert list(info["models"]["tumor"]["labels"].items()) == [
        ("necrotic_core", 1),
        ("edema", 2),
        ("enhancing_tumor", 3),
        ("whole_tumor", 4),
    ]
    assert set(info["trainers"]) == set(list(info["models"])[:2]) == {"vessel", "tumor"}
    assert isinstance(info["trainers"]["tumor"]["config"]["minutes"], float)
    assert info["datastore"]["completed"] >= 4


@pytest.mark.parametrize(
    ("model", "case", "scan"), [("tumor", "glioma3", "glioma3/glioma3_t1c"), ("vessel", "angio3_tof", "angio3_tof")]
)
@pytest.mark.parametrize("extension", [".nrrd", ".nii.gz", ".mha"])
def test_a_draft_with_slicers_default_options(server, model, case, scan, extension):
    offered = server.client.info()["models"][model]["config"]
    config = {key: value[0] if isinstance(value, list) else value for key, value in offered.items()}
    path, result = server.client.infer(model, case, config | {"result_extension": extension, "result_dtype": "uint8"})
    mask, affine = itk_voxels(path), itk_affine(server.studies / f"{scan}.nii.gz")
    assert path.endswith(extension)
    assert mask.dtype == np.uint8
    assert mask.any()
    assert np.allclose(itk_affine(path), affine, atol=1e-4)
    assert result["model_version"].startswith("starter-")
    assert 0 < result["uncertainty"] < 1
    for name, value in result["label_names"].items():
        expected = np.sum(mask == value) * abs(np.linalg.det(affine)) / 1000
        assert result["volumes_ml"][name] == pytest.approx(expected, rel=1e-4)


def test_probabilities_come_in_place_of_the_mask_and_agree_with_it(server):
    mask, _ = mask_of(server, "tumor", "glioma3")
    image, result = mask_of(server, "tumor", "glioma3", {"probabilities": True})
    regions = np.stack([np.isin(mask.dataobj, TUMOR.values_of(name)) for name in result["channels"]], axis=-1)
    assert np.array_equal(image.get_fdata() > 0.5, regions)
    assert np.array_equal(image.affine, mask.affine)
    assert not result["notes"]
    send = {"files": {"params": (None, json.dumps({"probabilities": True, "result_extension": ".mha"}))}}
    assert "come as NIfTI" in refusal(server.request("POST", "/infer/tumor?image=glioma3", **send))


def test_a_request_as_ohif_sends_it(server):
    params = {"result_extension": ".nrrd", "result_dtype": "uint8", "result_compress": False, "device": ["cpu"]}
    send = {"files": {"params": (None, json.dumps(params))}}
    body = server.request("POST", "/infer/tumor?image=glioma3&output=image", **send).content
    assert nrrd.read_header(io.BytesIO(body))["encoding"] == "raw"
    assert body.endswith(mask_of(server, "tumor", "glioma3")[0].get_fdata().astype(np.uint8).tobytes("F"))
    assert "no case 'undefined'" in refusal(server.request("POST", "/infer/tumor?image=undefined", **send))


@pytest.mark.parametrize("model", ["tumor", "vessel"])
@pytest.mark.parametrize(("name", "orientation", "degrees"), [("las", 4, 0), ("sagittal", 27, 0), ("oblique", 41, 14)])
def test_the_mask_is_the_same_in_world_space_however_the_scan_is_stored(server, model, name, orientation, degrees):
    sequences = tumor_phantom(3)[0] if model == "tumor" else {"tof": demo_angiogram(3)[0]}
    for sequence, volume in sequences.items():
        affine = tilted(volume.grid.affine, (degrees, -degrees, degrees))
        stored = save(server.studies / f"{name}1_{sequence}.nii.gz", volume.voxels, affine, ORIENTATIONS[orientation])
    mask, _ = mask_of(server, model, f"{name}1" if model == "tumor" else f"{name}1_tof")
    expected, _ = mask_of(server, model, "glioma3" if model == "tumor" else "angio3_tof")
    assert np.allclose(mask.affine, nib.load(stored).affine)
    assert np.array_equal(nib.as_closest_canonical(mask).dataobj, expected.dataobj)


def test_other_voxel_sizes_give_the_mask_on_their_own_grid(server):
    for sequence in SEQUENCES:
        thick = nib.load(server.studies / f"glioma3/glioma3_{sequence}.nii.gz").slicer[:, :, ::2]
        nib.save(thick, server.studies / f"thick1_{sequence}.nii.gz")
    mask, expected = mask_of(server, "tumor", "thick1")[0], mask_of(server, "tumor", "glioma3")[0]
    assert np.allclose(mask.affine, thick.affine)
    # The core, because the starter is unsure of edema in a phantom's bare noise.
    core = TUMOR.values_of("tumor_core")
    assert dice(np.isin(mask.get_fdata(), core), np.isin(expected.get_fdata()[:, :, ::2], core)) > 0.9


def test_a_4d_file_gives_the_mask_of_its_four_files(server, tmp_path):
    expected, _ = mask_of(server, "tumor", "glioma3")
    order = ["t2", "flair", "t1c", "t1"]
    stacked = np.stack([tumor_phantom(3)[0][name].voxels for name in order], axis=-1)
    file = save(server.studies / "msd/imagesTr/BRATS_003.nii.gz", stacked, expected.affine)
    with pytest.raises(MONAILabelClientException) as error:
        server.client.infer("tumor", "", {}, file=str(file))
    assert "state the order" in error.value.msg
    assert np.array_equal(
        mask_of(server, "tumor", "", {"sequences": order}, file=str(file))[0].dataobj, expected.dataobj
    )

    (server.studies / "msd/dataset.json").write_text(json.dumps({"modality": dict(enumerate(order))}))
    assert np.array_equal(mask_of(server, "tumor", "BRATS_003")[0].dataobj, expected.dataobj)
    sample = server.client.next_sample("first", {"case": "BRATS_003"})
    assert np.array_equal(itk_voxels(sample["path"]), stacked[..., 2])


def test_several_uploaded_files(server):
    files = [("file", (path.name, path.read_bytes())) for path in (server.studies / "glioma3").iterdir()]
    result = server.request("POST", "/infer/tumor?output=json", files=files).json()
    assert result["volumes_ml"] == mask_of(server, "tumor", "glioma3")[1]["volumes_ml"]


def test_a_tiff_without_a_voxel_size_has_no_volume(server, tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", vessel_phantom(3)[0].voxels.T)
    path, result = server.client.infer("vessel", "", {}, file=str(tmp_path / "stack.tif"))
    assert dice(tifffile.imread(path).T > 0, mask_of(server, "vessel", "angio3_tof")[0].get_fdata() > 0) > 0.7
    assert result["volumes_ml"] == {"vessel": None}


@pytest.mark.parametrize(
    ("model", "title", "file"),
    [("vessel", "My scan", "angio3_tof"), ("tumor", "glioma3_flair", "glioma3/glioma3_flair")],
)
def test_a_volume_loaded_in_slicer(server, tmp_path, model, title, file):
    loaded = slices_reversed(nib.load(server.studies / f"{file}.nii.gz"))
    nib.save(loaded, tmp_path / "tmp81x.nii.gz")
    session = server.client.create_session(str(tmp_path / "tmp81x.nii.gz"))["session_id"]
    assert server.client.get_session(session)
    mask, _ = mask_of(server, model, title, session_id=session)
    assert np.allclose(mask.affine, loaded.affine)
    assert np.array_equal(mask.dataobj[:, :, ::-1], mask_of(server, model, Path(file).name)[0].dataobj)
    assert "has T1" in refusal(server.request("POST", f"/infer/vessel?image=anna_T1&session_id={session}"))
    server.client.remove_session(session)
    assert "session" in refusal(server.request("POST", f"/infer/{model}?image={Path(file).name}&session_id={session}"))


def test_a_flair_loaded_in_slicer_gets_the_whole_tumour_and_comes_back_as_that(server, tmp_path):
    sequences, truth = tumor_phantom(11)
    file = str(save(tmp_path / "tmp5k.nii.gz", sequences["flair"].voxels, truth.grid.affine))
    session = server.client.create_session(file)["session_id"]
    mask, result = mask_of(server, "tumor", "new9_flair", session_id=session)
    found = mask.get_fdata() == list(result["label_names"]).index("whole_tumor") + 1
    assert np.array_equal(found, mask.get_fdata() > 0) and found[truth.voxels == 2].mean() > 0.7
    assert list(result["volumes_ml"]) == ["whole_tumor"] and "enhancement was not assessed" in result["notes"][0]
    assert "says which it is" in refusal(server.request("POST", f"/infer/tumor?image=Volume&session_id={session}"))

    server.client.upload_image(file, "new9_flair")
    server.submit_like_slicer("new9_flair", {"whole_tumor": found}, mask.affine)
    stored = server.studies / "labels/final/new9.nii.gz"
    assert (
        np.array_equal(voxels_of(stored), 4 * found)
        and b'"labels": {"whole_tumor": 4}' in nib.load(stored).header.extensions[0].content
    )


def test_the_wrong_scan_for_a_model_is_refused_with_the_cause(server):
    save(server.studies / "lone1_T1w.nii.gz")
    save_tumor(server.studies, "part1", 1, labelled=False)
    for sequence in ("flair", "t2"):
        (server.studies / f"part1_{sequence}.nii.gz").unlink()
    save(server.studies / "dark1_T1_FLAIR.nii.gz")
    for sequence in SEQUENCES:
        save(server.studies / f"head1_{sequence}.nii.gz", noise(0, (60, 60, 60)), np.diag([3, 3, 3, 1.0]))
    causes = {
        "vessel?image=lone1_T1w": "has T1",
        "vessel?image=glioma3": "Use the tumor model",
        "tumor?image=angio3_tof": "has TOF angiogram",
        "tumor?image=part1": "needs FLAIR or T2",
        "tumor?image=dark1_T1_FLAIR": "needs FLAIR or T2, but dark1_T1 has T1",
        "tumor?image=head1": "brain could not be found",
        "spleen?image=glioma3": "vessel, tumor",
    }
    for request, cause in causes.items():
        assert cause in refusal(server.request("POST", f"/infer/{request}"))


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ("{", "JSON"),
        ("[1]", "JSON object"),
        ('{"version": "v9"}', "no version 'v9'"),
        ('{"device": "cuda:77"}', "no device"),
        ('{"result_extension": "/../x.py"}', "result_extension"),
        ('{"result_dtype": "object"}', "result_dtype"),
        ('{"sequence": "dwi"}', "no sequence"),
        ('{"save_label": true, "label_tag": "Final"}', "prediction"),
        ('{"save_label": true, "label_tag": "../../outside"}', "not a label tag"),
    ],
)
def test_a_bad_option_is_refused_with_the_cause(server, params, cause):
    assert cause in refusal(server.request("POST", "/infer/tumor?image=glioma1", data={"params": params}))


def test_info_answers_while_an_inference_runs(server):
    save(
        server.studies / "large1_tof.nii", np.tile(vessel_phantom(3)[0].voxels, (2, 2, 1)), np.diag([0.6, 0.6, 0.6, 1])
    )
    answers = 0
    with ThreadPoolExecutor() as pool:
        inference = pool.submit(server.request, "POST", "/infer/vessel?image=large1_tof&output=json")
        while not inference.done():
            answers += bool(server.client.info())
    (server.studies / "large1_tof.nii").unlink()
    assert inference.result().ok
    assert answers > 10


def test_every_sequence_can_be_opened_with_the_one_label(server):
    truth = save_tumor(server.studies, "seen1", 8, labelled=False)
    for sequence in SEQUENCES:
        sample = server.client.next_sample("first", {"case": "seen1", "sequence": sequence})
        download = server.request("GET", "/datastore/image", params={"image": sample["id"]}).content
        assert (
            download == (server.studies / f"seen1_{sequence}.nii.gz").read_bytes() == Path(sample["path"]).read_bytes()
        )
        assert sample["checksum"] == f"SHA256:{hashlib.sha256(download).hexdigest()}"
        if sequence == SEQUENCES[0]:
            masks = {name: truth.voxels == value for name, value in TUMOR.labels.items()}
            server.submit_like_slicer(sample["id"], masks, truth.grid.affine)
        # What Slicer does to load a sample's draft.
        info = server.client.datastore()["objects"][sample["id"]]["labels"]["original"]["info"]
        assert list(info["params"]["label_names"]) == list(TUMOR.labels)
        assert np.array_equal(voxels_of(server.client.download_label(sample["id"], "original")), truth.voxels)
    assert [path.name for path in server.studies.glob("labels/final/seen1*")] == ["seen1.nii.gz"]


def test_annotators_at_once_get_different_cases_and_lose_no_label(server):
    labels = {
        f"team{number}": save_vessels(server.studies, f"team{number}", number, labelled=False) for number in range(6)
    }

    def submit(case):
        server.submit_like_slicer(case, {"vessel": labels[case].voxels > 0}, labels[case].grid.affine)

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda _: server.client.next_sample("random", {})["id"], range(4)))) == 4
        list(pool.map(submit, list(labels) * 3))
    for case, label in labels.items():
        assert np.array_equal(voxels_of(server.studies / f"labels/final/{case}.nii.gz"), label.voxels)
        history = server.request("GET", f"/datastore/label/info?label={case}").json()["history"]
        assert [entry["client_id"] for entry in history] == ["user-xyz"] * 3


def test_a_corrupt_file_is_named_and_the_next_sample_still_comes(server):
    (server.studies / "00cut.nii.gz").write_bytes((server.studies / "angio3_tof.nii.gz").read_bytes()[:50_000])
    (server.studies / "00empty.nii.gz").touch()
    sample = server.client.next_sample("first", {"model": "vessel"})
    assert "00cut.nii.gz" in sample["skipped"]["00cut"]
    assert not sample["id"].startswith("00")
    assert "00empty.nii.gz" in server.client.datastore()["skipped"]


def test_uncertainty_picks_the_highest_expected_error_without_a_subprocess(demo, tmp_path):
    studies = shutil.copytree(demo, tmp_path / "studies", ignore=shutil.ignore_patterns("angio*"))
    with Server(studies, tmp_path / "client", workspace=str(tmp_path / "state")) as server:
        process = psutil.Process(server.process.pid)
        spent_by_children = process.cpu_times().children_user
        server.request("POST", "/scoring/uncertainty?run_sync=true").raise_for_status()
        picks = [server.client.next_sample("uncertainty", {"model": "tumor"})["id"] for _ in range(4)]
        assert process.children() == []
        assert process.cpu_times().children_user == spent_by_children
        errors = [server.client.infer("tumor", case, {})[1]["uncertainty"] for case in picks]
    assert sorted(picks) == ["glioma3", "glioma4", "glioma5", "glioma6"]
    assert errors == sorted(errors, reverse=True)
    assert not (studies / ".vessel_tumor").exists()


def test_a_batch_drafts_only_its_own_cases_and_leaves_labels_alone(server):
    completed = server.client.info()["datastore"]["completed"]
    job = server.request("POST", "/batch/infer/tumor?images=unlabeled&run_sync=true", json={"device": "cuda"}).json()
    assert job["status"] == "DONE"
    assert "glioma4" in job["result"]["segmented"]
    assert not {"glioma1", "angio4_tof"} & {*job["result"]["segmented"], *job["result"]["skipped"]}
    draft = voxels_of(server.client.download_label("glioma4", "original"))
    assert np.array_equal(draft, mask_of(server, "tumor", "glioma4")[0].dataobj)
    assert server.client.info()["datastore"]["completed"] == completed
    assert "prediction" in refusal(server.request("POST", "/batch/infer/tumor", json={"label_tag": "final"}))


def test_uploads_keep_their_dots_and_never_replace_a_scan(server, tmp_path):
    def upload(name, seed):
        return server.request(
            "PUT", "/datastore/image", files={"file": (name, save(tmp_path / "x.nii.gz", noise(seed)).read_bytes())}
        )

    assert [upload(f"sub.0{seed}.nii.gz", seed).json()["image"] for seed in (1, 2)] == ["sub.01", "sub.02"]
    assert upload("sub.01.nii.gz", 3).json()["image"] == "sub.01_upload1"
    assert server.request("DELETE", "/datastore/image?id=sub.01_upload1").ok
    assert np.array_equal(voxels_of(server.studies / "sub.01.nii.gz"), noise(1))
    assert server.request("DELETE", "/datastore/image?id=sub.02").ok
    assert "sub.02" not in server.client.datastore()["objects"]


@pytest.mark.parametrize(("content", "cause"), [(b"", "label.nii.gz"), (None, "another scan")])
def test_a_bad_label_does_not_count(server, tmp_path, content, cause):
    if content is None:
        content = save(tmp_path / "label.nii.gz", (noise() > 150).astype(np.uint8)).read_bytes()
    response = server.request("PUT", "/datastore/label?image=angio5_tof", files={"label": ("label.nii.gz", content)})
    assert cause in refusal(response)
    assert "final" not in server.client.datastore()["objects"]["angio5_tof"]["labels"]


def test_no_request_reaches_outside_the_studies(server):
    outside = server.studies.parent / "outside"
    secret = save(outside / "secret.nii.gz", vessel_phantom(3)[0].voxels)
    (outside / "sitecustomize.py").write_text(f"open({str(outside / 'ran')!r}, 'w')")
    before = {path: path.read_bytes() for path in outside.iterdir()}
    scan = {"file": ("x.nii.gz", (server.studies / "angio4_tof.nii.gz").read_bytes())}
    label = {"label": ("x.nii.gz", (server.studies / "angio1_tof_seg.nii.gz").read_bytes())}
    for name in ("../outside/secret", str(outside / "secret"), str(secret)):
        refusal(server.request("PUT", "/datastore/image", params={"image": name}, files=scan))
        refusal(server.request("DELETE", "/datastore/image", params={"id": name}))
        refusal(server.request("GET", "/datastore/image", params={"image": name}))
        refusal(server.request("POST", "/infer/vessel", params={"image": name}))
        refusal(server.request("POST", "/infer/vessel?image=angio1_tof", data={"params": json.dumps({"image": name})}))
        refusal(server.request("POST", "/infer/vessel", params={"session_id": str(Path(name).parent)}))
        refusal(
            server.request("PUT", "/datastore/label", params={"image": "angio1_tof", "tag": f"../{name}"}, files=label)
        )
    refusal(server.request("PUT", "/datastore/image?image=script", files={"file": ("x.py", b"print()")}))
    assert "bundle_path" in refusal(server.request("POST", "/train/vessel", json={"bundle_path": str(outside)}))
    assert {path: path.read_bytes() for path in outside.iterdir()} == before


def test_an_uploaded_checkpoint_is_never_unpickled(server, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    before = server.request("GET", "/model/vessel").content
    response = server.request("PUT", "/model/vessel", files={"file": ("model.pt", pickle.dumps(Marker()))})
    assert "never opened" in refusal(response)
    mask_of(server, "vessel", "angio3_tof")
    assert not (tmp_path / "unpickled").exists()
    assert server.request("GET", "/model/vessel").content == before


@pytest.mark.parametrize("path", ["/logs/gpu", "/proxy/dicom/studies", "/infer/wsi/vessel"])
def test_stock_routes_that_leak_are_gone(server, path):
    assert server.request("GET", path).status_code == server.request("POST", path).status_code == 404


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Forwarded-For": "127.0.0.1"},
        {"Forwarded": "for=x"},
        {"Host": "site.invalid"},
        {"Origin": "http://site.invalid"},
    ],
)
def test_the_guard_is_on_under_the_plain_command(server, headers):
    for method, path in (("GET", "/info/"), ("POST", "/reload"), ("OPTIONS", "/datastore/image"), ("GET", "/ohif/")):
        response = server.request(method, path, headers=headers)
        assert ("another web site" if "Origin" in headers else "its own machine") in refusal(response)
        assert "access-control-allow-origin" not in response.headers


def test_the_dataset_archive_holds_the_labels_and_leaves_no_file(server):
    archive = zipfile.ZipFile(io.BytesIO(server.request("GET", "/datastore/dataset").content))
    assert {"glioma1_flair.nii.gz", "labels/final/glioma1.nii.gz", "angio1_tof.nii.gz"} <= set(archive.namelist())
    server.client.info()
    assert list((server.studies / ".vessel_tumor/scratch").rglob("*.zip")) == []
