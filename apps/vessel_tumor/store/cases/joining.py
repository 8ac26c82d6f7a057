"""Joining the sequences of one patient whose file names differ in more than the sequence."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import combinations
from pathlib import Path

from vessel_tumor.imaging.formats import split_name
from vessel_tumor.imaging.names import words
from vessel_tumor.imaging.vocabulary import is_technical
from vessel_tumor.store.cases.groups import FileGroup
from vessel_tumor.tasks import TUMOR

LONGEST_VISIT_DAYS = 7
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-.]?([01]\d)[-.]?([0-3]\d)(?:[T_-]?\d{6}(?:\.\d+)?)?(?!\d)")
# A number after one of these words counts patients or visits, never series.
_COUNTED = re.compile(r"(?<![a-z])(sub|subj|subject|ses|session|visit|patient|pat|pt|case|id)[\s_.-]+(?=\d)", re.I)
_SERIES_NUMBER = re.compile(r"[1-9]\d{0,4}[a-z]?")
_PATIENT_ID = re.compile(r"_(?:p|pt|id)\d+$", re.I)
# Siemens writes the acceleration as p2 or p3, somewhere after the plane.
_ACCELERATION = re.compile(r"(?<![a-z])(?:tra|sag|cor)_(?:.*_)?p[2-6]$", re.I)


@dataclass(frozen=True)
class _Owner:
    """What a group's name says of whose scans it holds."""

    group: FileGroup
    # Without technical words, dates and a converter's series number.
    words: tuple[str, ...]
    # Those of the words that are unlikely to be a processing tool's suffix.
    telling: frozenset[str]
    dates: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, group: FileGroup) -> "_Owner":
        name = group.parsed

        def personal(text: str) -> list[str]:
            found = words(_COUNTED.sub(r"\1", _DATE.sub(" ", text)))
            # In a name that a person made, a lone letter may be the patient's.
            return [word for word in found if not is_technical(word) or (len(word) == 1 and not name.has_protocol)]

        before, after = personal(name.before), personal(name.after)
        if name.has_protocol and not any(map(_ends_with_patient_id, group.files)):
            # What follows a sequence is the rest of its protocol's name, but for a padded number.
            after = [word for word in after if re.fullmatch(r"0\d+|(sub|ses|pat|case|visit|tp)[a-z]*\d+", word)]
        elif any(map(_has_digit, before)):
            after = [word for word in after if not _SERIES_NUMBER.fullmatch(word)]
        telling = frozenset([*before, *filter(_has_digit, after)])
        return cls(group, (*before, *after), telling, tuple(_DATE.findall(name.patient)))

    def is_other_than(self, other: "_Owner") -> bool:
        """Return whether the two names, or their sidecars, plainly speak of two patients or visits."""
        if len({self.group.study, other.group.study} - {""}) > 1:
            return True
        own, theirs = _lacking(self.telling, other.telling), _lacking(other.telling, self.telling)
        if not own or not theirs:
            return False
        differing = own | theirs
        if self.group.parsed.has_protocol or other.group.parsed.has_protocol:
            # Protocols differ in any number of words, so only the first word counts, and one that is renumbered.
            patterns = Counter(re.sub(r"\d+", "0", word) for word in differing)
            firsts = {*self.words[:1], *other.words[:1]}
            differing = {
                word
                for word in filter(_has_digit, differing)
                if word in firsts or patterns[re.sub(r"\d+", "0", word)] > 1
            }
        # Each series has a number of its own, so a number that two sequences share is the patient's.
        if len(self.group.sequences) == len(other.group.sequences) == 1:
            differing = {word for word in differing if not word.isdigit()}
        return bool(differing)


def _ends_with_patient_id(path: Path) -> bool:
    stem = split_name(path.name)[0]
    return bool(_PATIENT_ID.search(stem)) and not _ACCELERATION.search(stem)


def _has_digit(word: str) -> bool:
    return any(map(str.isdigit, word))


def _lacking(own: frozenset[str], others: frozenset[str]) -> set[str]:
    """Return the words that the others do not have.

    SPM puts a letter or two before the name of a file that it writes.
    """

    def is_same(one: str, other: str) -> bool:
        short, long = sorted((one, other), key=len)
        return one == other or (_has_digit(short) and bool(re.fullmatch(rf"[rwm]{{1,2}}{re.escape(short)}", long)))

    return {word for word in own if not any(is_same(word, other) for other in others)}


