"""One patient's files as converters and processing tools name them, and names that must stay apart."""

import json

import numpy as np
import pytest

from support import SEQUENCES, classes, noise, save, save_patient
from vessel_tumor.annotation.submit import submit_label
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.names import parse_name
from vessel_tumor.store.workspace import Workspace

# Each in the order T1, contrast T1, T2, FLAIR.
STUDIES = {
    "Siemens": [
        f"p1_{protocol}_20240102090000_{number}"
        for number, protocol in enumerate(
            ("t1_mprage_sag_p2_iso", "t1_mprage_sag_p2_iso_KM", "t2_tse_tra_512", "t2_tirm_tra_dark-fluid"), 5
        )
    ],
    "Siemens protocols alone": ["t1_mprage_sag_p2", "t1_mprage_sag_KM_p2", "t2_tse_tra", "t2_flair_sag_p3"],
    "GE": ["Ax_T1_FSE_4", "Ax_T1_FSE_+C_9", "Ax_T2_PROPELLER_5", "Ax_T2_FLAIR_6"],
    "GE with T1 FLAIR": ["Ax_T1_FLAIR_4", "Ax_T1_FLAIR_+C_9", "Ax_T2_5", "Ax_T2_FLAIR_6"],
    "GE with BRAVO": ["Ax_FSPGR_BRAVO_3", "Ax_BRAVO_+C_8", "Ax_T2_frFSE_4", "Sag_CUBE_FLAIR_5"],
    "Philips": ["WIP_sT1W_3D_TFE_201", "sT1W_3D_TFE_Gd_701", "eT2W_TSE_SENSE_302", "3D_Brain_VIEW_FLAIR_SHC_401"],
    "numbered first": ["003_t1_se_tra", "009_t1_se_tra_KL", "004_t2_tse_tra", "005_t2_spc_da-fl_sag"],
    "dated": ["p1_2024-01-02_t1", "p1_2024-01-03_T1_PG", "p1_2024-01-02_t2", "p1_2024-01-02_flair"],
    "BraTS Toolkit": [f"p1_hdbet_brats_{name}" for name in ("t1", "t1c", "t2", "fla")],
    "BrainLes": [f"p1_{name}_bet_normalized" for name in ("t1", "t1c", "t2", "fla")],
    "suffixes": ["p1_t1_bfc", "p1_t1ce", "rp1_t2_masked", "p1_flair_to_t1ce_Warped"],
    "after surgery": [f"p1_{name}_post_op" for name in ("t1", "t1c", "t2", "flair")],
    "a second visit": [f"p1_{name}_post" for name in ("t1", "t1c", "t2", "flair")],
    "a control": [f"{name}_CON_4" for name in ("T1", "T1c", "T2", "FLAIR")],
    "time point 1": [f"p1_t1_{name}" for name in ("t1", "t1c", "t2", "flair")],
    "BraTS 2015": [
        f"{stem}/{stem}"
        for stem in (f"VSD.Brain.XX.O.MR_{name}.{54512 + i}" for i, name in enumerate(("T1", "T1c", "T2", "Flair")))
    ],
}


def cases(workspace):
    return workspace.studies.refresh().cases


def sequences(workspace):
    return sorted(sorted(case.sequences) for case in cases(workspace).values())


def write(folder, *names):
    for seed, name in enumerate(names):
        save(folder / f"{name}.nii.gz", noise(seed))


@pytest.mark.parametrize("folder", ["", "p1"])
@pytest.mark.parametrize("maker", STUDIES)
def test_a_folder_with_one_of_each_sequence_is_one_labelled_patient(workspace, studies, maker, folder):
    write(studies / folder, *STUDIES[maker])
    save(studies / folder / "W39_1998.09.19_Segm.nii", classes())
    (case,) = cases(workspace).values()
    volumes = case.read()
    assert all(np.array_equal(volumes[name].voxels, noise(seed)) for seed, name in enumerate(SEQUENCES))
    assert np.array_equal(workspace.labels.read(case).volume.voxels, classes())


