"""What a file's name says: whose scan it is, and which sequence."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.vocabulary import NOT_AN_INJECTION, is_technical, weighting_of, wording_of

TITLES = {"t1": "T1", "t1c": "contrast T1", "t2": "T2", "flair": "FLAIR", "tof": "TOF angiogram"}
UNKNOWN = "unknown"
# Words that teams' tasks give for sequences, each with its sequence.
Spellings = tuple[tuple[str, str], ...]

_GAP = r"[\s_.\-]"
# The patterns here find where a name speaks of its sequence; the vocabulary says what that means. The rest of the name
# becomes the case's id, which labels are filed under, so a word added here would rename cases.
_DETAIL = (
    r"(?:ax|axial|tra|sag|cor|[23]d|t?se|fse|spgr|fspgr|mprage|space|fs|iso|weighted|mri?"
    r"|bias|n4|reg|registered|stripped|unstripped|bet)"
)
_OF_CONTRAST = rf"(?!{_GAP}*{NOT_AN_INJECTION}(?![a-z]))(?:[\s_\-]?(?:contrast|gd|gad))?"
_CONTRAST = rf"(?:c|ce|km|kl|ks|pg|(?:with[\s_\-]?)?(?:gd|gad|gado|contrast)|post{_OF_CONTRAST})"
_T1 = r"(?:t1(?:wi?)?|mprage|spgr)"
_PHRASES = "|".join(
    (
        rf"{_T1}(?:{_GAP}+{_DETAIL})*{_GAP}*\+?{_GAP}*{_CONTRAST}|(?:c|(?:ce|gd|gad){_GAP}?){_T1}",
        rf"(?:t2w?{_GAP}*)?(?:flair|dark{_GAP}?fluid)|t2f",
        rf"{_T1}(?:(?:{_GAP}+{_DETAIL})*{_GAP}*(?:n|native|pre{_OF_CONTRAST}))?",
        r"t2(?:wi?)?",
        rf"(?:3d)?tof(?:3d)?(?:{_GAP}*(?:mra|angio))?|mra(?:{_GAP}*tof)?|angio(?:gram|graphy)?",
    )
)
_SEQUENCE = re.compile(
    # A word starts after anything but a letter, or at a capital, as in rT1.
    rf"(?:(?<![^\W\d_])|(?-i:(?<=[a-z])(?=[A-Z])))(?:{_DETAIL}{_GAP}+)*?(?:{_PHRASES})(?:{_GAP}+{_DETAIL})*(?![^\W_])",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W_]+")
# Letters and then a number, as in C3 or sub-01. The vocabulary would read contrast or a subtraction into those.
_IDENTIFIER = re.compile(r"(?<![^\W_])(?:sub-[^\W_]+|(?!inv|t[12])[a-z]+\d+)(?![^\W_])", re.IGNORECASE)
# As dcm2niix names the T2 of a PD/T2 pair.
_SECOND_ECHO = re.compile(r"_e2$")
_BEFORE_OR_AFTER = re.compile(rf"{_GAP}+(pre|post)$", re.IGNORECASE)
_BIDS_ENTITY = re.compile(r"_(acq|ce|rec|run|desc|space)-([a-z0-9]+)", re.IGNORECASE)
_REGISTERED_TO = re.compile(rf"{_GAP}(?:to|in){_GAP}(?:{_PHRASES})(?:{_GAP}?space)?(?![^\W_])", re.IGNORECASE)
_LABEL = re.compile(
    rf"(?:^|{_GAP}+)(?:seg|segm|segmentation|labels?|gt|truth)\d?(?:{_GAP}+(?:corrected|edited|final|manual|v\d+))*$"
    # OT, for other, is the label in BraTS up to 2016.
    rf"|^(?:seg|label){_GAP}+|(?-i:\.OT)(?=\.\d+$)",
    re.IGNORECASE,
)
_IMAGE = re.compile(rf"(?:^|{_GAP}+)(?:image|img|volume|scan|imaging)$|^(?:image|img){_GAP}+", re.IGNORECASE)
_OTHER_MASK = re.compile(r"(?<![^\W_])(?:(?:brain)?mask|[da]seg|probseg|pred|prediction)(?![^\W_])", re.IGNORECASE)
_OTHER_SEQUENCE = re.compile(
    r"(?<![^\W_])(?:dwi|dti|adc|swi|bold|asl|pdw|cta?|pet|t2starw?|t[12]map|unit1|localizer|scout|mip)(?![^\W_])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ParsedName:
    # The name without its sequence or label words.
    patient: str
    sequence: str = UNKNOWN
    is_label: bool = False
    # The parts of `patient` that stand before and after the sequence's words.
    before: str = ""
    after: str = ""
    # Whether it gives a plane, a technique or the like, as the names that converters make from a protocol do.
    has_protocol: bool = False


def fold_name(text: str) -> str:
    """Fold case and Unicode form, so that names which some file systems treat as one are equal."""
    return unicodedata.normalize("NFC", text).casefold()


def words(text: str) -> tuple[str, ...]:
    """Split a text into case-folded words, without separators."""
    return tuple(_WORD.findall(fold_name(text)))


def _join_parts(*parts: str) -> str:
    return "_".join(filter(None, (part.strip(" _.-") for part in parts)))


def strip_label_word(stem: str) -> str:
    """Return a label file's name without the word that marks it as one."""
    return _LABEL.sub("", stem)


