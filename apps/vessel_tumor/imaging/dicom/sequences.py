"""Which of the tasks' sequences an image is, from its header alone."""

import re
from dataclasses import dataclass
from typing import Literal

from pydicom import Dataset
from pydicom.uid import UID

from vessel_tumor.imaging import vocabulary
from vessel_tumor.imaging.dicom import tags
from vessel_tumor.imaging.dicom.tags import FrameTags
from vessel_tumor.imaging.names import TITLES, UNKNOWN
from vessel_tumor.imaging.vocabulary import Wording, weighting_of, wording_of

NOT_STATED = "Neither its description nor its tags say which sequence it is."
_COMPONENT = "the real or imaginary part of an image"
# Values of Image Type, Complex Image Component and Acquisition Contrast that mark one image, whatever its series is.
_MARKS = {
    vocabulary.LOCALISER: r"LOCALIZER|SCOUT|SURVEY|POSDISP",
    vocabulary.PROJECTION: r"(CSA )?MIP([ _].*)?|MNIP|M(AX|IN)_?IP|MAXIMUM|MINIMUM|PROJECTION IMAGE|PJN|COLLAPSE|VRT",
    vocabulary.CAPTURE: r"SCREEN ?SAVE|CSA REPORT",
    vocabulary.SUBTRACTION: r"SUB|SUBTRACT(ION|ED)?",
    vocabulary.DIFFUSION: r"DIFFUSION.*|E?ADC|TRACEW",
    vocabulary.PERFUSION: r"PERFUSION|ASL|FMRI",
    vocabulary.PHASE_CONTRAST: r"FLOW_ENCODED|VELOCITY.*|(._)?PCA",
    vocabulary.PHASE: r"P|PHASE|PHASE MAP",
    _COMPONENT: r"R|I|REAL|IMAGINARY",
    vocabulary.MAP: r".*[ _]MAP",
    vocabulary.FAT: r"F|FAT|OP|OPP_PHASE|OUT_OF_PHASE",
    vocabulary.SUSCEPTIBILITY: r"SWI|SW_M.*",
    vocabulary.INVERSION: r"INV[12]",
    "a mosaic of slices": r"MOSAIC",
}
_MARKED = {kind: re.compile(pattern) for kind, pattern in _MARKS.items()}
_GE_COMPONENTS = {1: vocabulary.PHASE, 2: _COMPONENT, 3: _COMPONENT}
# Siemens' sequence names.
_NAMED = {
    vocabulary.DIFFUSION: r"(ep|re)_b\d",
    vocabulary.SUSCEPTIBILITY: r"swi\dd|me\dd",
    vocabulary.BALANCED: r"ci3d|tfi\dd",
    vocabulary.PHASE_CONTRAST: r"pc\dd|fl_?pc",
}
# Scanners derive Acquisition Contrast by rules of thumb, so it counts only where nothing else tells.
_STATED = {
    "T1": "t1",
    "T2": "t2",
    "FLUID_ATTENUATED": "flair",
    "TOF": "tof",
    "PROTON_DENSITY": vocabulary.PROTON_DENSITY,
    "T2_STAR": vocabulary.SUSCEPTIBILITY,
    "STIR": vocabulary.STIR,
}
_NO_AGENT = re.compile(
    r"[\W0]*(no|n|none|non|nein|nee|nao|nil|null|n/?a|off|false|unknown|kein\w*|aucun\w*|ningun\w*|nessun\w*|geen"
    r"|(no|not|non|without|ohne|sans|sin|sem|senza|zonder)\W.*|nativ\w*|saline|nacl|anonym\w*|removed|ml)?\W*",
    re.IGNORECASE,
)


class _Unused(Exception):
    """The image is none of the tasks' sequences. The message says why."""


def _not_ours(kind: str) -> _Unused:
    return _Unused(f"It is {kind}, which no model here uses.")


@dataclass(frozen=True)
class _Timing:
    """A pulse sequence's parameters, in milliseconds and degrees; 0 where the header does not say."""

    repetition: float
    echo: float
    inversion: float
    flip: float
    # The terms of Scanning Sequence and Sequence Variant.
    terms: frozenset[str]
    name: str
    is_3d: bool


