import json
import os
import shutil
import unicodedata

import numpy as np
import pytest

from support import SEQUENCES, classes, noise, save, save_patient
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.names import parse_name
from vessel_tumor.store.workspace import Workspace


def cases(workspace):
    return workspace.studies.refresh().cases


def reasons(workspace):
    return {entry.path.name: entry.reason for entry in workspace.studies.refresh().skipped}


def assert_is_the_patient(case):
    volumes = case.read()
    assert set(volumes) == set(SEQUENCES)
    for index, name in enumerate(SEQUENCES):
        assert np.array_equal(volumes[name].voxels, noise(index))


@pytest.mark.parametrize(
    ("prefix", "names", "label", "case_id"),
    [
        ("HGG/Brats17_2013_2_1/Brats17_2013_2_1_", ("t1", "t1ce", "t2", "flair"), "seg", "Brats17_2013_2_1"),
        ("BraTS2021_00495_", ("t1", "t1ce", "t2", "flair"), "seg", "BraTS2021_00495"),
        ("BraTS-GLI-00008-001/BraTS-GLI-00008-001-", ("t1n", "t1c", "t2w", "t2f"), "seg", "BraTS-GLI-00008-001"),
        ("sub-01/anat/sub-01_", ("T1w", "ce-gad_T1w", "T2w", "acq-3d_FLAIR"), "desc-tumor_seg", "sub-01"),
        ("sub-01/ses-2/anat/sub-01_ses-2_", ("T1w", "acq-ce_T1w", "T2w", "FLAIR"), "seg", "sub-01_ses-2"),
        ("Müller, Zoë/", ("T1", "T1Gd", "T2", "FLAIR"), "Segmentation", "Müller, Zoë"),
        ("p 7/nifti/", ("T1 pre", "T1 post", "AX T2", "T2 FLAIR"), "tumor_seg", "p 7"),
        ("pt.0.1 é.", ("T1", "T1+C", "T2", "Flair"), "SEG", "pt.0.1 é"),
        ("anna/scan_", ("t1", "T1_CE", "t2_tse", "t2-flair"), "label", "anna"),
        ("T1_study_4_", ("t1_mprage", "t1_mprage_gd", "t2", "flair"), "seg", "T1_study_4"),
    ],
)
def test_four_files_and_a_seg_are_one_labelled_case(workspace, studies, prefix, names, label, case_id):
    save_patient(studies, prefix, names)
    save(studies / f"{prefix}{label}.nii.gz", classes())
    assert list(cases(workspace)) == [case_id]
    assert reasons(workspace) == {}
    assert_is_the_patient(cases(workspace)[case_id])
    assert np.array_equal(workspace.labels.read(cases(workspace)[case_id]).volume.voxels, classes())


@pytest.mark.parametrize(
    ("stem", "sequence"),
    [
        ("IXI002-Guys-0828-MRA", "tof"),
        ("sub-3_acq-tof_angio", "tof"),
        ("3D_TOF", "tof"),
        ("IXI002-Guys-0828-T1", "t1"),
        ("p1_post_t1", "t1"),
        ("p1_cT1", "t1c"),
        ("pat1", "unknown"),
        ("subject1", "unknown"),
        ("Samra", "unknown"),
        ("MNI_0656", "unknown"),
    ],
)
def test_a_sequence_is_a_whole_word(stem, sequence):
    assert parse_name(stem).sequence == sequence


def test_single_volumes_keep_their_names(workspace, studies):
    names = ["sub.01.nii.gz", "sub.02.nii.gz", "UP.NII.GZ", "a b.nrrd", "deep/x_tof.mha", "s_0001.nii", "s_0002.nii"]
    for name in names:
        save(studies / name)
    (studies / "._junk.nii.gz").write_bytes(b"resource fork")
    (studies / "notes.xml").write_text("<notes/>")
    assert set(cases(workspace)) == {"sub.01", "sub.02", "UP", "a b", "x_tof", "s_0001", "s_0002"}
    assert {case.task.name for case in cases(workspace).values()} == {"vessel"}
    assert list(reasons(workspace)) == ["notes.xml"]


def test_an_id_is_found_in_either_unicode_form(workspace, studies):
    save(studies / unicodedata.normalize("NFD", "Zoë.nii"))
    for form in ("NFC", "NFD"):
        assert workspace.studies.view(unicodedata.normalize(form, "Zoë")).id == "Zoë"