def join_sequences(groups: list[FileGroup], labelled: Collection[str]) -> list[FileGroup]:
    """Return the groups of one folder, with those of one study joined. Labels were saved under the `labelled` keys."""
    is_part = [group.is_prefix and bool(group.sequences) and not (group.fault or group.uploaded) for group in groups]
    owners = [_Owner.of(group) for group, joinable in zip(groups, is_part, strict=True) if joinable]
    studies: dict[object, list[_Owner]] = defaultdict(list)
    whole_folder = _is_one_patient(owners)
    for owner in owners:
        studies[whole_folder or (owner.words, owner.dates, owner.group.study)].append(owner)
    joined = [group for group, joinable in zip(groups, is_part, strict=True) if not joinable]
    for study in studies.values():
        parts = [owner.group for owner in study]
        with_labels = sum(any(key in labelled for key in part.keys) for part in parts)
        # Two cases that each have a label stay two, or one label would be lost.
        if len(parts) > 1 and with_labels < 2 and (whole_folder or _is_named_alike(study)):
            whole = _joined(parts)
            whole.notes = _notes_on_dates(study)
            # Where a sequence comes twice, the joined case is unusable, and says why.
            if not whole.fault or whole.keys[0] in labelled or (_is_one_study(parts) and not with_labels):
                parts = [whole]
        joined += parts
    return joined


def _is_one_patient(owners: list[_Owner]) -> bool:
    """Return whether a folder has one of each sequence, or some under its own name, and no name says otherwise."""
    counts = Counter(sequence for owner in owners for sequence in owner.group.sequences)
    if not counts or max(counts.values()) > 1 or any(a.is_other_than(b) for a, b in combinations(owners, 2)):
        return False
    if counts.keys() >= {*TUMOR.sequences}:
        return True
    folder = words(owners[0].group.folder.name)
    if all(_contains(words(owner.group.name), folder) for owner in owners):
        # Without a number, the folder's name may be a collection's, and padded numbers its patients.
        padded = {word for owner in owners for word in owner.words if word.startswith("0")}
        return any(map(_has_digit, folder)) or len(padded) < 2
    return len({owner.words for owner in owners}) == 1 and _is_named_alike(owners)


def _is_named_alike(owners: list[_Owner]) -> bool:
    """Return whether names with the same personal words are shown by that to be one patient's."""
    shared = owners[0].words
    return bool(shared) or all(owner.group.parsed.has_protocol or not owner.dates for owner in owners)


def _is_one_study(parts: list[FileGroup]) -> bool:
    """Return whether a converter wrote parts that repeat a sequence from one study, which repeated a T1."""
    counts = Counter(sequence for part in parts for sequence in part.sequences)
    needed = [counts[sequence] for sequence in TUMOR.needs_one_of]
    return all(part.parsed.has_protocol for part in parts) and max(needed, default=0) == 1


def _notes_on_dates(study: list[_Owner]) -> tuple[str, ...]:
    """Return a warning if the names of one case's files are dated as two visits' would be."""
    days = []
    for owner in study:
        with suppress(ValueError):
            days += [date(*map(int, parts)) for parts in owner.dates[:1]]
    if not days or (max(days) - min(days)).days <= LONGEST_VISIT_DAYS:
        return ()
    return (f"Its files are dated {min(days)} to {max(days)}. If those are two visits, give each its own folder.",)


def _contains(name: tuple[str, ...], part: tuple[str, ...]) -> bool:
    return bool(part) and any(name[start : start + len(part)] == part for start in range(len(name)))


def _joined(parts: list[FileGroup]) -> FileGroup:
    first = parts[0]
    shared = [word for word in words(first.name) if all(word in words(part.name) for part in parts)]
    if all(_contains(words(part.name), words(first.folder.name)) for part in parts):
        name = first.folder.name
    else:
        spelled = re.findall(r"[^\W_]+", first.name)
        kept = [word for word in spelled if {*words(word)} <= {*shared} and not is_technical(word.lower())]
        name = "_".join(dict.fromkeys(kept))
    whole = FileGroup(first.root, first.folder, name, name, True, first.parsed, legend=first.legend)
    whole.legend_is_certain = first.legend_is_certain
    whole.keys = [whole.key_for("_".join(shared), is_prefix=True), *(key for part in parts for key in part.keys)]
    for part in parts:
        whole.files |= part.files
        for sequence, source in part.sequences.items():
            whole.add(sequence, source)
    return whole
