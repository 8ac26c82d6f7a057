"""Whose scan a DICOM study is, and of which day. It is read when needed and kept in memory only."""

import datetime
import re
from contextlib import suppress
from dataclasses import dataclass

from vessel_tumor.imaging.dicom.records import Series
from vessel_tumor.imaging.names import words

# Each field's keyword and tag, in the order of `Identity`.
FIELDS = {"PatientID": "00100020", "PatientName": "00100010", "PatientBirthDate": "00100030", "StudyDate": "00080020"}
PLACEHOLDER = re.compile(r"(?:anon[a-z]*|unknown|none|removed|patient|id|0+| )*")
# DICOM's own limit for a name or an ID.
LONGEST_FIELD = 64


# Without a repr, no log line or traceback can quote it.
@dataclass(frozen=True, repr=False)
class Identity:
    """The fields as the header gives them. Any may be empty."""

    patient_id: str = ""
    name: str = ""
    birth_date: str = ""
    study_date: str = ""

    @classmethod
    def of(cls, series: Series) -> "Identity":
        """Read it from the header of a series' first image."""
        from vessel_tumor.imaging.dicom.files import datasets, reading

        file = next(frame.file for frame in series.frames if frame)
        with reading(file):
            (header,) = datasets([file], pixels=False)
            return cls(*(str(header.get(keyword) or "") for keyword in FIELDS))

    @property
    def key(self) -> str | None:
        """What one patient's studies share, or None where an anonymiser has left nothing that tells."""
        if not self.patient_id or PLACEHOLDER.fullmatch(" ".join(words(f"{self.patient_id} {self.name}"))):
            return None
        return repr([self.patient_id, self.name, self.birth_date])

    def contradicts(self, other: "Identity") -> bool:
        """Return whether this states an ID, a name or a birth date that the other does not."""
        own, theirs = ((_clipped(one.patient_id), one._spoken_name, _date(one.birth_date)) for one in (self, other))
        return any(stated and stated != known for stated, known in zip(own, theirs, strict=True))

    @property
    def date(self) -> datetime.date | None:
        return _date(self.study_date)

    @property
    def person(self) -> str:
        """The patient in words, such as "Phantom, Test · ID 7 · born 1970-01-01"."""
        patient_id, born = _clipped(self.patient_id), _date(self.birth_date)
        return _joined(self._spoken_name, patient_id and f"ID {patient_id}", f"born {born}" if born else "")

    @property
    def title(self) -> str:
        """The patient and the study's date. Empty if the header names nobody."""
        return self.person and _joined(self.person, f"study of {self.date}" if self.date else "")

    @property
    def file_stem(self) -> str:
        """The name, ID and date as the start of a file's name. Empty if the header names nobody."""
        told = f"{self._spoken_name} {_clipped(self.patient_id)} {self.date or ''}"
        return self.person and "_".join(re.findall(r"[\w-]+", told))

    @property
    def _spoken_name(self) -> str:
        # A name may come in up to three scripts, each as family^given^middle^prefix^suffix.
        family, _, rest = next(filter(None, self.name.split("=")), "").partition("^")
        return _clipped(", ".join(filter(None, (family.strip(), rest.replace("^", " ").strip()))))


def _clipped(text: str) -> str:
    return " ".join("".join(one if one.isprintable() else " " for one in text[:LONGEST_FIELD]).split())


def _joined(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def _date(text: str) -> datetime.date | None:
    with suppress(ValueError):
        return datetime.date.fromisoformat(text.strip())
    return None
