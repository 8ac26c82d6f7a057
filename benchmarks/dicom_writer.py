"""Writes volumes as the DICOM a scanner would, for tests and benchmarks. It uses none of the app's code."""

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.valuerep import format_number_as_ds

_T1 = {"ScanningSequence": ["GR", "IR"], "RepetitionTime": 2300, "EchoTime": 2.3, "InversionTime": 900, "FlipAngle": 8}
SEQUENCES: dict[str, tuple[str, dict[str, Any]]] = {
    "t1": ("t1_mprage_tra", _T1),
    "t1c": ("t1_mprage_tra_KM", _T1 | {"ContrastBolusAgent": "Gadovist", "ContrastBolusVolume": 7.5}),
    "t2": ("t2_tse_tra", {"ScanningSequence": "SE", "RepetitionTime": 5000, "EchoTime": 100, "FlipAngle": 150}),
    "flair": (
        "t2_tirm_tra_dark-fluid",
        {"ScanningSequence": ["SE", "IR"], "RepetitionTime": 9000, "EchoTime": 90, "InversionTime": 2500},
    ),
    "tof": ("TOF_3D_multi-slab", {"ScanningSequence": "GR", "RepetitionTime": 21, "EchoTime": 3.4, "FlipAngle": 18}),
}
_ENCODERS = {
    uid.JPEGLosslessSV1: lambda plane: imagecodecs.jpeg8_encode(
        plane.view(np.uint16), lossless=True, predictor=1, bitspersample=16
    ),
    uid.JPEGLSLossless: lambda plane: imagecodecs.jpegls_encode(plane.view(np.uint16)),
    uid.JPEG2000Lossless: lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True),
}
TRANSFER_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    *_ENCODERS,
)


def _item(**tags: Any) -> Dataset:
    dataset = Dataset()
    dataset.update({keyword: value for keyword, value in tags.items() if value is not None})
    return dataset


def _decimals(values: Any) -> list[str]:
    return [format_number_as_ds(round(float(value), 9)) for value in values]


