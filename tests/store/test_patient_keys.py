import pytest

from data_support import SMALL
from dicom_support import save_dicom_tumor
from support import noise, save
from vessel_tumor.admin.patients import patient_of
from vessel_tumor.errors import Refusal
from vessel_tumor.evaluation.cross_validation import assign_folds
from vessel_tumor.store.workspace import Workspace


def cases_named(studies, names):
    files = [save(studies / f"{name}.nii.gz", noise(seed)) for seed, name in enumerate(names)]
    by_file = {case.sequences[case.reference].path: case for case in Workspace(studies).studies.catalog.cases.values()}
    return [by_file[file] for file in files]


@pytest.mark.parametrize(
    ("first", "second", "relation"),
    [
        ("sub-01/ses-a/anat/sub-01_ses-a_FLAIR", "sub-01/ses-b/anat/sub-01_ses-b_FLAIR", "certain"),
        ("p1_flair", "p1_visit2_flair", "certain"),
        ("p1_tp1/flair", "p1_followup/flair", "certain"),
        ("p1/week-000-1/flair", "p1/week-044/flair", "certain"),
        ("anna_flair", "anna_tof", "certain"),
        ("BraTS-GLI-00005-100/BraTS-GLI-00005-100-t2f", "BraTS-GLI-00005-101/BraTS-GLI-00005-101-t2f", "certain"),
        ("UPENN-GBM-00001_11_FLAIR", "UPENN-GBM-00001_21_FLAIR", "certain"),
        ("p1_20240105_flair", "p1_2024-06-01_flair", "likely"),
        ("baseline/p1_flair", "followup/p1_flair", "likely"),
        ("day1_001_flair", "day2_001_flair", "likely"),
        ("sub_group_1_flair", "sub_group_2_flair", "two"),
        ("a/p1_flair", "b/p1_flair", "two"),
        ("a/sub-01/sub-01_FLAIR", "b/sub-01/sub-01_FLAIR", "two"),
        ("p1_flair", "p1_2_flair", "two"),
        ("visit1_001_flair", "visit1_002_flair", "two"),
        ("visit1_1_flair", "visit1_2_flair", "two"),
        ("scan_20240105_flair", "scan_20240106_flair", "two"),
        ("site1/20240105/flair", "site1/20240106/flair", "two"),
        ("BraTS-GLI-00005-100-t2f", "BraTS-GLI-00006-100-t2f", "two"),
    ],
)
def test_names_say_whose_a_case_is(studies, first, second, relation):
    one, other = cases_named(studies, [first, second])
    assert (one.patient_digest() == other.patient_digest()) == (relation != "two")
    deleted = patient_of(Workspace(studies), [one.id])
    assert (other.id in deleted.ids) == (relation == "certain")
    assert relation != "likely" or other.id in deleted.lookalikes


@pytest.mark.parametrize(("person", "patients"), [("A1", 1), ("ANONYMOUS", 2), ("", 2)])
def test_a_shared_dicom_id_never_deletes_unasked(studies, person, patients):
    for seed in (1, 2):
        save_dicom_tumor(studies / f"study{seed}", seed, ["flair"], PatientID=person, PatientName=person, **SMALL)
    first, second = Workspace(studies).studies.catalog.cases.values()
    assert len({first.patient_digest(), second.patient_digest()}) == patients
    assert patient_of(Workspace(studies), [first.id]).ids == [first.id]


def test_folds_never_split_a_patient(studies):
    sessions = [f"sub-01/ses-{number}/anat/sub-01_ses-{number}_FLAIR" for number in range(5)]
    cases = cases_named(studies, [*sessions, "p2_flair", "p3_flair"])
    for seed in range(5):
        assert sorted(map(len, assign_folds(cases, 2, {}, seed).values())) == [2, 5]
    with pytest.raises(Refusal, match="one patient's"):
        assign_folds(cases, 2, {case.id: str(number % 2) for number, case in enumerate(cases)}, 0)
    with pytest.raises(Refusal, match=r"patients \(3\)"):
        assign_folds(cases, 4, {}, 0)