def test_the_public_unprepared_study_is_one_case(real_scans):
    folder = real_scans("unprepared") / "unprepared"
    (case,) = cases(Workspace(folder, folder.parent / "unprepared-workspace")).values()
    assert case.id == "TCGA-FG-6692"
    endings = {name: source.path.name.rpartition("_")[2] for name, source in case.sequences.items()}
    assert endings == {"t1": "t1.nii.gz", "t1c": "t1c.nii.gz", "t2": "t2.nii.gz", "flair": "fla.nii.gz"}


def test_a_flat_folder_of_converted_patients(workspace, studies):
    for patient in ("p1", "p2"):
        write(studies, *(name.replace("p1", patient) for name in STUDIES["Siemens"]))
    write(studies, "p3_t2_flair_tra_4", "p3_t1_se_tra_KM_7")
    assert sequences(workspace) == [["flair", "t1", "t1c", "t2"]] * 2 + [["flair", "t1c"]]


@pytest.mark.parametrize(
    "names",
    [
        ("p1_flair", "p2_t2"),
        ("anna_flair", "ben_t2"),
        ("flair_anna", "t2_ben"),
        ("A_flair", "B_t2"),
        ("001_flair", "002_t2"),
        ("flair_001", "t2_002"),
        ("ax_flair_001", "ax_t2_002"),
        ("ax_flair_p1", "ax_t2_p2"),
        ("flair_bet_p1", "t1c_bet_p2", "t1_bet_p2", "t2_bet_p2"),
        ("p1_t2_flair_tra_5", "p2_t2_tse_tra_6"),
        ("sub-01_ses-1_FLAIR", "sub-01_ses-2_T2w"),
        ("p1_flair_baseline", "p1_t2_followup"),
        ("p1_t1", "p1_t1c", "p1_flair", "p2_t2"),
        ("anna_t1", "anna_t1c", "anna_flair", "ben_t2"),
        ("t1_001", "t1c_001", "flair_001", "t2_002"),
        ("Ax_T2_FLAIR_6", "Ax_T2_FLAIR_7"),
    ],
)
def test_two_patients_or_visits_are_never_joined(workspace, studies, names):
    write(studies, *names)
    assert len(cases(workspace)) == 2


@pytest.mark.parametrize(
    ("stem", "sequence"),
    [
        ("p1_Ax_T1_FLAIR_4", "t1"),
        ("p1_t1_tirm_tra_dark-fluid", "t1"),
        ("p1_t2_tirm_cor_3", "flair"),
        ("p1_fla", "flair"),
        ("p1_T1_KL", "t1c"),
        ("p1_T1_bez_KL", "t1"),
        ("p1_t1_tra_PG", "t1c"),
        ("p1_t1_se_tra_ohne_KM", "t1"),
        ("p1_t1_post_op", "t1"),
        ("p1_T1_postprocessed", "t1"),
        ("p1_t1_post_rt_gd", "t1c"),
        ("p1_t1_post_craniotomy", "t1"),
        ("T1W_SE_+K_801", "t1c"),
        ("T1_SE_GBCA_8", "t1c"),
        ("p1_pd+t2_tse_tra_6_e2", "t2"),
        ("POST_T1_AX_9", "t1c"),
        ("T1_C3", "t1"),
        ("FLAIR_sub-01", "flair"),
    ],
)
def test_file_names_have_the_vocabulary_of_descriptions(stem, sequence):
    assert parse_name(stem).sequence == sequence


@pytest.mark.parametrize("stem", ["p1_t2_fl2d_tra_hemo_8", "p1_T2_star", "p1_t1_mprage_KM_SUB_14", "Cor_T2_STIR_5"])
def test_another_kind_of_image_is_not_taken_for_a_sequence(stem):
    with pytest.raises(Refusal, match="no model here uses"):
        parse_name(stem)


def test_a_converted_studys_other_series_are_no_cases(workspace, studies):
    write(studies / "export", *STUDIES["Siemens"], "p1_ep2d_diff_3scan_trace_20240102090000_9")
    assert sequences(workspace) == [["flair", "t1", "t1c", "t2"]]