def _timing(frame: FrameTags) -> _Timing:
    dataset = frame.dataset
    related = frame["MRTimingAndRelatedParametersSequence"]
    modifier = frame["MRModifierSequence"]
    stated = f"{tags.text(dataset, 'ScanningSequence')} {tags.text(dataset, 'SequenceVariant')}"
    terms = set(re.findall(r"[A-Z]+", stated))
    terms |= {
        term
        for term, holder, keyword, value in (
            ("SE", dataset, "EchoPulseSequence", "SPIN"),
            ("GR", dataset, "EchoPulseSequence", "GRADIENT"),
            ("EP", dataset, "EchoPlanarPulseSequence", "YES"),
            ("IR", modifier, "InversionRecovery", "YES"),
        )
        if tags.text(holder, keyword) == value
    }
    return _Timing(
        repetition=tags.number(related, "RepetitionTime") or 0,
        echo=echo_time(frame) or 0,
        inversion=tags.number(modifier, "InversionTimes") or tags.number(dataset, "InversionTime") or 0,
        flip=tags.number(related, "FlipAngle") or 0,
        terms=frozenset(terms),
        name=(tags.text(dataset, "SequenceName") or tags.text(dataset, "PulseSequenceName")).lower().lstrip("*"),
        is_3d=tags.text(dataset, "MRAcquisitionType") == "3D",
    )


def echo_time(frame: FrameTags) -> float | None:
    return tags.number(frame["MREchoSequence"], "EffectiveEchoTime") or tags.number(frame.dataset, "EchoTime")


def image_type(frame: FrameTags) -> tuple[str, ...]:
    own = tags.texts(frame["MRImageFrameTypeSequence"], "FrameType")
    return tuple(value.upper() for value in own or tags.texts(frame.dataset, "ImageType"))


def marked_as(frame: FrameTags) -> str | None:
    """Return what the image's own type says it is, if that is not a slice of an anatomical volume."""
    holder = frame["MRImageFrameTypeSequence"]
    values = [*image_type(frame), tags.text(holder, "ComplexImageComponent"), tags.text(holder, "AcquisitionContrast")]
    for kind, pattern in _MARKED.items():
        if any(map(pattern.fullmatch, values)):
            return kind
    if tags.text(frame.dataset, "PhotometricInterpretation")[:4] not in ("", "MONO"):
        return "a colour picture"
    captured = "Secondary Capture" in UID(tags.text(frame.dataset, "SOPClassUID")).name
    if captured and not frame.position:
        return vocabulary.CAPTURE
    return _GE_COMPONENTS.get(tags.private_whole(frame.dataset, 0x0043, "GEMS_PARM_01", 0x2F) or 0)


def is_image(dataset: Dataset) -> bool:
    """Return whether a data set's class is an image's.

    An archive's metadata and a file cut short have no pixels to show.
    """
    sop_class = UID(tags.text(dataset, "SOPClassUID"))
    if sop_class.name != sop_class:
        return "Image Storage" in sop_class.name
    return not sop_class or "Rows" in dataset


def _gradient_echo_weighting(timing: _Timing) -> str | None:
    if timing.echo >= 12:
        return vocabulary.SUSCEPTIBILITY
    if re.match(r"fl3d1r?_t\d", timing.name):
        return "tof"
    if timing.inversion >= 300 or (timing.is_3d and timing.terms & {"IR", "MP"}):
        return "t1"
    # Between these two lie both spoiled T1 and TOF.
    rapid = timing.is_3d and "SP" in timing.terms and 5 <= timing.repetition < 15 and 0 < timing.flip <= 20
    return "t1" if rapid or (100 <= timing.repetition <= 600 and timing.flip >= 60) else None