def test_one_patient_may_have_both_tasks(workspace, studies):
    save_patient(studies / "p1", "")
    save(studies / "p1/seg.nii.gz", classes())
    save(studies / "p1/tof.nii.gz")
    save(studies / "p1/tof_seg.nii.gz", classes().clip(0, 1))
    found = {case.id: (case.task.name, case.label_file.name) for case in cases(workspace).values()}
    assert found == {"p1": ("tumor", "seg.nii.gz"), "p1_tof": ("vessel", "tof_seg.nii.gz")}


def test_other_volumes_beside_a_patient_are_not_cases(workspace, studies):
    save_patient(studies / "p1")
    others = ["p1_brain_mask.nii", "p1_adc.nii", "whatever.nii", "p2_seg.nii"]
    for name in others:
        save(studies / "p1" / name, classes())
    assert list(cases(workspace)) == ["p1"]
    assert cases(workspace)["p1"].label_file is None
    assert set(reasons(workspace)) == set(others)


@pytest.mark.parametrize("twins", [("dup.nii", "dup.nii.gz"), ("dup_t1c.nii", "dup_T1Gd.nii")])
def test_two_files_for_one_sequence_are_both_named(workspace, studies, twins):
    for name in twins:
        save(studies / name)
    with pytest.raises(Refusal) as refusal:
        workspace.studies.view("dup")
    assert all(name in str(refusal.value) for name in twins)


def test_an_id_stays_with_its_scan_when_a_namesake_arrives(workspace, studies):
    save(studies / "site_b/p1.nii", noise(1))
    assert list(cases(workspace)) == ["p1"]
    save(studies / "site_a/p1.nii", noise(2))
    for later in (workspace, Workspace(studies)):
        assert len(cases(later)) == 2
        assert np.array_equal(later.studies.view("p1").read().voxels, noise(1))


def test_an_id_follows_a_moved_scan(workspace, studies):
    save(studies / "new/p1.nii")
    assert list(cases(workspace)) == ["p1"]
    shutil.move(studies / "new", studies / "done")
    assert list(cases(workspace)) == ["p1"]


