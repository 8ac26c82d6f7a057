"""What a file's name says: whose scan it is, and which sequence."""

import re
import unicodedata
from dataclasses import dataclass

from vessel_tumor.errors import Refusal

TITLES = {"t1": "T1", "t1c": "contrast T1", "t2": "T2", "flair": "FLAIR", "tof": "TOF angiogram"}
UNKNOWN = "unknown"

_GAP = r"[\s_.\-]"
# Words about how a sequence was acquired or processed; they say nothing of whose it is.
_DETAIL = (
    r"(?:ax|axial|tra|sag|cor|[23]d|t?se|fse|spgr|fspgr|mprage|space|fs|iso|weighted|mri?"
    r"|bias|n4|reg|registered|stripped|unstripped|bet)"
)
_CONTRAST = r"(?:c|ce|km|(?:with[\s_\-]?)?(?:gd|gad|gado|contrast)|post(?:[\s_\-]?(?:contrast|gd|gad))?)"
_T1 = r"(?:t1(?:wi?)?|mprage|spgr)"
_SPELLINGS = {
    "t1c": rf"{_T1}(?:{_GAP}+{_DETAIL})*{_GAP}*\+?{_GAP}*{_CONTRAST}|(?:c|(?:ce|gd|gad){_GAP}?){_T1}",
    "flair": rf"(?:t2w?{_GAP}*)?(?:flair|dark{_GAP}?fluid)|t2f",
    "t1": rf"{_T1}(?:(?:{_GAP}+{_DETAIL})*{_GAP}*(?:n|native|pre(?:[\s_\-]?contrast)?))?",
    "t2": r"t2(?:wi?)?",
    "tof": rf"(?:3d)?tof(?:3d)?(?:{_GAP}*(?:mra|angio))?|mra(?:{_GAP}*tof)?|angio(?:gram|graphy)?",
}
_SEQUENCE = re.compile(
    # A word starts after anything but a letter, or at a capital, as in rT1.
    rf"(?:(?<![^\W\d_])|(?-i:(?<=[a-z])(?=[A-Z])))(?:{_DETAIL}{_GAP}+)*?"
    rf"(?:{'|'.join(f'(?P<{name}>{spelling})' for name, spelling in _SPELLINGS.items())})"
    rf"(?:{_GAP}+{_DETAIL})*(?![^\W_])",
    re.IGNORECASE,
)
_BIDS_ENTITY = re.compile(r"_(acq|ce|rec|run|desc|space)-([a-z0-9]+)", re.IGNORECASE)
_REGISTERED_TO = re.compile(rf"{_GAP}(?:to|in){_GAP}(?:{'|'.join(_SPELLINGS.values())})$", re.IGNORECASE)
_LABEL = re.compile(
    rf"(?:^|{_GAP}+)(?:seg|segm|segmentation|labels?|gt|truth)\d?(?:{_GAP}+(?:corrected|edited|final|manual|v\d+))*$"
    rf"|^(?:seg|label){_GAP}+",
    re.IGNORECASE,
)
_IMAGE = re.compile(rf"(?:^|{_GAP}+)(?:image|img|volume|scan|imaging)$|^(?:image|img){_GAP}+", re.IGNORECASE)
_OTHER_MASK = re.compile(r"(?<![^\W_])(?:(?:brain)?mask|[da]seg|probseg|pred|prediction)(?![^\W_])", re.IGNORECASE)
_OTHER_SEQUENCE = re.compile(
    r"(?<![^\W_])(?:dwi|dti|adc|swi|bold|asl|pdw|cta?|pet|t2starw?|t[12]map|unit1|localizer|scout|mip)(?![^\W_])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Name:
    # The name without its sequence or label words.
    patient: str
    sequence: str = UNKNOWN
    is_label: bool = False


def folded(text: str) -> str:
    """Equal for names that some file systems treat as one."""
    return unicodedata.normalize("NFC", text).casefold()


def words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", folded(text)))


def _joined(*parts: str) -> str:
    return "_".join(filter(None, (part.strip(" _.-") for part in parts)))


def labelled_name(stem: str) -> str:
    """A label file's name without the word that marks it as one."""
    return _LABEL.sub("", stem)


def parse_name(stem: str) -> Name:
    """Raises for a name that says the file is neither a usable scan nor a label."""
    stem = unicodedata.normalize("NFC", stem)
    entities = {}
    if stem.lower().startswith("sub-"):
        entities = {key.lower(): value for key, value in _BIDS_ENTITY.findall(stem)}
        stem = _BIDS_ENTITY.sub("", stem)
    stem, is_label = _LABEL.subn("", stem)
    if not is_label and _OTHER_MASK.search(stem):
        raise Refusal("It is a mask of unknown meaning. If it is the case's label, end its name with _seg.")
    if _SEQUENCE.search(moved := _REGISTERED_TO.sub("", stem)):
        stem = moved
    *_, found = None, *_SEQUENCE.finditer(stem)
    if other := _OTHER_SEQUENCE.search(stem, found.end() if found else 0):
        raise Refusal(f"No model here uses {other[0]}.")
    if not found:
        return Name(_joined(_IMAGE.sub("", stem)), is_label=bool(is_label))
    sequence = str(found.lastgroup)
    if sequence == "t1" and ("ce" in entities or re.fullmatch(_CONTRAST, entities.get("acq", ""), re.IGNORECASE)):
        sequence = "t1" if entities.get("ce", "").lower() in ("none", "no", "pre") else "t1c"
    return Name(_joined(stem[: found.start()], stem[found.end() :]), sequence, bool(is_label))


def sequence_named(text: str) -> str:
    """The sequence that a channel name or an option means, or UNKNOWN."""
    found = _SEQUENCE.fullmatch(_joined(unicodedata.normalize("NFKC", text).strip()))
    return str(found.lastgroup) if found else UNKNOWN


def titles(sequences: list[str] | tuple[str, ...], joint: str = ", ") -> str:
    return joint.join(TITLES.get(sequence, "one volume of unknown sequence") for sequence in sequences)


def title_of(name: str) -> str:
    """A class or a region, as people read it."""
    return name.replace("_", " ").replace("tumor", "tumour").capitalize()