def _weighting_by_timing(timing: _Timing) -> str | None:
    if not (timing.repetition and timing.echo):
        return None
    if "GR" in timing.terms and "SE" not in timing.terms:
        return _gradient_echo_weighting(timing)
    if timing.inversion >= 1400 and timing.echo >= 60:
        return "flair"
    if 80 <= timing.inversion < 300 and timing.repetition >= 1500:
        return vocabulary.STIR
    if timing.inversion >= 300:
        return "t1" if timing.inversion < 1400 and timing.echo <= 40 else None
    if "IR" in timing.terms:
        return "flair" if timing.repetition >= 4500 and timing.echo >= 80 else None
    if timing.repetition >= 1500 and timing.echo >= 60:
        return "t2"
    if "SE" in timing.terms and timing.repetition >= 1800 and timing.echo <= 45:
        return vocabulary.PROTON_DENSITY
    return "t1" if "SE" in timing.terms and 200 <= timing.repetition <= 1000 and timing.echo <= 35 else None


def _weighting_by_words(said: frozenset[str], timed: str | None, timing: _Timing) -> str | None:
    gradient_echo = "GR" in timing.terms and "SE" not in timing.terms
    return weighting_of(said, timed, inverted=bool(timing.inversion), gradient_echo=gradient_echo)


def _weighting(frame: FrameTags, wording: Wording, timing: _Timing) -> str:
    timed = _weighting_by_timing(timing)
    said = _weighting_by_words(wording.weightings, timed, timing)
    # Some exports drop the inversion time, and a TOF is a T1-weighted gradient echo.
    agree = (said, timed) == ("flair", "t2") and not timing.inversion
    agree |= (said, timed) == ("tof", "t1") and "GR" in timing.terms and not timing.inversion
    if said in TITLES and timed and timed != said and not agree:
        raise _Unused(f"Its description says {TITLES[said]}, but its timing is that of {TITLES.get(timed, timed)}.")
    flagged = "YES" in tags.texts(frame.dataset, "TimeOfFlightContrast") or "TOF" in image_type(frame)
    flagged |= tags.text(frame.dataset, "AngioFlag") == "Y" and "GR" in timing.terms and timed is None
    stated = _STATED.get(tags.text(frame["MRImageFrameTypeSequence"], "AcquisitionContrast"))
    if found := said or ("tof" if flagged else None) or timed or stated:
        return found
    raise _Unused(NOT_STATED)


def _contrast_agent(frame: FrameTags) -> Literal["given", "withheld", "named", "unstated"]:
    """Return what the tags say of a contrast agent.

    An empty tag proves nothing: it is filled in by hand, and often is not.
    """
    dataset = frame.dataset
    if usage := {tags.text(use, "ContrastBolusAgentAdministered") for use in frame.items("ContrastBolusUsageSequence")}:
        return "given" if "YES" in usage else "withheld"
    coded = tags.items(dataset, "ContrastBolusAgentSequence")
    names = [tags.text(dataset, "ContrastBolusAgent"), *(tags.text(code, "CodeMeaning") for code in coded)]
    names.append(tags.text(dataset, "ContrastBolusIngredient"))
    doses = [
        dose
        for holder in (dataset, *coded)
        for keyword in ("ContrastBolusVolume", "ContrastBolusTotalDose")
        for dose in tags.numbers(holder, keyword)
    ]
    if not all(map(_NO_AGENT.fullmatch, names)):
        return "named" if doses and not any(doses) else "given"
    return "given" if any(doses) and not any(names) else "unstated"


def _t1_kind(frame: FrameTags, wording: Wording) -> str:
    agent = _contrast_agent(frame)
    if wording.with_contrast and wording.without_contrast:
        raise _Unused("It is a T1 whose description says both with and without contrast.")
    if wording.with_contrast and agent == "withheld":
        raise _Unused("It is a T1 whose description says with contrast, but whose tags say that none was given.")
    if wording.without_contrast and agent == "given":
        raise _Unused("It is a T1 whose description says without contrast, but whose tags name a contrast agent.")
    if agent == "named" and not (wording.with_contrast or wording.without_contrast):
        raise _Unused("It is a T1 that may or may not have contrast: its tags name an agent, but a dose of 0.")
    return "t1c" if wording.with_contrast or agent == "given" else "t1"


