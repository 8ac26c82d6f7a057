"""What a set of DICOM files holds. Nothing here names a patient, and importing it needs no DICOM library."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from vessel_tumor.imaging.geometry import Grid


@dataclass(frozen=True, order=True)
class DicomFile:
    path: Path
    # Its name within `path`, if that is a zip.
    member: str = ""


@dataclass(frozen=True)
class Frame:
    file: DicomFile
    instance_uid: str
    # Counts from 0 within a multi-frame file.
    index: int


@dataclass(frozen=True, eq=False)
class Series:
    uid: str
    study_uid: str
    number: int | None
    description: str
    # A task's sequence, or UNKNOWN.
    sequence: str
    # Why it has no sequence, as a sentence.
    unused: str | None
    # Columns, rows, then slices ascending along their normal, as OHIF holds them. None if the frames make no volume.
    grid: Grid | None
    # One for each of the grid's slices; None where a slice is missing.
    frames: tuple[Frame | None, ...]
    # Says which slices are missing, as a sentence.
    incomplete: str | None
    # Whether it was reformatted or computed from another series.
    derived: bool
    # Every file of it, used or not.
    files: tuple[DicomFile, ...]

    def __str__(self) -> str:
        return f"series {self.uid if self.number is None else self.number} ({self.description or 'no description'})"


@dataclass(frozen=True)
class Seg:
    """A segmentation object."""

    file: DicomFile
    uid: str
    study_uid: str
    # The series it was drawn on; empty if it does not say.
    source_uid: str
    # With a time zone. None if it states no date.
    made_at: datetime | None
    # Whether it says that a model made it.
    by_model: bool