def _stored(voxels: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """16-bit planes as (slice, row, column), and the tags that give the values back."""
    low, high = float(voxels.min()), float(voxels.max())
    kind = np.iinfo(np.int16 if low < 0 else np.uint16)
    tags: dict[str, Any] = {
        "PixelRepresentation": int(low < 0),
        "WindowCenter": _decimals([(low + high) / 2]),
        "WindowWidth": _decimals([max(high - low, 1)]),
    }
    if low < kind.min or high > kind.max or (voxels.dtype.kind == "f" and (voxels != np.rint(voxels)).any()):
        slope = f"{max(-low, high) / 32000:.6g}"
        voxels = np.rint(voxels / float(slope))
        tags |= {"RescaleSlope": slope, "RescaleIntercept": 0, "RescaleType": "US"}
    return np.ascontiguousarray(voxels.T, kind.dtype), tags


def _save(path: Path, dataset: Dataset, planes: np.ndarray, syntax: str) -> None:
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.is_little_endian = syntax != uid.ExplicitVRBigEndian
    dataset.is_implicit_VR = syntax == uid.ImplicitVRLittleEndian
    if syntax == uid.RLELossless:
        dataset.compress(syntax, planes[0] if len(planes) == 1 else planes, encoding_plugin="pydicom")
    elif syntax in _ENCODERS:
        dataset.add_new("PixelData", "OB", encapsulate([bytes(_ENCODERS[syntax](plane)) for plane in planes]))
        dataset["PixelData"].is_undefined_length = True
    else:
        dataset.add_new("PixelData", "OW", (planes if dataset.is_little_endian else planes.byteswap()).tobytes())
    dataset.save_as(path, write_like_original=False)


def _enhanced(tags: dict[str, Any], positions: list[list[str]]) -> Dataset:
    """One multi-frame object, with the classic tags moved into functional groups."""
    tags = dict(tags)

    def moved(*keywords: str) -> list[Dataset]:
        return [_item(**{keyword: tags.pop(keyword, None) for keyword in keywords})]

    def number(keyword: str) -> float | None:
        value = tags.pop(keyword, None)
        return None if value in (None, "") else float(value)

    kind = {
        "PixelPresentation": "MONOCHROME",
        "VolumetricProperties": "VOLUME",
        "VolumeBasedCalculationTechnique": "NONE",
        "ComplexImageComponent": "MAGNITUDE",
        "AcquisitionContrast": tags.pop("AcquisitionContrast", "UNKNOWN"),
    }
    tags = {"RescaleSlope": 1, "RescaleIntercept": 0, "RescaleType": "US"} | tags
    inversion, scanning = number("InversionTime"), tags.pop("ScanningSequence", None) or ""
    shared = _item(
        PixelMeasuresSequence=moved("PixelSpacing", "SliceThickness", "SpacingBetweenSlices"),
        PlaneOrientationSequence=moved("ImageOrientationPatient"),
        PixelValueTransformationSequence=moved("RescaleSlope", "RescaleIntercept", "RescaleType"),
        FrameVOILUTSequence=moved("WindowCenter", "WindowWidth"),
        MRTimingAndRelatedParametersSequence=moved("RepetitionTime", "FlipAngle", "EchoTrainLength"),
        MREchoSequence=[_item(EffectiveEchoTime=number("EchoTime"))],
        MRModifierSequence=[_item(InversionRecovery="YES" if inversion else "NO", InversionTimes=inversion)],
        MRImageFrameTypeSequence=[_item(FrameType=tags.get("ImageType"), **kind)],
    )
    tags.pop("ContrastBolusVolume", None)
    if agent := tags.pop("ContrastBolusAgent", None):
        code = _item(CodeValue="58281002", CodingSchemeDesignator="SCT", CodeMeaning=agent, ContrastBolusAgentNumber=1)
        tags["ContrastBolusAgentSequence"] = [code]
        shared.ContrastBolusUsageSequence = [_item(ContrastBolusAgentNumber=1, ContrastBolusAgentAdministered="YES")]
    frames = [
        _item(
            FrameContentSequence=[_item(StackID="1", InStackPositionNumber=index, DimensionIndexValues=index)],
            PlanePositionSequence=[_item(ImagePositionPatient=position)],
        )
        for index, position in enumerate(positions, 1)
    ]
    organisation = uid.generate_uid()
    dimension = _item(
        DimensionOrganizationUID=organisation, DimensionIndexPointer=0x00209057, FunctionalGroupPointer=0x00209111
    )
    tags |= kind | {
        "SOPClassUID": uid.EnhancedMRImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "InstanceNumber": 1,
        "NumberOfFrames": len(frames),
        "EchoPulseSequence": "GRADIENT" if "GR" in scanning else "SPIN" if "SE" in scanning else None,
        "DimensionOrganizationSequence": [_item(DimensionOrganizationUID=organisation)],
        "DimensionIndexSequence": [dimension],
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": frames,
    }
    return _item(**tags)


def write_series(
    folder: Path,
    voxels: np.ndarray,
    affine: np.ndarray,
    description: str,
    *,
    study_uid: str,
    number: int = 1,
    series_uid: str | None = None,
    enhanced: bool = False,
    transfer_syntax: str | None = None,
    **tags: Any,
) -> str:
    """Writes (x, y, z) voxels with a RAS affine, and returns the series UID.

    `tags` are DICOM keywords; None leaves one out. Whole values that fit 16 bits are stored exactly.
    """
    series_uid = series_uid or uid.generate_uid()
    syntax = transfer_syntax or uid.ExplicitVRLittleEndian
    planes, value_tags = _stored(np.asarray(voxels))
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    positions = [_decimals(lps[:3, 3] + index * lps[:3, 2]) for index in range(len(planes))]
    common = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": uid.MRImageStorage,
        "ImageType": ["ORIGINAL", "PRIMARY", "M", "NONE"],
        "Modality": "MR",
        "Manufacturer": "Synthetic",
        "PatientName": "Phantom^Test",
        "PatientID": f"P{study_uid[-8:].replace('.', '')}",
        "PatientBirthDate": "19700101",
        "PatientSex": "O",
        "PatientPosition": "HFS",
        "BodyPartExamined": "BRAIN",
        "StudyInstanceUID": study_uid,
        "StudyID": "1",
        "StudyDescription": "MR head",
        "AccessionNumber": "",
        "ReferringPhysicianName": "",
        **dict.fromkeys(("StudyDate", "SeriesDate", "ContentDate"), "20240102"),
        **dict.fromkeys(("StudyTime", "SeriesTime", "ContentTime"), "090000"),
        "SeriesInstanceUID": series_uid,
        "SeriesNumber": number,
        "SeriesDescription": description,
        "FrameOfReferenceUID": uid.generate_uid(entropy_srcs=[study_uid]),
        "PositionReferenceIndicator": "",
        "ScanningSequence": "RM",
        "SequenceVariant": "NONE",
        "MRAcquisitionType": "3D",
        **dict.fromkeys(("ScanOptions", "RepetitionTime", "EchoTime", "EchoTrainLength"), ""),
        "ImageOrientationPatient": _decimals((lps[:3, :2] / spacing[:2]).T.flat),
        "PixelSpacing": _decimals(spacing[1::-1]),
        "SliceThickness": _decimals(spacing[2:]),
        "SpacingBetweenSlices": _decimals(spacing[2:]),
        "Rows": planes.shape[1],
        "Columns": planes.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        **value_tags,
        **tags,
    }
    folder.mkdir(parents=True, exist_ok=True)

    def path(dataset: Dataset) -> Path:
        return folder / f"IM{dataset.SOPInstanceUID[-12:]}"

    if enhanced:
        dataset = _enhanced(common, positions)
        _save(path(dataset), dataset, planes, syntax)
        return series_uid
    dataset = _item(**common)
    for index, position in enumerate(positions):
        own = {"SOPInstanceUID": uid.generate_uid(), "InstanceNumber": index + 1, "ImagePositionPatient": position}
        dataset.update({keyword: value for keyword, value in own.items() if keyword not in tags})
        _save(path(dataset), dataset, planes[index : index + 1], syntax)
    return series_uid


def write_study(
    folder: Path, volumes: dict[str, tuple[np.ndarray, np.ndarray]], **tags: Any
) -> tuple[str, dict[str, str]]:
    """Writes each sequence into a folder of its name. Returns the study UID, and each sequence's series UID.

    `tags` go to `write_series`, so they may include `study_uid`, `enhanced` and `transfer_syntax`.
    """
    tags.setdefault("study_uid", uid.generate_uid())
    series = {}
    for number, (sequence, (voxels, affine)) in enumerate(volumes.items(), 1):
        description, timing = SEQUENCES[sequence]
        series[sequence] = write_series(folder / sequence, voxels, affine, description, number=number, **timing | tags)
    return tags["study_uid"], series