DECATHLON = {
    "modality": {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"},
    "labels": {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"},
}
NNUNET = {
    "channel_names": {"0": "FLAIR", "1": "T1", "2": "T1ce", "3": "T2"},
    "labels": {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": 3},
}
FLAIR_FIRST = [noise(SEQUENCES.index(name)) for name in ("flair", "t1", "t1c", "t2")]


def save_channels(studies, stacked):
    if stacked:
        save(studies / "imagesTr/BRATS_001.nii.gz", np.stack(FLAIR_FIRST, axis=-1))
    else:
        for index, voxels in enumerate(FLAIR_FIRST):
            save(studies / f"imagesTr/BRATS_001_{index:04}.nii.gz", voxels)


@pytest.mark.parametrize(("description", "stacked"), [(DECATHLON, True), (NNUNET, False), (DECATHLON, False)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dataset_json_gives_the_order_and_the_label_meanings(workspace, studies, description, stacked, encoding):
    (studies / "dataset.json").write_text(json.dumps(description), encoding=encoding)
    save_channels(studies, stacked)
    save(studies / "labelsTr/BRATS_001.nii.gz", np.array([0, 2, 1, 3], np.uint8)[classes()])
    (case,) = cases(workspace).values()
    assert case.id == "BRATS_001"
    assert_is_the_patient(case)
    assert np.array_equal(workspace.labels.read(case).volume.voxels, classes())


def test_dataset_json_counts_when_the_studies_are_its_images_folder(studies):
    (studies / "dataset.json").write_text(json.dumps(DECATHLON))
    save_channels(studies, stacked=True)
    assert_is_the_patient(cases(Workspace(studies / "imagesTr"))["BRATS_001"])


def test_a_single_channel_nnunet_set(workspace, studies):
    description = {"channel_names": {"0": "MRA"}, "labels": {"background": 0, "Vessels": 7}}
    (studies / "dataset.json").write_text(json.dumps(description))
    save(studies / "imagesTr/cow_01_0000.nii.gz")
    save(studies / "labelsTr/cow_01.nii.gz", classes().clip(0, 1) * 7)
    assert np.array_equal(workspace.labels.read(cases(workspace)["cow_01"]).volume.voxels, classes() > 0)


@pytest.mark.parametrize("stacked", [True, False])
def test_an_unstated_channel_order_is_refused_with_the_remedy(workspace, studies, stacked):
    save_channels(studies, stacked)
    assert cases(workspace) == {}
    with pytest.raises(Refusal, match=r"state the order.*dataset\.json"):
        workspace.studies.view("BRATS_001")


def test_a_damaged_dataset_json_is_not_guessed_around(workspace, studies):
    (studies / "dataset.json").write_text('{"labels": ')
    save_patient(studies)
    with pytest.raises(Refusal, match=r"dataset\.json"):
        workspace.studies.view("p1")


@pytest.mark.parametrize(
    ("scan", "label"),
    [
        ("a.nii.gz", "labels/final/a.nrrd"),
        ("images/a.nii.gz", "labels/a.nii.gz"),
        ("site/a.nii.gz", "site/labels/final/a.nii.gz"),
        ("a_image.nii.gz", "a_label.nii.gz"),
        ("a_tof.nii.gz", "a_seg.nii.gz"),
        ("sub-1/anat/sub-1_angio.nii.gz", "derivatives/manual/sub-1/anat/sub-1_angio_seg.nii.gz"),
    ],
)
def test_labels_where_people_keep_them(workspace, studies, scan, label):
    save(studies / scan)
    save(studies / label, classes().clip(0, 1) * 255)
    (case,) = cases(workspace).values()
    assert np.array_equal(workspace.labels.read(case).volume.voxels, classes() > 0)


def test_linked_folders_are_followed_but_not_in_circles(workspace, studies, tmp_path):
    save_patient(tmp_path / "elsewhere")
    (studies / "p1").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(studies)
    assert list(cases(workspace)) == ["p1"]


@pytest.mark.parametrize(
    "pattern",
    [
        "{}/p1.nii.gz",
        "p1/{}/image.nii.gz",
        "p1/{0}/p1_{0}.nii.gz",
        "p1{}.nii.gz",
        "p1/p1_{}_tra_{}.nii.gz",
        "p1_{}_to_t1.nii",
    ],
)
def test_other_ways_to_name_a_patients_sequences(workspace, studies, pattern):
    for index, name in enumerate(("T1", "T1 with contrast", "T2", "FLAIR")):
        save(studies / pattern.format(name, index + 5), noise(index))
    assert list(cases(workspace)) == ["p1"]
    assert_is_the_patient(cases(workspace)["p1"])
    assert workspace.studies.view("p1_t2f").id == "p1@flair"


@pytest.mark.parametrize(
    "names",
    [
        ["p_dwi_0000.nii", "p_dwi_0001.nii"],
        ["p11_DWI_b1000.nii", "sub-1/fmap/sub-1_phasediff.nii"],
        [os.fsdecode(b"M\xfcller.nii")],
    ],
)
def test_files_of_no_use_are_skipped_and_harm_no_other(workspace, studies, names):
    for name in ("good1.nii", *names):
        save(studies / name)
    assert list(cases(workspace)) == ["good1"]
    assert len(reasons(workspace)) == len(names)


def test_one_template_does_not_hide_the_angiograms_beside_it(workspace, studies):
    for name in ("MNI_T1.nii", "MNI_0656.nii"):
        save(studies / name)
    assert "MNI_0656" in cases(workspace)


def test_a_label_goes_to_its_own_task_and_patient(workspace, studies):
    save_patient(studies / "p1")
    save(studies / "p1/p1_tof.nii")
    save_patient(studies / "p2", "p3_")
    for name in ("p1/p1_vessel_seg.nii", "p1/p1_tumour_seg.nii", "p2/p2_seg.nii"):
        save(studies / name, classes())
    labels = {case.id: case.label_file and case.label_file.name for case in cases(workspace).values()}
    assert labels == {"p1": "p1_tumour_seg.nii", "p1_tof": "p1_vessel_seg.nii", "p3": None}


def test_dataset_json_is_not_trusted_for_files_it_does_not_describe(workspace, studies):
    (studies / "dataset.json").write_text(json.dumps(DECATHLON))
    for index in range(4):
        save(studies / f"angio/mra_{index:04}.nii.gz")
    save_patient(studies / "p1")
    save(studies / "p1/p1_seg.nii.gz", classes())
    assert [case.task.name for case in cases(workspace).values()].count("vessel") == 4
    with pytest.raises(Refusal, match=r"one thing in dataset\.json"):
        workspace.labels.read(cases(workspace)["p1"])
    save(studies / "p1/p1_seg.nii.gz", np.array([0, 1, 2, 4], np.uint8)[classes()])
    assert np.array_equal(workspace.labels.read(cases(workspace)["p1"]).volume.voxels, classes())