def _require_head(frame: FrameTags, wording: Wording) -> None:
    """Raise if the image shows another body part, or only a part of the head.

    The most specific statement counts: one study may cover both brain and spine.
    """
    if wording.part_of_head:
        raise _Unused("It covers only a part of the head, such as the orbits or the pituitary.")
    regions = tags.items(frame["FrameAnatomySequence"], "AnatomicRegionSequence")
    broader = (
        tags.text(frame.dataset, "BodyPartExamined"),
        *(tags.text(region, "CodeMeaning") for region in regions),
        tags.text(frame.dataset, "ProtocolName"),
        tags.text(frame.dataset, "StudyDescription"),
    )
    for statement in (wording, *map(wording_of, broader)):
        if statement.head:
            return
        if statement.elsewhere:
            raise _Unused("It shows another part of the body than the brain.")


def _wording(dataset: Dataset, timing: _Timing) -> Wording:
    """Read the series' description.

    A protocol's name may be that of the whole examination, as GE's always is, so it only fills gaps.
    """
    description, protocol = tags.text(dataset, "SeriesDescription"), tags.text(dataset, "ProtocolName")
    described, planned = wording_of(description), wording_of(protocol)
    if not description and planned.other_kind:
        return planned
    if not planned.weightings or (description and tags.text(dataset, "Manufacturer").upper().startswith("GE")):
        return described
    if described.weightings:
        silent = not (described.with_contrast or described.without_contrast)
        fits = silent and "t1" in planned.weightings and described.weightings <= planned.weightings
    else:
        timed = _weighting_by_timing(timing)
        fits = not description or timed in (None, _weighting_by_words(planned.weightings, timed, timing))
    several = len(planned.weightings & {"t1", "t2", "tof"}) > 1 or planned.other_kind
    return wording_of(f"{protocol} {description}") if fits and not several else described


def _sequence(frame: FrameTags) -> str:
    dataset = frame.dataset
    if not is_image(dataset):
        raise _Unused("It holds no image.")
    if (modality := tags.text(dataset, "Modality")) not in ("MR", ""):
        raise _Unused(f"It is {modality[:16]}, not MR.")
    timing = _timing(frame)
    wording = _wording(dataset, timing)
    named = next((kind for kind, pattern in _NAMED.items() if re.match(pattern, timing.name)), None)
    if kind := marked_as(frame) or wording.other_kind or named:
        raise _not_ours(kind)
    if (tags.number(frame["MRDiffusionSequence"], "DiffusionBValue") or 0) > 50:
        raise _not_ours(vocabulary.DIFFUSION)
    if tags.text(dataset, "PhaseContrast") == "YES":
        raise _not_ours(vocabulary.PHASE_CONTRAST)
    if "EP" in timing.terms and not wording.weightings & {"t1", "flair", "t1 technique"}:
        raise _not_ours("an echo-planar image")
    _require_head(frame, wording)
    weighting = _weighting(frame, wording, timing)
    if weighting not in TITLES:
        raise _not_ours(weighting)
    if weighting == "tof":
        # Inflow needs time between pulses; an angiogram without that time relies on an agent.
        too_fast = 0 < timing.repetition < 10
        unnamed = "tof" not in wording.weightings and (
            too_fast or (not timing.repetition and _contrast_agent(frame) == "given")
        )
        if wording.with_contrast or unnamed:
            raise _not_ours(vocabulary.CONTRAST_ANGIOGRAM)
    return _t1_kind(frame, wording) if weighting == "t1" else weighting


def identify_frame(frame: FrameTags) -> tuple[str, str | None]:
    """Return a frame's sequence; or UNKNOWN, and a sentence that says why."""
    try:
        return _sequence(frame), None
    except _Unused as unused:
        return UNKNOWN, str(unused)


def identify(dataset: Dataset) -> tuple[str, str | None]:
    """Return an image's sequence; or UNKNOWN, and a sentence that says why.

    In a multi-frame file, the first usable frame decides.
    """
    first, *others = tags.frames_of(dataset)
    verdict = identify_frame(first)
    if verdict[0] != UNKNOWN:
        return verdict
    kinds = {(image_type(frame), echo_time(frame)): frame for frame in others}
    return next((found for found in map(identify_frame, kinds.values()) if found[0] != UNKNOWN), verdict)
