"""Telling a series' sequence from one header, as several vendors and languages write it."""

import pytest
from numpy import eye, ones
from pydicom import Dataset, dcmread, uid

from dicom_writer import SEQUENCES, write_series
from vessel_tumor.imaging.dicom.sequences import identify
from vessel_tumor.imaging.names import UNKNOWN


def timing(scanning, repetition, echo, inversion=None, **more):
    tags = {"ScanningSequence": scanning.split(), "RepetitionTime": repetition, "EchoTime": echo}
    return tags | ({} if inversion is None else {"InversionTime": inversion}) | more


MPRAGE = timing("GR IR", 2300, 2.3, 900)
T1_SE = timing("SE", 550, 9)
T1_FLAIR = timing("SE IR", 2000, 22, 860)
T2 = timing("SE", 4500, 100, 0)
FLAIR = timing("SE IR", 9000, 90, 2500)
INFLOW = timing("GR", 22, 3.5, FlipAngle=18, MRAcquisitionType="3D")


def header(description, **tags):
    """As an archive lists it: through JSON, and with no pixels."""
    dataset = Dataset()
    dataset.update({"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "SeriesDescription": description} | tags)
    return Dataset.from_json(dataset.to_json())


DESCRIPTIONS = {
    "t1": """t1_mprage_sag_p2_iso | Ax T1 FLAIR | t1_tirm_tra_dark-fluid | sT1W_3D_TFE | Sag 3D BRAVO | 3DT1 | T13D
        | AX FSPGR 3D | Sag CUBE T1 | t1_se_tra nativ | T1 ohne KM | T1 tra o.KM | 3D T1 sans gado | T1 sans injection
        | AX T1 SIN CONTRASTE | T1 senza mdc | T1 SEM CONTRASTE | T1 s/ contraste | T1 zonder contrast | T1 blanco
        | AX T1 PRE | T1 pre-contrast | AxT1Pre | T1 precon | T1 non-contrast | T1 w/o contrast | T1 WO | T1 C- | T1 -C
        | T1 post-op | T1 postop | T1 post op ax | T1 postoperatorio | T1 post RT | T1 AC-PC | T1 con fat sat
        | T1 prä KM
        | T1 bez kontrastu | T1 без контраста | T1 utan kontrast | anat-T1w_acq-tfl | sub-01_T1w | t1_mp2rage_UNI_Images
        | T1 FOV 24cm | T1 fossa post | T1 unenhanced | t1_vibe_dixon_tra_W | T1 in phase | T1 cor | Brain/neck T1
        | 3D T1 SS GADO | T1 oKM | T1 MC""",
    "t1c": """t1_mprage_tra_KM | Ax T1 +C | AX T1 FS+C | C+ T1 SAG | T1 POST | t1 post-gad | T1postGd | T1Gd | T1CE
        | T1c
        | T1W_3D_TFE Gd | 3D T1 GADO | T1 avec injection | T1 après gadolinium | T1 3D INJ | AX T1 CON CONTRASTE
        | T1 c/ contraste | T1 pós-contraste | T1 mdc | T1 dopo MdC | T1 met contrast | T1 nach KM | t1_se_cor +KM | T1+
        | Ax BRAVO +C | MPRAGE post | Ax T1 FLAIR +C | T1 post-op +C | pre-op T1 post | T1 Dotarem | CE 3D T1 | T1 FSGD
        | T1 контраст | T1WI增强 | T1 w/ contrast | T1 z kontrastem | MPRAGE_GAD | T1 SPACE FS KM
        | T1 mKM | AX T1 WITH | T1 sans FS gado | T1 w/o fs post | T1 con MC""",
    "t2": """t2_tse_tra | Ax T2 PROPELLER | T2W_TSE | AX T2 FRFSE | t2_space_sag_p2_iso | 3D T2 VISTA | eT2W_TSE | T2WI
        | AxT2 | t2_blade_tra | T2 post | T2 tra KM | T2 fat sat | T2 encéphale""",
    "flair": """t2_tirm_tra_dark-fluid | t2_spc_da-fl_sag | Ax T2 FLAIR | Sag CUBE FLAIR | 3D_Brain_VIEW_FLAIR_SHC
        | FLAIR +C
        | T2W_FLAIR | AxT2FLAIR | 3D FLAIR GADO | flair post | t2_tirm_cor | 3DFLAIR | FLAIR_longTR | T2 darkfluid""",
    "tof": """TOF_3D_multi-slab | tof_fl3d_tra | Ax 3D TOF SPGR | s3DI_MC_HR | 3DTOF | MRA COW | ARM 3D TOF Willis
        | Angio RM intracranica | MOTSA | TOF head and neck | angio sans gado | 3D temps de vol""",
    "T2*": """T2* GRE | t2_fl2d_tra_hemo | T2W_FFE | Ax SWAN | SWI_Images | T2 étoile | T2 EG | t2star | T2*W
        | VEN_BOLD_SWIp""",
    "diffusion": """ep2d_diff_3scan_trace | Ax DWI | dADC | DTI 32 dir | resolve_4scan_TRACEW | Diffusion b1000
        | DIFUSION""",
    "proton": "pd_tse_tra | PDW_TSE | AX DP",
    "STIR": "Cor T2 STIR | t2_stir_tra",
    "steady": "t2_ci3d_tra CISS | Ax FIESTA-C | B-FFE | t2_trufi_sag",
    "perfusion": "ep2d_perf | T1 DCE +C | t1_vibe dyn | pCASL | relCBV",
    "subtraction": "t1_mprage_KM_SUB | T1 soustraction | T1 Subtraktion | (12/1)-(5/1) T1",
    "map": "T1 map | T1map | t2_mapping | gre_field_mapping",
    "venogram": "MRV 2D TOF | TOF venös | angio veineuse",
    "phase-contrast": "3D PCA | MRA phase contrast | flow_pc3d",
    "contrast-enhanced": "CE-MRA | angio TWIST | MRA +C | TRICKS | Angio KM",
    "MP2RAGE": "t1_mp2rage_INV1 | mp2rage_inv-2",
    "localiser": "localizer | AAHead_Scout_MPR_sag | 3-Plane Loc | SURVEY T1 | Repérage | localizador | ASSET cal",
    "projection": "TOF_3D_multi-slab_MIP_SAG | mIP_Images(SW) | PJN:Ax 3D TOF | COL:Ax 3D TOF",
    "fat": "t1_vibe_dixon_tra_F | FAT: Ax T1 Flex",
    "part of the body": """t2_tse_sag_LWS | Sag T1 C-spine | T2 knee | T1 rachis cervical | TOF carotids
        | T2 columna lumbar
        | T2 prostate | T1 Knie""",
    "part of the head": "Cor T2 orbits | T1 hypophyse gado | Ax T1 IAC +C",
    "both with and without": "T1 pre/post | T1 w/wo | T1 nativ + KM",
    "Neither": "Series 5 | test1 | repeat2 | CUBE | SPACE sag | T1 T2 | T12",
}


def assert_identified(dataset, expected):
    sequence, unused = identify(dataset)
    if expected in SEQUENCES:
        assert (sequence, unused) == (expected, None)
    else:
        assert sequence == UNKNOWN
        assert expected in unused


@pytest.mark.parametrize(
    ("description", "expected"),
    [(description.strip(), expected) for expected, row in DESCRIPTIONS.items() for description in row.split("|")],
)
def test_a_description_alone_tells_the_sequence(description, expected):
    assert_identified(header(description), expected)


@pytest.mark.parametrize(
    ("description", "tags", "expected"),
    [
        ("", MPRAGE, "t1"),
        ("", T1_SE, "t1"),
        ("", T1_FLAIR, "t1"),
        ("", timing("GR", 250, 2.5, FlipAngle=70), "t1"),
        ("Sag CUBE", timing("SE", 2500, 90), "t2"),
        ("3D VISTA", timing("IR", 4800, 280, 1650), "flair"),
        ("", timing("IR", 4800, 280), "flair"),
        ("", INFLOW | {"SequenceName": "*fl3d1r_t70"}, "tof"),
        ("", INFLOW | {"AngioFlag": "Y"}, "tof"),
        ("", INFLOW, "Neither"),
        ("Ax SPGR", INFLOW, "t1"),
        ("", {"AcquisitionContrast": "FLUID_ATTENUATED"}, "flair"),
        ("", FLAIR | {"AcquisitionContrast": "T2"}, "flair"),
        ("", timing("SE", 3000, 12), "proton"),
        ("", timing("GR", 700, 20), "T2*"),
        ("", timing("EP SE", 5000, 80), "echo-planar"),
        ("", T2 | {"SequenceName": "*ep_b0"}, "diffusion"),
        ("Ax FLAIR", T1_FLAIR, "t1"),
        ("Ax T2", FLAIR, "flair"),
        ("Ax T2", timing("GR", 700, 20), "T2*"),
        ("Ax FLAIR", timing("SE", 9000, 120), "flair"),
        ("t2_tirm_tra", timing("SE IR", 5000, 60, 160), "STIR"),
        ("pd+t2_tse_tra", T2, "t2"),
        ("pd+t2_tse_tra", timing("SE", 4500, 12), "proton"),
        ("Ax T1", T2, "says T1, but its timing is that of T2"),
        ("Ax T2", T1_SE, "says T2, but its timing is that of T1"),
        ("T2 FLAIR", T1_FLAIR, "says FLAIR, but"),
        ("TOF", MPRAGE, "says TOF"),
        ("MRA", timing("GR", 3.2, 1.2, FlipAngle=25), "contrast-enhanced"),
        ("T1", {"ContrastBolusAgent": "Gadovist"}, "t1c"),
        ("T1", {"ContrastBolusAgent": "YES"}, "t1c"),
        ("T1", {"ContrastBolusAgent": "", "ContrastBolusVolume": 12}, "t1c"),
        *(
            ("T1", {"ContrastBolusAgent": agent}, "t1")
            for agent in ("", "NONE", "no", "0", "-", "N/A", "ohne KM", "0ml")
        ),
        ("T1", {"ContrastBolusAgent": "", "ContrastBolusVolume": 0}, "t1"),
        ("T1", {"ContrastBolusAgent": "Dotarem", "ContrastBolusVolume": 0}, "dose of 0"),
        ("T1 pre", {"ContrastBolusAgent": "Dotarem", "ContrastBolusVolume": 0}, "t1"),
        ("T1 +C", {"ContrastBolusAgent": "Dotarem", "ContrastBolusVolume": 0}, "t1c"),
        ("T1 +C", {"ContrastBolusAgent": "NONE"}, "t1c"),
        ("T1 pre FS", {"ContrastBolusAgent": "Dotarem"}, "name a contrast agent"),
        ("FLAIR", FLAIR | {"ContrastBolusAgent": "Dotarem"}, "flair"),
        ("Ax T1", {"ProtocolName": "BRAIN W/WO CONTRAST"}, "t1"),
        ("Ax T1", {"ProtocolName": "Brain tumour +C"}, "t1"),
        ("Ax T1", {"ProtocolName": "Brain T1 T2 post"}, "t1"),
        ("Ax T2", {"ProtocolName": "BRAIN MRA TOF"}, "t2"),
        ("Ax T2", {"ProtocolName": "Brain T2 FLAIR"} | T2, "t2"),
        ("Ax CUBE", {"ProtocolName": "BRAIN MRA"} | T2, "t2"),
        ("Ax T1", {"ProtocolName": "Brain T1 post", "Manufacturer": "GE MEDICAL SYSTEMS"}, "t1"),
        ("T1 ax", {"ProtocolName": "t1_se_tra_KM"}, "t1c"),
        ("MPR cor", {"ProtocolName": "t1_mprage_KM"}, "t1c"),
        ("", {"ProtocolName": "T2W_TSE"}, "t2"),
        ("T2", {"BodyPartExamined": "KNEE"}, "part of the body"),
        ("T2", {"BodyPartExamined": "CSPINE", "StudyDescription": "Brain and spine"}, "part of the body"),
        ("T2", {"StudyDescription": "IRM genou"}, "part of the body"),
        ("T2", {"StudyDescription": "Brain and spine"}, "t2"),
        ("T2", {"BodyPartExamined": "HEADNECK"}, "t2"),
        ("Brain T2", {"BodyPartExamined": "CSPINE"}, "t2"),
        ("T1", {"ImageType": ["ORIGINAL", "PRIMARY", "M_FFE", "M", "FFE"]}, "t1"),
        ("T1", {"ImageType": ["DERIVED", "PRIMARY", "DIXON", "IN_PHASE"]}, "t1"),
        ("T1", {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]}, "phase"),
        ("T1", {"ImageType": ["DERIVED", "PRIMARY", "M", "SUB"]}, "subtraction"),
        ("TOF", {"ImageType": ["DERIVED", "SECONDARY", "MIP_COR"]}, "projection"),
        ("T1", {"SOPClassUID": uid.SecondaryCaptureImageStorage}, "screen capture"),
        ("T1", {"SOPClassUID": uid.RawDataStorage}, "no image"),
        ("T1", {"Modality": "CT"}, "CT, not MR"),
    ],
)
def test_tags_confirm_complete_or_contradict_the_description(description, tags, expected):
    assert_identified(header(description, **tags), expected)


@pytest.mark.parametrize("sequence", ["t1", "t1c", "t2", "flair"])
def test_an_enhanced_file_is_told_from_its_functional_groups(tmp_path, sequence):
    write_series(tmp_path, ones((2, 2, 2)), eye(4), "", study_uid="1.2", enhanced=True, **SEQUENCES[sequence][1])
    dataset = dcmread(next(tmp_path.iterdir()), stop_before_pixels=True)
    assert identify(Dataset.from_json(dataset.to_json())) == (sequence, None)
    if sequence == "t1c":
        dataset.SharedFunctionalGroupsSequence[0].ContrastBolusUsageSequence[0].ContrastBolusAgentAdministered = "NO"
        assert identify(dataset) == ("t1", None)