def parse_name(stem: str, spellings: Spellings = ()) -> ParsedName:
    """Return what one name says by itself. Raise if it says that the file is neither a usable scan nor a label."""
    return _readings(stem, spellings).whole.require_usable()


def parse_names(stems: Iterable[str], spellings: Spellings = ()) -> dict[str, ParsedName | Refusal]:
    """Return what each name in one folder says.

    Words that a patient's other sequences carry too are part of their name.
    So p1_t1_flair is a T1-weighted FLAIR, unless it lies beside p1_t1_t2, and T1_CON_4 has contrast, unless it lies
    beside FLAIR_CON_4.
    """
    names: dict[str, ParsedName | Refusal] = {}
    readings: dict[str, _Readings] = {}
    sequences: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for stem in stems:
        try:
            readings[stem] = _readings(stem, spellings)
        except Refusal as refusal:
            names[stem] = refusal
            continue
        name = readings[stem].phrase
        if name.sequence != UNKNOWN and not name.is_label:
            sequences[words(name.patient)].add(name.sequence)
    for stem, (phrase, whole, visit) in readings.items():
        if visit and _names_a_visit(visit, sequences):
            names[stem] = visit
        elif phrase.patient and len(sequences[words(phrase.patient)] - {"tof"}) > 1:
            names[stem] = phrase
        else:
            try:
                names[stem] = whole.require_usable()
            except Refusal as refusal:
                names[stem] = refusal
    return names


def _names_a_visit(visit: ParsedName, sequences: dict[tuple[str, ...], set[str]]) -> bool:
    """Return whether the pre or post of a T1 is before or after treatment, going by the files beside it."""
    own = words(visit.patient)
    if "post" not in own or "t1c" in sequences[own]:
        return bool(sequences[own])
    return bool(sequences[own] and sequences[tuple("pre" if word == "post" else word for word in own)])


@dataclass(frozen=True)
class _Description:
    """A name as the vocabulary reads all of its technical words."""

    name: ParsedName
    # Set if those say that it is none of the tasks' sequences.
    other_kind: str | None = None

    def require_usable(self) -> ParsedName:
        """Return the name, or raise if it is that of a scan which no model uses."""
        if self.other_kind and not self.name.is_label:
            raise Refusal(f"Its name says that it is {self.other_kind}, which no model here uses.")
        return self.name


class _Readings(NamedTuple):
    """The ways to read one name. The names beside it decide between them."""

    # By the last words that name a sequence, alone.
    phrase: ParsedName
    whole: _Description
    # For a T1 that is pre or post: with that word as part of the patient's name.
    visit: ParsedName | None = None


@lru_cache(maxsize=1 << 16)
def _readings(stem: str, spellings: Spellings) -> _Readings:
    stem = unicodedata.normalize("NFC", stem)
    entities = {}
    if stem.lower().startswith("sub-"):
        entities = {key.lower(): value for key, value in _BIDS_ENTITY.findall(stem)}
        stem = _BIDS_ENTITY.sub("", stem)
    stem, label_words = _LABEL.subn("", stem)
    is_label = bool(label_words)
    if not is_label and _OTHER_MASK.search(stem):
        raise Refusal("It is a mask of unknown meaning. If it is the case's label, end its name with _seg.")
    if spelled := find_spelling(stem, spellings):
        found, own = spelled
        before, after = _join_parts(stem[: found.start()]), _join_parts(stem[found.end() :])
        has_protocol = any(map(_is_protocol_word, words(stem)))
        name = ParsedName(_join_parts(before, after), own, is_label, before, after, has_protocol)
        return _Readings(name, _Description(name))
    without_target = _REGISTERED_TO.sub("", stem)
    if _find_sequence(without_target):
        stem = without_target
    usual = _find_sequence(stem)
    if other := _OTHER_SEQUENCE.search(stem, usual.end() if usual else 0):
        raise Refusal(f"No model here uses {other[0]}.")
    if not usual:
        name = ParsedName(_join_parts(_IMAGE.sub("", stem)), is_label=is_label)
        return _Readings(name, _Description(name))
    found = usual
    before, after = stem[: found.start()], stem[found.end() :]
    sequence = _sequence_of(found[0])
    if sequence == "t1" and _has_contrast(entities):
        sequence = "t1c"
    has_protocol = any(_is_protocol_word(word) for word in words(stem))
    phrase = ParsedName(
        _join_parts(before, after), sequence or UNKNOWN, is_label, _join_parts(before), _join_parts(after), has_protocol
    )
    visit = None
    if sequence in ("t1", "t1c") and (when := _BEFORE_OR_AFTER.search(found[0])):
        rest = _join_parts(when[1], after)
        visit = replace(phrase, patient=_join_parts(before, rest), sequence="t1", after=rest)
    return _Readings(phrase, _describe(phrase, f"{_technical_end(before)} {found[0]}{after}"), visit)