@pytest.mark.parametrize(("day", "noted"), [("20240103", False), ("20240601", True)])
def test_sequences_dated_months_apart_get_a_note(workspace, studies, day, noted):
    write(studies / "p1", "p1_20240102_flair", f"p1_{day}_t2")
    (case,) = cases(workspace).values()
    assert any("2024-01-02 to 2024-06-01" in note for note in case.notes) == noted


def test_a_repeated_sequence_is_named(workspace, studies):
    write(studies / "p1", *STUDIES["GE"], "Cor_T1_FSE_+C_10")
    with pytest.raises(Refusal, match=r"Ax_T1_FSE_\+C_9.*Cor_T1_FSE_\+C_10.*Keep one"):
        workspace.studies.view("p1")


T1_FLAIR = {"RepetitionTime": 2.0, "EchoTime": 0.022, "InversionTime": 0.86, "ScanningSequence": "SE_IR"}


@pytest.mark.parametrize(
    ("stem", "sidecar", "expected"),
    [
        ("p1_t1_mprage_tra_12", {"ContrastBolusIngredient": "GADOLINIUM"}, "t1c"),
        ("p1_t1_mprage_tra_12", {"SeriesDescription": "t1_mprage_tra", "ContrastBolusAgent": "none"}, "t1"),
        ("p1_T1Gd", {"SeriesDescription": "t1_mprage_tra"}, "t1c"),
        ("p1_12", {"SeriesDescription": "Ax T2 FLAIR", "ImageType": ["ORIGINAL", "PRIMARY", "M"]}, "flair"),
        ("p1_Ax_FLAIR_4", T1_FLAIR, "t1"),
        ("p1_Ax_FLAIR_4", {key: str(value) for key, value in T1_FLAIR.items()}, "t1"),
        ("p1_flair", {"Modality": "mri", "SeriesDescription": "flair"}, "flair"),
        ("p1_flair", {"Sources": ["another.nii"]}, "flair"),
        ("p1_t2", {"SeriesDescription": "t1_se_tra"}, "name says T2, but its JSON sidecar T1"),
        ("p1_t1_9", {"SeriesDescription": "t1", "ImageType": ["DERIVED", "SUB"]}, "subtraction"),
    ],
)
def test_a_sidecar_completes_or_contradicts_the_name(workspace, studies, stem, sidecar, expected):
    write(studies, stem)
    (studies / f"{stem}.json").write_text(json.dumps(sidecar), encoding="utf-8-sig")
    if expected in SEQUENCES:
        assert sequences(workspace) == [[expected]]
    else:
        assert expected in workspace.studies.refresh().skipped[0].reason


@pytest.mark.parametrize(("patients", "count"), [("aa", 1), ("ab", 2)])
def test_sidecars_keep_two_patients_apart(workspace, studies, patients, count):
    for stem, patient in zip(STUDIES["GE"][2:], patients, strict=True):
        write(studies, stem)
        (studies / f"{stem}.json").write_text(json.dumps({"Modality": "MR", "PatientID": patient}))
    assert len(cases(workspace)) == count


@pytest.mark.parametrize(("folder", "labelled"), [("images_segm", True), ("automated_segm", False)])
def test_a_folder_of_labels_beside_that_of_the_scans(workspace, studies, folder, labelled):
    save_patient(studies / "images_structural/U-1_11", "U-1_11_")
    save(studies / folder / "U-1_11_segm.nii.gz", classes())
    assert bool(cases(workspace)["U-1_11"].label_file) == labelled


def test_a_labelled_sequence_keeps_its_id_and_label_when_the_others_arrive(workspace, studies, tmp_path):
    write(studies / "a", "Ax_T2_FLAIR_6")
    write(studies / "b", "Ax_T2_FLAIR_6", "Ax_T2_FLAIR_7")
    (case_id,) = (name for name, case in cases(workspace).items() if case.sequences["flair"].path.parent.name == "a")
    submit_label(workspace, workspace.studies.view(case_id), save(tmp_path / "label.nii", classes()), "final", {})
    for seed, name in enumerate(STUDIES["GE"][:3], 1):
        save(studies / "a" / f"{name}.nii.gz", noise(seed))
    case = cases(workspace)[case_id]
    assert len(case.sequences) == 4
    assert np.array_equal(workspace.labels.read(case).volume.voxels, classes())