def find_spelling(text: str, spellings: Spellings) -> tuple[re.Match[str], str] | None:
    """Return where the text has one of the spellings as whole words, the longest first, and which sequence that is."""
    for spelling, sequence in sorted(spellings, key=lambda entry: -len(entry[0])):
        pattern = f"{_GAP}*".join(map(re.escape, words(spelling)))
        if pattern and (found := re.search(rf"(?<![^\W_]){pattern}(?![^\W_])", text, re.IGNORECASE)):
            return found, sequence
    return None


def _find_sequence(stem: str) -> re.Match[str] | None:
    """Find the last usual spelling of a sequence or, failing that, the last word that the vocabulary knows for one."""
    if usual := list(_SEQUENCE.finditer(stem)):
        return usual[-1]
    # Arm, cow and Willis are too common as names.
    known = [word for word in _WORD.finditer(stem) if "angiogram" not in wording_of(word[0]).weightings]
    return next((word for word in reversed(known) if _sequence_of(word[0]) in TITLES), None)


def _is_protocol_word(word: str) -> bool:
    return len(word) > 1 and is_technical(word) and not re.fullmatch(rf"{_PHRASES}|{_CONTRAST}|fla|pre|mri?", word)


def _has_contrast(entities: dict[str, str]) -> bool:
    """Return whether a BIDS name's entities say so."""
    if "ce" in entities:
        return entities["ce"].lower() not in ("none", "no", "pre")
    return wording_of(entities.get("acq", "")).with_contrast


def _technical_end(text: str) -> str:
    """Return the technical words at the end of a text.

    After a patient's name, a lone pre, post or letter is part of that.
    """
    found = words(text)
    start = len(found)
    while start and is_technical(found[start - 1]):
        start -= 1
    if start and len(found) - start == 1 and re.fullmatch(r"pre|post|[a-z]", found[-1]) and "+" not in text:
        return ""
    return " ".join(found[start:])


def _sequence_of(description: str, timed: str | None = None) -> str | None:
    """Return the sequence or other kind of image that the words describe.

    None if they say none, or contradict each other.
    """
    wording = wording_of(description)
    weighting = weighting_of(wording.weightings, timed)
    if weighting == "t1" and wording.with_contrast:
        return None if wording.without_contrast else "t1c"
    return weighting


def _describe(phrase: ParsedName, description: str) -> _Description:
    if phrase.sequence == "tof":
        return _Description(phrase)
    timed = "t2" if _SECOND_ECHO.search(description) else None
    description = _IDENTIFIER.sub(" ", description)
    sequence = wording_of(description).other_kind or _sequence_of(description, timed)
    if sequence and sequence not in TITLES:
        return _Description(phrase, sequence)
    if not sequence or (phrase.sequence, sequence) == ("t1c", "t1"):
        return _Description(phrase)
    return _Description(replace(phrase, sequence=sequence))


def sequence_named(text: str) -> str:
    """Return the sequence that a channel name or an option means, or UNKNOWN."""
    text = _join_parts(unicodedata.normalize("NFKC", text).strip())
    is_all_technical = _SEQUENCE.fullmatch(text) or all(map(is_technical, words(text)))
    sequence = _sequence_of(text) if is_all_technical and not wording_of(text).other_kind else None
    return sequence if sequence in TITLES and sequence else UNKNOWN


def titles(sequences: list[str] | tuple[str, ...], joint: str = ", ") -> str:
    """Return the sequences' names as people read them, such as "contrast T1, FLAIR"."""
    known = TITLES | {UNKNOWN: "one volume of unknown sequence"}
    return joint.join(known.get(sequence, sequence.upper()) for sequence in sequences)


def title_of(name: str) -> str:
    """Return the name of a class or a region as people read it."""
    return name.replace("_", " ").replace("tumor", "tumour").capitalize()
